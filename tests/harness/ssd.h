// Random SSD calls, and the recurrence in float64, one token at a time.
#pragma once

#include "arena.h"

enum ssd_feature {
    SKIP = 1 << 0,         // D [H]
    CHANNEL_SKIP = 1 << 1, // D [H, P]
    GATE = 1 << 2,
    SOFTPLUS = 1 << 3, // with a bias
    LIMITS = 1 << 4,
    INITIAL = 1 << 5,
    POOLS = 1 << 6,    // states go by indices, some negative
    IN_PLACE = 1 << 7, // initial and final states are one pool
    RAGGED = 1 << 8,
    FUSED = 1 << 9,       // x, B and C are slices of one projection, at odd addresses
    SLOW_DECAY = 1 << 10, // states last for thousands of tokens
    SSD_FEATURE_COUNT = 11,
    STEP = 1 << 11,
    KEEPS_EACH = 1 << 12, // a step stores the state after each token
};

// Types default to `type`, and the state's to f32. A `chunk_size` gives Megatron's tables, and raw states if small.
typedef struct ssd_scenario {
    const char *name;
    int batch, length, heads, groups, head_size, state_size;
    unsigned features;
    ak_type type, bc_type, state_type, compute_type;
    int chunk_size;
} ssd_scenario;

ak_ssd_args make_ssd_call(arena *a, ssd_scenario s, uint64_t seed);
ak_ssd_args ssd_on_device(const arena *a, ak_ssd_args args);

// Makes the call, a step where it has `states`, and compares every `stride`th head. Returns the worst error as a
// share of what the types allow; infinite if anything else changed.
double ssd_error(arena *a, const ak_ssd_args *args, int stride);
// Its two halves, for a caller that makes the call itself.
ak_tensor ssd_states_before(arena *a, const ak_ssd_args *args);
double ssd_result_error(const arena *a, const ak_ssd_args *args, ak_tensor before, int stride);
