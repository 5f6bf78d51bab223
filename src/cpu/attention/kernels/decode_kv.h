// How the decode kernel finds its rows of K and V, and prefetches the ones that come next.
#pragma once

#include "cpu/attention/task.h"
#include "cpu/gemm/prefetch.h"
#include "cpu/simd/rows.h"

enum {
    DECODE_BLOCK_KEYS = 64,
    CHANNEL_BLOCK = AK_QUANT_BLOCK, // rows are read so many values at a time, whatever their type
    PREFETCH_STREAMS = 4,           // memory delivers faster from several places at once than from one
    L1_PREFETCH_KEYS = 4,           // how far ahead a row moves on from L2 to L1
};

static int round_up_to_channel_blocks(int size) { return (int)ak_round_up(size, CHANNEL_BLOCK); }

// The offset of a block of channels in a row.
AK_INLINE size_t channel_block_offset(int32_t type, unsigned block) {
    return block * (size_t)ak_row_bytes(type, CHANNEL_BLOCK);
}

// ---- From block to block: the page table is read once for all of a task's heads ----

// Over K or V. The rows are those of the task's first head, and those past a block's last key repeat it.
typedef struct kv_iterator {
    const ak_rows *tensor;
    int size;
    const char *hidden_row; // the problem's, which serves every head
    float *padded_rows;     // room for a block as floats, used where `size` is no multiple of CHANNEL_BLOCK
    const char *current[DECODE_BLOCK_KEYS];
    const char *next[DECODE_BLOCK_KEYS];
} kv_iterator;

static size_t padded_rows_bytes(int size) {
    return DECODE_BLOCK_KEYS * (size_t)round_up_to_channel_blocks(size) * sizeof(float);
}

static void find_rows(const char **rows, const ak_attention_task *task, const ak_rows *tensor, ak_range keys) {
    for (int j = 0; j < DECODE_BLOCK_KEYS; j++) {
        int32_t key = keys.begin + ak_min(j, keys.end - keys.begin - 1);
        rows[j] = ak_key_row(task->problem, tensor, &task->sequence, key, task->kv_head);
    }
}

// The next block becomes the current one. `next_keys` follow it, and are empty after the last.
static void advance(kv_iterator *iterator, const ak_attention_task *task, ak_range next_keys) {
    memcpy(iterator->current, iterator->next, sizeof iterator->current);
    if (next_keys.begin < next_keys.end) find_rows(iterator->next, task, iterator->tensor, next_keys);
}

// ---- One head's rows in one block ----

typedef struct kv_rows {
    const char *rows[DECODE_BLOCK_KEYS + L1_PREFETCH_KEYS]; // followed by the first few that come next
    const char *l2_prefetch[DECODE_BLOCK_KEYS];             // all that come next, in the order of their prefetches
    int32_t type;
    int size; // a multiple of CHANNEL_BLOCK
} kv_rows;

// `head` counts within the task's `heads`.
static void init_kv_rows(kv_rows *to, const kv_iterator *iterator, int head, int heads) {
    const ak_rows *tensor = iterator->tensor;
    int64_t head_offset = head * tensor->head_stride;

    // What comes next is the next head of this block, or else the first head of the next block.
    bool is_last_head = head + 1 >= heads;
    const char *const *next = is_last_head ? iterator->next : iterator->current;
    int64_t next_offset = is_last_head ? 0 : head_offset + tensor->head_stride;
    for (int j = 0; j < DECODE_BLOCK_KEYS; j++) {
        const char *row = iterator->current[j];
        to->rows[j] = row == iterator->hidden_row ? row : row + head_offset;
        int stream_start = j % PREFETCH_STREAMS * (DECODE_BLOCK_KEYS / PREFETCH_STREAMS);
        to->l2_prefetch[j] = next[stream_start + j / PREFETCH_STREAMS] + next_offset;
    }
    for (int j = 0; j < L1_PREFETCH_KEYS; j++) to->rows[DECODE_BLOCK_KEYS + j] = next[j] + next_offset;
    to->type = tensor->type;
    to->size = round_up_to_channel_blocks(iterator->size);
    if (to->size == iterator->size) return;

    // Rows of an odd size are copied as floats, and padded with zeros.
    to->type = AK_F32;
    for (int j = 0; j < DECODE_BLOCK_KEYS; j++) {
        float *padded = iterator->padded_rows + j * to->size;
        memset(padded + to->size - CHANNEL_BLOCK, 0, CHANNEL_BLOCK * sizeof *padded);
        read_row(tensor->type, padded, to->rows[j], iterator->size);
        to->rows[j] = (const char *)padded;
    }
}

// Goes with reading the block of channels at `offset` in row j. It prefetches the same place of two later rows.
AK_INLINE void prefetch_channel_block(int32_t type, const kv_rows *kv, int j, size_t offset) {
    size_t lines = type == AK_F32 ? 2 : 1;
    for (size_t line = 0; line < lines; line++) {
        size_t at = offset + line * CACHE_LINE_BYTES;
        __builtin_prefetch(kv->l2_prefetch[j] + at, PREFETCH_FOR_READ, PREFETCH_TO_L2);
        __builtin_prefetch(kv->rows[j + L1_PREFETCH_KEYS] + at, PREFETCH_FOR_READ, PREFETCH_TO_L1);
    }
}
