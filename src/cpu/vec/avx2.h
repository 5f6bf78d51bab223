// AVX2 with FMA and F16C: 16 registers of 8 floats.
#pragma once

#include <immintrin.h>

enum { VEC_LANES = 8, VEC_REGISTERS = 16 };
typedef float vec __attribute__((vector_size(32)));

AK_INLINE vec vec_splat(float x) { return _mm256_set1_ps(x); }
AK_INLINE vec vec_fma(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
AK_INLINE vec vec_max(vec a, vec b) { return _mm256_max_ps(a, b); }

AK_INLINE void vec_zip(vec a, vec b, vec *low, vec *high) {
    vec first = _mm256_unpacklo_ps(a, b), second = _mm256_unpackhi_ps(a, b); // these work within 128-bit halves
    *low = _mm256_permute2f128_ps(first, second, 0x20);
    *high = _mm256_permute2f128_ps(first, second, 0x31);
}

AK_INLINE vec vec_load_f16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }

AK_INLINE vec vec_load_bf16(const void *from) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(from)), 16));
}

AK_INLINE void vec_store_f16(void *to, vec x) { _mm_storeu_si128(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
