// The state of an online softmax, and how a row's epilogue ends it.
#pragma once

#include "core/attention/problem.h"

// Over the keys so far, the sum of exp(s) is sum * exp(max). The two stay apart, since in lse = max + ln(sum) a huge
// max would swallow the sum.
typedef struct ak_softmax_state {
    float max, sum;
} ak_softmax_state;

// What brings a result that was taken against `max` to the scale of `new_max`.
AK_INLINE float ak_rescale_factor(float max, float new_max) { return max == -INFINITY ? 0 : expf(max - new_max); }

// Split-KV leaves a partial row for each split: the unnormalised O, padded to 16 bytes, and then 16 bytes that begin
// with its state.
AK_CONSTEXPR int32_t ak_partial_floats(int32_t value_size) { return (value_size + 3) / 4 * 4 + 4; }

AK_INLINE ak_softmax_state *ak_partial_state(float *partial, int32_t value_size) {
    return (ak_softmax_state *)(partial + ak_partial_floats(value_size) - 4);
}

AK_INLINE void ak_store_lse(char *to, ak_softmax_state state, bool as_state) {
    if (as_state) ((float *)to)[1] = state.sum;
    *(float *)to = as_state ? state.max : state.max + logf(state.sum);
}

// Ends the softmax of query i: adds the sink to the denominator, stores lse if asked to, and returns the factor that
// normalises O. A factor of 0 means that the row is zeros, whatever was accumulated.
AK_INLINE float ak_finish_row(const ak_attention *p, const ak_sequence *sequence, int32_t i, int32_t head,
                              int32_t kv_head, float row_max, float row_sum, bool stores_lse) {
    float factor = 0;
    ak_softmax_state state = {-INFINITY, 1};
    if (i < sequence->q.length) {
        float sink = ak_head_value(&p->sinks, head, -INFINITY);
        state.max = sink;
        if (row_sum != 0) {
            factor = ak_kv_scale(&p->v_scale, sequence->index, kv_head);
            if (p->sinks.data) {
                float new_max = fmaxf(row_max, sink);
                float rescale = expf(row_max - new_max);
                row_sum = row_sum * rescale + expf(sink - new_max);
                factor *= rescale;
                row_max = new_max;
            }
            factor /= row_sum;
            state.max = row_max;
            state.sum = row_sum;
        }
    }
    if (stores_lse && p->lse.data) ak_store_lse(ak_query_row(&p->lse, sequence, i, head), state, p->lse_is_state);
    return factor;
}
