// What the kernels of gpu/ need from a vendor, besides its matrix tile: lanes, copies and numbers.
#pragma once

#include "core/formats.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#define DEVICE __device__ __forceinline__
#define HOST_DEVICE __host__ __device__ __forceinline__
#define unrolled_for _Pragma("unroll") for
#define KERNEL_ARGUMENT const __grid_constant__

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#define AK_BEFORE_SM80 1
#else
#define AK_BEFORE_SM80 0
#endif

namespace ak {

// ---- Lanes ----

constexpr int kLanes = 32;
constexpr unsigned kAllLanes = ~0u;

DEVICE int lane_id() { return threadIdx.x % kLanes; }
DEVICE int warp_id() { return threadIdx.x / kLanes; }
template <typename T> DEVICE T from_lane(T x, int lane) { return __shfl_sync(kAllLanes, x, lane); }
template <typename T> DEVICE T from_partner(T x, int distance) { return __shfl_xor_sync(kAllLanes, x, distance); }
DEVICE bool any_lane(bool x) { return __any_sync(kAllLanes, x); }
// The lowest lane where x holds, or -1.
DEVICE int first_lane(bool x) { return __ffs(__ballot_sync(kAllLanes, x)) - 1; }

DEVICE int min_of_lanes(int x) {
#if AK_BEFORE_SM80
    unrolled_for (int distance = 1; distance < kLanes; distance *= 2) x = min(x, from_partner(x, distance));
    return x;
#else
    return __reduce_min_sync(kAllLanes, x);
#endif
}

DEVICE int max_of_lanes(int x) { return ~min_of_lanes(~x); }

// The sum over this lane and the lower ones.
DEVICE uint32_t running_sum(uint32_t x) {
    unrolled_for (int distance = 1; distance < kLanes; distance *= 2) {
        uint32_t lower = __shfl_up_sync(kAllLanes, x, distance);
        x += lane_id() >= distance ? lower : 0;
    }
    return x;
}

// ---- Kernels that overlap ----

DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// ---- Copies into shared memory ----

DEVICE char *dynamic_shared() {
    extern __shared__ __align__(1024) char memory[];
    return memory;
}

DEVICE uint32_t shared_address(const void *pointer) { return __cvta_generic_to_shared(pointer); }

// Starts filling 16 aligned bytes with the first `count` at `from`, and then zeros.
DEVICE void copy_start_async(void *to, const void *from, int count) {
#if AK_BEFORE_SM80
    for (int i = 0; i < 4; i++)
        static_cast<uint32_t *>(to)[i] = 4 * i < count ? static_cast<const uint32_t *>(from)[i] : 0;
#else
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(count)
                 : "memory");
#endif
}

// Starts copying 16 aligned bytes, or zeros without touching `from`.
DEVICE void copy_async(void *to, const void *from, bool real) {
#if AK_BEFORE_SM80
    *static_cast<uint4 *>(to) = real ? *static_cast<const uint4 *>(from) : uint4{};
#else
    copy_start_async(to, from, real ? 16 : 0);
#endif
}

DEVICE void prefetch(const void *address) { asm volatile("prefetch.L1 [%0];" ::"l"(address)); }

DEVICE void close_copy_batch() {
#if !AK_BEFORE_SM80
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's batches but the `later` last ones, of which there may be three.
DEVICE void await_copy_batches(int later) {
#if !AK_BEFORE_SM80
    asm volatile("cp.async.wait_group 3;" ::: "memory");
    if (later < 3) asm volatile("cp.async.wait_group 2;" ::: "memory");
    if (later < 2) asm volatile("cp.async.wait_group 1;" ::: "memory");
    if (later < 1) asm volatile("cp.async.wait_group 0;" ::: "memory");
#endif
}

// Waits for this thread's copies.
DEVICE void await_copies() {
#if !AK_BEFORE_SM80
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// ---- Numbers ----

using f16 = __half;
using bf16 = __nv_bfloat16;

DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Good to about 2^-11, as a 16-bit score is.
DEVICE float fast_tanh(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

template <typename To, typename From> DEVICE To bit_cast(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

// Two floats as two values of a 16-bit type, the first in the low half.
DEVICE uint32_t pack(int32_t type, float low, float high) {
    return type == AK_F16 ? bit_cast<uint32_t>(__floats2half2_rn(low, high))
                          : bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
}

DEVICE float unpack(int32_t type, uint16_t bits) {
    return type == AK_F16 ? __half2float(__ushort_as_half(bits)) : ak_from_bf16(bits);
}

template <typename T> constexpr int32_t kType = AK_F32;
template <> inline constexpr int32_t kType<f16> = AK_F16;
template <> inline constexpr int32_t kType<bf16> = AK_BF16;

} // namespace ak
