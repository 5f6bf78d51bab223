// Rounds operands to bf16, for AMX and for AVX512-BF16. Both multiply pairs of neighbours along the inner dimension, so
// B is in VNNI order: lane j of row i holds the pair B[2 i][j], B[2 i + 1][j].
#pragma once

#include "cpu/simd/rows.h"

enum { BF16_LANES = 2 * VEC_LANES };

// How many vectors hold `size` values.
AK_INLINE int bf16_vectors(int size) { return (size + BF16_LANES - 1) / BF16_LANES; }

// Two rows of B become one in VNNI order.
AK_INLINE vec pack_vnni(vec even_row, vec odd_row) {
    const vec_bits lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const vec_bits interleave = lanes | (lanes + VEC_LANES) << 16;
    return (vec)_mm512_permutexvar_epi16((__m512i)interleave, round_to_bf16(even_row, odd_row));
}

// load_as_bf16 for the rarer types.
static __attribute__((noinline)) __m512i convert_to_bf16(int32_t type, const char *values, int count) {
    vec floats[2] = {{0}};
    read_row(type, (float *)floats, values, count);
    return round_to_bf16(floats[0], floats[1]);
}

// The 32 values from `first` of a row that has `size`. Those past its end are zeros, and so is a row that is NULL.
AK_INLINE __m512i load_as_bf16(int32_t type, const char *row, int first, int size) {
    if (!row) return _mm512_setzero_si512();
    int count = ak_min(BF16_LANES, size - first);
    if (type == AK_BF16) {
        __mmask32 within_row = UINT32_MAX >> (BF16_LANES - count);
        return _mm512_maskz_loadu_epi16(within_row, (const uint16_t *)row + first);
    }
    if (type == AK_F32 && count == BF16_LANES) {
        const float *values = (const float *)row + first;
        return round_to_bf16(vec_load(values), vec_load(values + VEC_LANES));
    }
    return convert_to_bf16(type, row + ak_row_bytes(type, first), count);
}
