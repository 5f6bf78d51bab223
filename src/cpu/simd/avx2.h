// AVX2 with FMA and F16C: 16 registers of 8 floats.
#pragma once

#include "cpu/simd/x86.h"

#define AK_VECTOR_ISA avx2

enum { VEC_LANES = 8, VEC_REGISTERS = 16 };
typedef float vec __attribute__((vector_size(32)));
typedef int32_t vec_ints __attribute__((vector_size(32)));

AK_INLINE vec vec_splat(float x) { return _mm256_set1_ps(x); }
AK_INLINE vec vec_fma(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
AK_INLINE vec vec_max(vec a, vec b) { return _mm256_max_ps(a, b); }

AK_INLINE void vec_zip(vec a, vec b, vec *low, vec *high) {
    // Unpacking works within 128-bit halves, so the halves are then put in order.
    vec first = _mm256_unpacklo_ps(a, b);
    vec second = _mm256_unpackhi_ps(a, b);
    *low = _mm256_permute2f128_ps(first, second, 0x20);
    *high = _mm256_permute2f128_ps(first, second, 0x31);
}

AK_INLINE vec vec_add_pairs(vec a, vec b) {
    __m256d sums = _mm256_castps_pd(_mm256_hadd_ps(a, b)); // its quarters come from a, b, a, b
    return _mm256_castpd_ps(_mm256_permute4x64_pd(sums, _MM_SHUFFLE(3, 1, 2, 0)));
}

AK_INLINE uint32_t vec_lane_bits(vec_ints mask) { return (uint32_t)_mm256_movemask_ps((vec)mask); }

AK_INLINE void vec_load_fp8_pair(const void *from, vec pair[2]) {
    __m256i halves = fp8_as_f16(_mm_loadu_si128(from));
    pair[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
    pair[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
}

AK_INLINE vec vec_load_fp8(const void *from) {
    return (float)FP8_RESCALE * _mm256_cvtph_ps(_mm256_castsi256_si128(fp8_as_f16(_mm_loadl_epi64(from))));
}

// The entry lands in a lane's top byte, from which a shift extends its sign.
AK_INLINE vec_ints vec_look_up_i8(const void *table, vec_ints i) {
    return (vec_ints)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table)), (__m256i)(i << 24)) >> 24;
}

AK_INLINE vec_ints vec_load_i8(const void *from) { return (vec_ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)); }
AK_INLINE vec vec_splat_f16(const void *from) { return _mm256_cvtph_ps(_mm_set1_epi16(*(const short *)from)); }
AK_INLINE vec vec_load_f16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }

AK_INLINE vec vec_load_bf16(const void *from) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(from)), 16));
}

AK_INLINE void vec_store_f16(void *to, vec x) { _mm_storeu_si128(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
