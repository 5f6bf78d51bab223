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

// An inline function that templates can also call at compile time.
#ifdef __cplusplus
#define AK_CONSTEXPR AK_INLINE constexpr
#else
#define AK_CONSTEXPR AK_INLINE
#endif

// AK_ROLLED is for short loops, which a GPU compiler would unroll at a great cost in registers.
#if defined(__CUDACC__) || defined(__HIPCC__)
#define AK_ROLLED _Pragma("unroll 1")
#define AK_UNROLLED _Pragma("unroll")
#else
#define AK_ROLLED
#define AK_UNROLLED _Pragma("GCC unroll 32")
#endif
#define rolled_for AK_ROLLED for
#define unrolled_for AK_UNROLLED for

#define AK_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define AK_LOG2E 1.44269504088896340736f

AK_CONSTEXPR int32_t ak_min(int32_t a, int32_t b) { return a < b ? a : b; }
AK_CONSTEXPR int32_t ak_max(int32_t a, int32_t b) { return a > b ? a : b; }
AK_CONSTEXPR int32_t ak_clamp(int32_t x, int32_t low, int32_t high) { return ak_min(ak_max(x, low), high); }
AK_CONSTEXPR int64_t ak_min64(int64_t a, int64_t b) { return a < b ? a : b; }
AK_CONSTEXPR int64_t ak_max64(int64_t a, int64_t b) { return a > b ? a : b; }
AK_CONSTEXPR int64_t ak_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
AK_CONSTEXPR int64_t ak_round_up(int64_t a, int64_t b) { return ak_ceil_div(a, b) * b; }

// Unlike fminf and fmaxf, it lets NaN through.
AK_INLINE float ak_clamp_float(float x, float low, float high) {
    if (x < low) return low;
    return x > high ? high : x;
}

// Division by a multiplication and a shift, since a GPU takes some 30 instructions to divide:
//   n / value = (mulhi(n, magic) + n) >> shift
typedef struct ak_divisor {
    int32_t value; // 0 stands for "none", and is never divided by
    uint32_t magic, shift;
} ak_divisor;

static inline ak_divisor ak_divisor_of(int32_t value) {
    ak_divisor divisor = {value, 0, 0};
    if (!value) return divisor;
    while (INT64_C(1) << divisor.shift < value) divisor.shift++;
    uint64_t excess = (UINT64_C(1) << divisor.shift) - (uint32_t)value;
    divisor.magic = (uint32_t)((excess << 32) / (uint32_t)value + 1);
    return divisor;
}

// n is not negative.
AK_INLINE int32_t ak_divide(int32_t n, ak_divisor divisor) {
    uint32_t high = (uint32_t)((uint64_t)(uint32_t)n * divisor.magic >> 32);
    return (int32_t)((high + (uint32_t)n) >> divisor.shift);
}

// The remainder by "none" is n.
AK_INLINE int32_t ak_remainder(int32_t n, ak_divisor divisor) { return n - ak_divide(n, divisor) * divisor.value; }

AK_INLINE int32_t ak_gcd(int32_t a, int32_t b) {
    while (b) {
        int32_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}
