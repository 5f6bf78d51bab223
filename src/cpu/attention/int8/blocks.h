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

AK_INLINE void read_headers(int32_t type, block_headers *restrict to, const decode_kv *kv) {
    enum { KEYS = 8 }; // whose rows stay in registers
    for (size_t first = 0; first < DECODE_BLOCK_KEYS; first += KEYS) {
        const char *rows[KEYS];
        unrolled_for (size_t j = 0; j < KEYS; j++) rows[j] = kv->rows[first + j];
        for (int n = 0; n < kv->size / CHANNEL_BLOCK; n++) {
            unrolled_for (size_t j = 0; j < KEYS; j++) {
                const char *block = rows[j] + (kv->head_offset + channel_block_offset(type, n));
                size_t key = first + j;
                memcpy(&to->scales[n][key], block, sizeof(uint16_t));
                if (ak_has_minimum(type)) memcpy(&to->minimums[n][key], block + AK_QUANT_SCALE_BYTES, sizeof(uint16_t));
                if (ak_has_fifth_bits(type))
                    memcpy(&to->fifth_bits[n][key], block + ak_fifth_bits_offset(type), sizeof(uint32_t));
            }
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
    case AK_Q8_0: function(AK_Q8_0, __VA_ARGS__); break;                                                               \
    case AK_Q4_0: function(AK_Q4_0, __VA_ARGS__); break;                                                               \
    case AK_Q4_1: function(AK_Q4_1, __VA_ARGS__); break;                                                               \
    case AK_Q5_0: function(AK_Q5_0, __VA_ARGS__); break;                                                               \
    case AK_Q5_1: function(AK_Q5_1, __VA_ARGS__); break;                                                               \
    case AK_IQ4_NL: function(AK_IQ4_NL, __VA_ARGS__); break;                                                           \
    default: __builtin_trap();                                                                                         \
    }
