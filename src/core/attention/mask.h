// Which keys a query sees. This is the only statement of the masking rules, and every back end compiles it.
#pragma once

#include "core/attention/problem.h"

#include <float.h>

// All that masks one query, apart from the bias, the mask tensor and sparsity. Causality, windows and chunks always
// come down to one interval of positions.
typedef struct ak_query_mask {
    int32_t position;
    int32_t first, last; // the visible positions, inclusive
    int32_t limit;       // visible key indices lie below it; 0 for a query that sees nothing
    int32_t segment;
} ak_query_mask;

// What those rules need to know of one key.
typedef struct ak_key_info {
    int32_t index, position;
    int32_t segment; // negative for a key that no query sees
} ak_key_info;

// floor(x / step) * step
AK_INLINE int64_t ak_floor_to(int32_t x, ak_divisor step) {
    int32_t sign = x < 0 ? -1 : 0; // below zero, floor(x / n) is ~(~x / n)
    return (int64_t)(ak_divide(x ^ sign, step) ^ sign) * step.value;
}

// Kernels count positions from their key 0, which in a ring is not the sequence's first. It saturates below.
AK_INLINE int32_t ak_local_position(const ak_attention *p, int32_t position) {
    return ak_max(position, INT32_MIN + p->key_origin) - p->key_origin;
}

// By causality, a window or chunks.
AK_INLINE bool ak_masks_by_position(const ak_attention *p) {
    return p->window_left >= 0 || p->window_right >= 0 || p->causal_block.value || p->chunk.value;
}

// The mask of a query at `position`, from causality, the window, chunks and the sequence's length alone.
AK_INLINE ak_query_mask ak_position_mask(const ak_attention *p, const ak_sequence *sequence, int32_t position) {
    int64_t first = INT32_MIN;
    int64_t last = INT32_MAX;
    if (p->window_left >= 0) first = ak_max64(first, (int64_t)position - p->window_left);
    if (p->window_right >= 0) last = ak_min64(last, (int64_t)position + p->window_right);
    if (p->causal_block.value)
        last = ak_min64(last, ak_floor_to(position, p->causal_block) + p->causal_block.value - 1);
    if (p->chunk.value) {
        int64_t chunk_start = ak_floor_to(position, p->chunk);
        first = ak_max64(first, chunk_start);
        last = ak_min64(last, chunk_start + p->chunk.value - 1);
    }
    ak_query_mask query;
    query.position = ak_local_position(p, position);
    query.first = ak_local_position(p, (int32_t)first);
    query.last = ak_local_position(p, (int32_t)last);
    query.limit = sequence->kv.length;
    query.segment = 0;
    return query;
}

// The position of query i where no table gives it. Dispatch has made sure that this cannot overflow.
AK_INLINE int32_t ak_default_position(const ak_attention *p, const ak_sequence *sequence, int32_t i) {
    return i + (p->align_end ? sequence->kv.length - sequence->q.length : 0) + p->q_offset;
}

// A token that is not valid gets segment -1.
AK_INLINE int32_t ak_segment_at(const ak_token_tables *tables, int32_t b, int32_t token) {
    bool valid = !tables->valid.data || *ak_entry(&tables->valid, b, token);
    int32_t segment = ak_int_at(&tables->segments, b, token, 0);
    return valid ? segment : -1;
}

// i lies below the sequence's q length.
AK_INLINE ak_query_mask ak_query_mask_at(const ak_attention *p, const ak_sequence *sequence, int32_t i) {
    int32_t b = sequence->index;
    int32_t token = sequence->q.start + i;
    int32_t position = ak_int_at(&p->q_tables.positions, b, token, ak_default_position(p, sequence, i));
    ak_query_mask query = ak_position_mask(p, sequence, position);
    query.segment = ak_segment_at(&p->q_tables, b, token);
    int32_t limit = ak_max(ak_int_at(&p->key_limits, b, token, INT32_MAX), p->first_key) - p->first_key;
    query.limit = query.segment < 0 ? 0 : ak_min(limit, query.limit);
    return query;
}

// j lies below the sequence's kv length.
AK_INLINE ak_key_info ak_key_info_at(const ak_attention *p, const ak_sequence *sequence, int32_t j) {
    int32_t b = sequence->index;
    int32_t token = sequence->kv.start + j;
    ak_key_info key = {j, ak_int_at(&p->kv_tables.positions, b, token, j), ak_segment_at(&p->kv_tables, b, token)};
    if (ak_is_in_hidden_page(p, b, j)) key.segment = -1;
    return key;
}

AK_INLINE bool ak_is_visible(ak_query_mask query, ak_key_info key) {
    // No short circuits, so that loops over it vectorise.
    return (int)(key.index < query.limit) & (int)(key.position >= query.first) & (int)(key.position <= query.last) &
           (int)(key.segment == query.segment);
}

// |a - b|, for ALiBi. The difference may not fit an int32_t.
AK_INLINE float ak_distance(int32_t a, int32_t b) { return (float)((uint32_t)ak_max(a, b) - (uint32_t)ak_min(a, b)); }

// Only a bias of -inf hides its key: a finite one stays finite however it is scaled.
AK_INLINE float ak_scale_bias(float bias, float scale) {
    float scaled = ak_clamp_float(bias * scale, -FLT_MAX, FLT_MAX);
    return bias == -INFINITY ? bias : scaled;
}

AK_INLINE bool ak_has_token_tables(const ak_token_tables *tables) {
    return tables->positions.data || tables->segments.data || tables->valid.data;
}

AK_INLINE bool ak_has_positions(const ak_attention *p) {
    return p->q_tables.positions.data || p->kv_tables.positions.data;
}

AK_INLINE bool ak_has_query_tables(const ak_attention *p) {
    return ak_has_token_tables(&p->q_tables) || p->key_limits.data;
}

AK_INLINE bool ak_has_key_tables(const ak_attention *p) { return ak_has_token_tables(&p->kv_tables) || p->hidden_row; }

AK_INLINE bool ak_has_bias_or_mask(const ak_attention *p) { return p->bias.data || p->mask.data; }
