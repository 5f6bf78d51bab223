// What the kernels of gpu/ need from a vendor, besides its matrix tile: lanes, copies, numbers and launches.
#pragma once

#include "core/backend.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#define DEVICE __device__ __forceinline__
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

// ---- Copies into shared memory ----

DEVICE char *dynamic_shared() {
    extern __shared__ __align__(1024) char memory[];
    return memory;
}

DEVICE uint32_t shared_address(const void *pointer) { return __cvta_generic_to_shared(pointer); }

// Starts copying 16 aligned bytes, or zeros without touching `from`.
DEVICE void copy_async(void *to, const void *from, bool real) {
#if AK_BEFORE_SM80
    *static_cast<uint4 *>(to) = real ? *static_cast<const uint4 *>(from) : uint4{};
#else
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(real ? 16 : 0)
                 : "memory");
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

// ---- Launches ----

#define AK_VENDOR "cuda"

inline bool has_matrix_tile(const ak_device &device, int32_t type) { return type != AK_BF16 || device.level >= 80; }

inline ak_status report(ak_error *error, cudaError_t result, const char *action) {
    if (result == cudaSuccess) return AK_OK;
    cudaGetLastError(); // reported here, so the next call must not find it
    return AK_FAIL(error, result == cudaErrorMemoryAllocation ? AK_OUT_OF_MEMORY : AK_DEVICE_FAILURE,
                   "CUDA could not %s: %s", action, cudaGetErrorString(result));
}

// Each kernel takes one struct.
inline ak_status launch(const ak_call &call, const void *kernel, dim3 grid, int threads, int shared_bytes,
                        const void *argument) {
    void *arguments[] = {const_cast<void *>(argument)};
    return report(
        call.error,
        cudaLaunchKernel(kernel, grid, threads, arguments, shared_bytes, static_cast<cudaStream_t>(call.stream)),
        "launch a kernel");
}

inline ak_status zero_async(const ak_call &call, void *memory, size_t bytes) {
    return report(call.error, cudaMemsetAsync(memory, 0, bytes, static_cast<cudaStream_t>(call.stream)),
                  "clear scratch");
}

inline ak_status allow_shared_bytes(ak_error *error, const void *kernel, int bytes) {
    return report(error, cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
                  "load a kernel");
}

} // namespace ak
