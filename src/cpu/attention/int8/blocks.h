// What both integer products need of ggml's blocks, whose layouts core/convert.h gives.
#pragma once

#include "cpu/attention/decode.h"
#include "cpu/simd/bytes.h"
#include "cpu/simd/rows.h"

// What precedes the codes of each block, as [block of channels][key], so that a vector of it has a key in each lane.
typedef struct block_headers {
    uint16_t scales[MAX_CHANNEL_BLOCKS][DECODE_BLOCK_KEYS];
    uint16_t minimums[MAX_CHANNEL_BLOCKS][DECODE_BLOCK_KEYS];
    uint32_t fifth_bits[MAX_CHANNEL_BLOCKS][DECODE_BLOCK_KEYS];
} block_headers;

enum { HEADER_KEYS = 8 }; // that are read together

// Stores of single f16s would hold up the vector loads that follow, so they are joined in a register.
AK_INLINE void gather_f16(uint16_t *to, const char *const *rows, int64_t offset) {
    uint16_t joined __attribute__((vector_size(HEADER_KEYS * sizeof(uint16_t))));
    unrolled_for (int j = 0; j < HEADER_KEYS; j++) joined[j] = *(const uint16_t *)(rows[j] + offset);
    memcpy(to, &joined, sizeof joined);
}

AK_INLINE void read_headers(int32_t type, block_headers *restrict to, const decode_kv *kv) {
    for (int key = 0; key < DECODE_BLOCK_KEYS; key += HEADER_KEYS) {
        const char *rows[HEADER_KEYS];
        unrolled_for (int j = 0; j < HEADER_KEYS; j++) rows[j] = kv->rows[key + j];
        for (int n = 0; n < kv->size / CHANNEL_BLOCK; n++) {
            int64_t offset = kv->head_offset + channel_block_offset(type, n);
            gather_f16(&to->scales[n][key], rows, offset);
            if (ak_has_minimum(type)) gather_f16(&to->minimums[n][key], rows, offset + AK_QUANT_SCALE_BYTES);
            if (!ak_has_fifth_bits(type)) continue;
            unrolled_for (int j = 0; j < HEADER_KEYS; j++)
                memcpy(&to->fifth_bits[n][key + j], rows[j] + offset + ak_fifth_bits_offset(type), sizeof(uint32_t));
        }
    }
}

// The larger magnitude in each lane. As integers, the bits of NaN are the largest, so it is never dropped.
AK_INLINE vec max_magnitude(vec x, vec magnitude) {
    vec_ints bits = (vec_ints)x & (int32_t)AK_F32_MAGNITUDE;
    return (vec)vec_max_ints(bits, (vec_ints)magnitude);
}

// The largest of the lanes' magnitudes, in every lane.
AK_INLINE vec max_magnitude_of_lanes(vec magnitudes) {
    unrolled_for (int distance = 1; distance < VEC_LANES; distance *= 2)
        magnitudes = (vec)vec_max_ints((vec_ints)magnitudes, (vec_ints)vec_swap_lanes(magnitudes, distance));
    return magnitudes;
}

// Calls function(type, ...) with the type as a constant.
#define WITH_CONSTANT_BLOCK_TYPE(type, function, ...)                                                                  \
    switch (type) {                                                                                                    \
        BLOCK_TYPE_CASES(function, __VA_ARGS__)                                                                        \
    default: __builtin_trap();                                                                                         \
    }
