// AVX-512 F, BW, DQ and VL: 32 registers of 16 floats.
#pragma once

#include "cpu/simd/x86.h"

#define AK_VECTOR_ISA avx512

enum { VEC_LANES = 16, VEC_REGISTERS = 32 };
typedef float vec __attribute__((vector_size(64)));
typedef int32_t vec_ints __attribute__((vector_size(64)));

AK_INLINE vec vec_splat(float x) { return _mm512_set1_ps(x); }
AK_INLINE vec vec_fma(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
AK_INLINE vec vec_max(vec a, vec b) { return _mm512_max_ps(a, b); }

AK_INLINE void vec_zip(vec a, vec b, vec *low, vec *high) {
    __m512i low_halves = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    __m512i high_halves = _mm512_add_epi32(low_halves, _mm512_set1_epi32(VEC_LANES / 2));
    *low = _mm512_permutex2var_ps(a, low_halves, b);
    *high = _mm512_permutex2var_ps(a, high_halves, b);
}

AK_INLINE vec vec_add_pairs(vec a, vec b) {
    __m512i even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
    __m512i odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
    return _mm512_permutex2var_ps(a, even, b) + _mm512_permutex2var_ps(a, odd, b);
}

AK_INLINE uint32_t vec_lane_bits(vec_ints mask) { return _mm512_movepi32_mask((__m512i)mask); }

// fp8.h explains it.
AK_INLINE void vec_load_fp8_pair(const void *from, vec pair[2]) {
    __m512i shifted = _mm512_slli_epi16(_mm512_cvtepi8_epi16(_mm256_loadu_si256(from)), FP8_SHIFT);
    __m512i incremented = _mm512_add_epi16(shifted, _mm512_set1_epi16(FP8_LAST_PLACE));
    __m512i halves = shifted ^ (incremented & _mm512_set1_epi16(F16_EXPONENT_TOP));
    pair[0] = _mm512_cvtph_ps(_mm512_castsi512_si256(halves));
    pair[1] = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(halves, 1));
}

AK_INLINE vec_ints vec_load_i8(const void *from) { return (vec_ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(from)); }
AK_INLINE vec_ints vec_look_up_i8(const void *table, vec_ints i) {
    return (vec_ints)_mm512_permutexvar_epi32((__m512i)i, (__m512i)vec_load_i8(table));
}
AK_INLINE vec vec_splat_f16(const void *from) { return _mm512_cvtph_ps(_mm256_set1_epi16(*(const short *)from)); }
AK_INLINE vec vec_load_fp8(const void *from) {
    return (float)FP8_RESCALE * _mm512_cvtph_ps(fp8_as_f16(_mm_loadu_si128(from)));
}
AK_INLINE vec vec_load_f16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }

AK_INLINE vec vec_load_bf16(const void *from) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)), 16));
}

AK_INLINE void vec_store_f16(void *to, vec x) {
    _mm256_storeu_si256(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
