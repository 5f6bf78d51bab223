// Lists what the ranks of a ring must agree on.
#include "dispatch/ring/settings.h"

static uint32_t checksum(const ak_table *lengths, int32_t batch) {
    const uint32_t multiplier = 2654435761u; // a prime near 2^32 / phi, as in Fibonacci hashing
    if (!lengths->data) return 0;
    uint32_t sum = 0;
    for (int32_t b = 0; b < batch; b++) sum = sum * multiplier + (uint32_t)ak_int_at(lengths, 0, b, 0) + 1;
    return sum;
}

#define IS_GIVEN(field) {"whether " #field " is given", ak_given(&args->field)}

ak_ring_settings ak_ring_settings_of(const ak_attention_args *args, const ak_ring *ring) {
    const ak_attention *p = &ring->problem;
    return (ak_ring_settings){{
        {"batch", p->batch},
        {"q's heads", p->q_heads},
        {"k's heads", p->kv_heads},
        {"head size", p->head_size},
        {"v's head size", p->value_size},
        {"q's type", p->q.type},
        {"k's type", p->k.type},
        {"v's type", p->v.type},
        {"compute_type", p->compute_type},
        {"whether compute_type is int8", p->allows_int8},
        {"scale", p->scale},
        {"softcap", p->softcap},
        {"align", args->align},
        {"q_offset", p->q_offset},
        {"window_left", p->window_left},
        {"causal or window_right", p->window_right},
        {"causal_block", p->causal_block.value},
        {"chunk", p->chunk.value},
        {"shared_queries", ring->shared_queries},
        {"the shared queries' count", ring->shared_queries ? p->queries.tokens : 0},
        {"q_lengths' checksum", checksum(&p->queries.lengths, p->batch)},
        {"kv_lengths' checksum", checksum(&p->keys.lengths, p->batch)},
        {"dropout", args->dropout},
        {"seed's low half", (uint32_t)args->seed}, // a double cannot hold all 64 bits
        {"seed's high half", (uint32_t)(args->seed >> 32)},
        {"whether the pass is backward", ring->backward != NULL},
        IS_GIVEN(seed_offset),
        IS_GIVEN(bias),
        IS_GIVEN(bias_scale),
        IS_GIVEN(mask),
        IS_GIVEN(alibi_slopes),
        IS_GIVEN(sinks),
        IS_GIVEN(k_scale),
        IS_GIVEN(v_scale),
        IS_GIVEN(q_positions),
        IS_GIVEN(kv_positions),
        IS_GIVEN(kv_segment_ids),
        IS_GIVEN(q_valid),
        IS_GIVEN(kv_valid),
        IS_GIVEN(key_limits),
    }};
}
