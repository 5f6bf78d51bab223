// What every layer needs, in a form that C, CUDA and HIP all compile.
#pragma once

#include <attnkit/attnkit.h>
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__CUDACC__) || defined(__HIPCC__)
#define AK_INLINE static __host__ __device__ inline __attribute__((always_inline))
#elif defined(__cplusplus)
#define AK_INLINE static inline
#else
#define AK_INLINE static inline __attribute__((always_inline))
#endif

// For short loops, which a GPU compiler would unroll at a great cost in registers.
#if defined(__CUDACC__) || defined(__HIPCC__)
#define AK_ROLLED _Pragma("unroll 1")
#define AK_UNROLLED _Pragma("unroll")
#else
#define AK_ROLLED
#define AK_UNROLLED _Pragma("GCC unroll 32")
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

// Division by a multiplication. A GPU divides in some 30 instructions, which a cold kernel fetches from memory.
typedef struct ak_divisor {
    int32_t value; // 0 stands for "none", and is never divided by
    uint32_t magic, shift;
} ak_divisor;

static inline ak_divisor ak_divisor_of(int32_t value) {
    ak_divisor d = {value, 0, 0};
    while (INT64_C(1) << d.shift < value) d.shift++;
    if (value) d.magic = (uint32_t)((((UINT64_C(1) << d.shift) - (uint32_t)value) << 32) / (uint32_t)value + 1);
    return d;
}

// n is not negative.
AK_INLINE int32_t ak_divide(int32_t n, ak_divisor d) {
    return (int32_t)(((uint32_t)((uint64_t)(uint32_t)n * d.magic >> 32) + (uint32_t)n) >> d.shift);
}

AK_INLINE int32_t ak_remainder(int32_t n, ak_divisor d) { return n - ak_divide(n, d) * d.value; }

AK_INLINE int32_t ak_gcd(int32_t a, int32_t b) {
    while (b) {
        int32_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}
