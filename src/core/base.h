// What every layer needs, in a form that C, CUDA and HIP all compile.
#pragma once

#include <attnkit/attnkit.h>
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__CUDACC__) || defined(__HIPCC__)
#define AK_INLINE static __host__ __device__ __forceinline__
#else
#define AK_INLINE static inline __attribute__((always_inline))
#endif

#define AK_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define AK_LOG2E 1.44269504088896340736f

AK_INLINE int32_t ak_min(int32_t a, int32_t b) { return a < b ? a : b; }
AK_INLINE int32_t ak_max(int32_t a, int32_t b) { return a > b ? a : b; }
AK_INLINE int32_t ak_clamp(int32_t x, int32_t low, int32_t high) { return ak_min(ak_max(x, low), high); }
AK_INLINE int64_t ak_min64(int64_t a, int64_t b) { return a < b ? a : b; }
AK_INLINE int64_t ak_max64(int64_t a, int64_t b) { return a > b ? a : b; }
AK_INLINE int64_t ak_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
AK_INLINE int64_t ak_round_up(int64_t a, int64_t b) { return ak_ceil_div(a, b) * b; }

AK_INLINE int32_t ak_gcd(int32_t a, int32_t b) {
    while (b) {
        int32_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}
