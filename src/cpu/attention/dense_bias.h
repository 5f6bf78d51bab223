// Reads the bias and mask tensors, as one additive bias in which -inf hides a key.
#pragma once

#include "cpu/attention/query_rows.h"
#include "cpu/simd/rows.h"

// to[j] = what is added to one lane's score for key keys.begin + j
static inline void read_dense_bias(float *restrict to, const ak_attention_task *task, const query_rows *rows, int lane,
                                   ak_range keys) {
    const ak_attention *p = task->problem;
    int32_t b = task->sequence.index;
    int32_t head = rows->head[lane];
    int32_t count = keys.end - keys.begin;
    if (p->bias.data) {
        const char *bias = ak_score_row(&p->bias, b, head, rows->token[lane]) + keys.begin * p->bias.key_stride;
        if (p->bias.key_stride == ak_float_bytes(p->bias.type)) {
            read_row(p->bias.type, to, bias, count);
        } else {
            for (int j = 0; j < count; j++) to[j] = ak_read_float(p->bias.type, bias + j * p->bias.key_stride, 0);
        }
        float scale = ak_head_value(&p->bias_scale, head, 1);
        if (scale != 1) {
            for (int j = 0; j < count; j++) to[j] = ak_scale_bias(to[j], scale);
        }
    } else {
        memset(to, 0, (size_t)count * sizeof *to);
    }
    if (p->mask.data) {
        int64_t stride = p->mask.key_stride;
        const char *mask = ak_score_row(&p->mask, b, head, rows->token[lane]) + keys.begin * stride;
        for (int j = 0; j < count; j++) to[j] = mask[j * stride] ? to[j] : -INFINITY;
    }
}

// Whether a lane's row of the bias or the mask may differ from that of the lane before it.
AK_INLINE bool has_own_dense_row(const ak_attention *p, const query_rows *rows, int lane) {
    bool differs_by_head = p->bias.head_stride || p->mask.head_stride || p->bias_scale.inner_stride;
    bool differs_by_token = p->bias.query_stride || p->mask.query_stride;
    return lane == 0 || differs_by_head || (differs_by_token && rows->token[lane] != rows->token[lane - 1]);
}

// ---- Classifying a tile ----

// How 32 bits of a bias or a mask read where all their keys are hidden, and where all are left as they are.
typedef struct dense_bits {
    uint32_t hidden, clear;
    uint32_t sign; // ignored in `clear`, since masks made by multiplying have -0
} dense_bits;

AK_INLINE dense_bits dense_bits_of(int32_t type) {
    if (type == AK_F32) return (dense_bits){.hidden = 0xff800000, .sign = 0x80000000};
    if (type == AK_F16) return (dense_bits){.hidden = 0xfc00fc00, .sign = 0x80008000};
    if (type == AK_BF16) return (dense_bits){.hidden = 0xff80ff80, .sign = 0x80008000};
    return (dense_bits){.clear = 0x01010101}; // a true that is not 1 only makes its tile partial
}

AK_INLINE bool has_any_bit(vec_bits bits) {
    uint32_t any = 0;
    for (int i = 0; i < VEC_LANES; i++) any |= bits[i];
    return any;
}

// classify_dense for one tensor whose rows are whole vectors. It compares bits, and converts nothing.
static inline int classify_dense_bits(const ak_attention_task *task, const ak_score_table *table,
                                      const query_rows *rows, ak_range keys) {
    dense_bits expected = dense_bits_of(table->type);
    vec_bits not_hidden = {0};
    vec_bits not_clear = {0};
    for (int lane = 0; lane < rows->count; lane++) {
        if (!has_own_dense_row(task->problem, rows, lane)) continue;
        const char *row = ak_score_row(table, task->sequence.index, rows->head[lane], rows->token[lane]);
        for (int64_t at = keys.begin * table->key_stride; at < keys.end * table->key_stride; at += sizeof(vec)) {
            vec_bits bits = (vec_bits)vec_load(row + at);
            not_hidden |= bits ^ expected.hidden;
            not_clear |= (bits & ~expected.sign) ^ expected.clear;
        }
        // A bias that is more than a mask shows in the first row.
        if (lane == 0 && has_any_bit(not_hidden) && has_any_bit(not_clear)) break;
    }
    return (has_any_bit(not_hidden) ? AK_TILE_VISIBLE : 0) | (has_any_bit(not_clear) ? AK_TILE_MASKED : 0);
}

// The flags of core/attention/tile_mask.h, from the bias and the mask.
static inline int classify_dense(const ak_attention_task *task, const query_rows *rows, ak_range keys) {
    const ak_attention *p = task->problem;
    const ak_score_table *table = p->bias.data ? &p->bias : &p->mask;
    int value_bytes = p->bias.data ? ak_float_bytes(p->bias.type) : 1;
    bool is_whole_vectors =
        table->key_stride == value_bytes && (keys.end - keys.begin) * value_bytes % sizeof(vec) == 0;
    if (is_whole_vectors && !(p->bias.data && p->mask.data)) return classify_dense_bits(task, table, rows, keys);

    int flags = 0;
    for (int lane = 0; lane < rows->count && flags != AK_TILE_PARTIAL; lane++) {
        if (!has_own_dense_row(p, rows, lane)) continue;
        float bias[BLOCK_KEYS];
        read_dense_bias(bias, task, rows, lane, keys);
        for (int j = 0; j < keys.end - keys.begin; j++) flags |= ak_classify_bias(bias[j]);
    }
    return flags;
}
