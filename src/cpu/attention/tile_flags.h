// Finds whether a tile of scores is empty, full or partial. Kernels skip an empty tile, and mask only a partial one.
#pragma once

#include "cpu/attention/dense_bias.h"

// The flags of core/attention/tile_mask.h, for each kind of mask apart, since each has its own pass over the scores.
typedef struct tile_flags {
    int tokens; // lengths, causality, windows, segments and the like
    int sparse; // the splash mask and the block-sparse layout
    int dense;  // the bias and mask tensors
} tile_flags;

// A tile that the sparse masks hide has no keys left, and so no `tokens` flags.
AK_INLINE bool is_visible(tile_flags flags) { return flags.tokens & flags.dense & AK_TILE_VISIBLE; }

AK_INLINE bool is_masked(tile_flags flags) { return (flags.tokens | flags.sparse | flags.dense) & AK_TILE_MASKED; }

// Whether some of `keys` has an entry from `low` to `high`. It is also true for a table that is absent or not dense.
static inline bool may_have_entry_within(const ak_table *table, const ak_sequence *sequence, ak_range keys, int32_t low,
                                         int32_t high) {
    if (!table->data || table->inner_stride != sizeof(int32_t)) return true;
    const int32_t *entries = (const int32_t *)ak_entry(table, sequence->index, sequence->kv.start + keys.begin);
    int found = 0;
    for (int j = 0; j < keys.end - keys.begin; j++) found |= (entries[j] >= low) & (entries[j] <= high);
    return found;
}

// A quick test of a KV block against the bounds of all a task's rows. With segment ids or positions, no range says
// which keys are visible, and classifying every tile of a long sequence of short documents would take most of the time.
static inline bool may_see_block(const ak_attention_task *task, const ak_query_bounds *bounds, ak_range keys) {
    const ak_token_tables *tables = &task->problem->kv_tables;
    return may_have_entry_within(&tables->segments, &task->sequence, keys, bounds->low.segment, bounds->high.segment) &&
           may_have_entry_within(&tables->positions, &task->sequence, keys, bounds->low.first, bounds->high.last);
}

static inline int classify_tokens(const ak_attention_task *task, const query_rows *rows, ak_range keys) {
    const ak_attention *p = task->problem;
    ak_key_bounds bounds = ak_bounds_of_key(ak_key_info_at(p, &task->sequence, keys.end - 1));
    // Without a table for the keys, the two ends tell all.
    int32_t end = ak_has_key_tables(p) ? keys.end - 1 : keys.begin + 1;
    for (int32_t j = keys.begin; j < end; j++)
        bounds = ak_join_key_bounds(bounds, ak_bounds_of_key(ak_key_info_at(p, &task->sequence, j)));
    return ak_classify_tile(&rows->bounds, &bounds);
}

// It also trims the empty mask tiles from both ends of `keys`.
static inline int classify_sparse(const ak_attention *p, const query_rows *rows, ak_range *keys) {
    ak_range visible = {INT32_MAX, 0};
    int flags = 0;
    int gap_flags = 0; // of the empty mask tiles that follow a visible one; they count if another visible one comes
    for (int32_t n = keys->begin / AK_MASK_TILE; n <= (keys->end - 1) / AK_MASK_TILE; n++) {
        uint32_t word = ak_sparse_flags(p, rows->extent, n / AK_TILES_PER_WORD);
        int own_flags = (int)(word >> (n % AK_TILES_PER_WORD * 2) & AK_TILE_PARTIAL);
        if (own_flags & AK_TILE_VISIBLE) {
            int32_t end = (int32_t)ak_min64((n + INT64_C(1)) * AK_MASK_TILE, INT32_MAX);
            visible = ak_join_ranges(visible, (ak_range){n * AK_MASK_TILE, end});
            flags |= own_flags | gap_flags;
        } else if (flags) {
            gap_flags = own_flags;
        }
    }
    *keys = ak_intersect(*keys, visible);
    return flags;
}

// `keys` are at most BLOCK_KEYS. The sparse masks may trim them, and the flags are then those of the rest.
static inline tile_flags classify_tile(const ak_attention_task *task, const query_rows *rows, ak_range *keys) {
    const ak_attention *p = task->problem;
    tile_flags flags = {.tokens = 0, .sparse = AK_TILE_VISIBLE, .dense = AK_TILE_VISIBLE};
    if (!is_empty_range(*keys) && ak_is_sparse(p)) flags.sparse = classify_sparse(p, rows, keys);
    if (is_empty_range(*keys)) return flags;
    flags.tokens = classify_tokens(task, rows, *keys);
    if ((flags.tokens & AK_TILE_VISIBLE) && ak_has_bias_or_mask(p)) flags.dense = classify_dense(task, rows, *keys);
    return flags;
}
