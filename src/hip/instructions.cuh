// AMD's form of the instructions that the kernels of gpu/ use; docs/kernels/portable-gpu.md says what each does. A warp
// is a wavefront, and the build sets AK_WARP_SIZE to 64 for CDNA and to 32 for RDNA.
#pragma once

#include <hip/hip_runtime.h>

#define AK_TO_SCALAR_REGISTER __builtin_amdgcn_readfirstlane
#include "gpu/common/base.cuh"

#define GRID_CONSTANT const
#define MAX_REGISTERS(count, threads) __launch_bounds__(threads) // the compiler derives its limit from the threads

namespace ak {

constexpr bool kIsCdna = kWarpSize == 64;

// GPUs with one warp size share their host code, so only device code may depend on these two.

#ifdef __GFX12__
constexpr bool kIsRdna3 = false;
#else
constexpr bool kIsRdna3 = !kIsCdna;
#endif

DEVICE bool is_gfx90a() {
#ifdef __gfx90a__
    return __gfx90a__; // 1, except in the emulator, which decides as it runs
#else
    return false;
#endif
}

// ---- Warps ----

template <typename T> DEVICE T shfl(T x, int lane) { return __shfl(x, lane, kWarpSize); }

// From a constant lane the result goes to a scalar register, and so does what is computed from it.
DEVICE int shfl(int x, int lane) {
#ifdef __HIP_DEVICE_COMPILE__
    if (__builtin_constant_p(lane)) return __builtin_amdgcn_readlane(x, lane);
#endif
    return __shfl(x, lane, kWarpSize);
}

template <typename T> DEVICE T shfl_xor(T x, int lane_mask) { return __shfl_xor(x, lane_mask, kWarpSize); }
DEVICE uint64_t ballot(bool x) { return __ballot(x); }
DEVICE bool warp_any(bool x) { return __ballot(x) != 0; }
DEVICE int first_lane(bool x) { return __builtin_ffsll(static_cast<long long>(__ballot(x))) - 1; }

DEVICE void sync_warp() {
    __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "wavefront");
    __builtin_amdgcn_wave_barrier();
}

// ---- Atomics ----

DEVICE unsigned long long atomic_add_acq_rel(unsigned long long *to, unsigned long long x) {
    __threadfence();
    unsigned long long before = atomicAdd(to, x);
    __threadfence();
    return before;
}

// ---- Hints about registers ----

#define AK_SPILLS_EASILY 1 // turns on the hints of gpu/ that would change what other compilers make

// The mask lists the kinds of instruction that may cross it.
DEVICE void sched_barrier() { __builtin_amdgcn_sched_barrier(/*mask=*/0); }

template <typename T> DEVICE T opaque(T x) {
#ifdef __HIP_DEVICE_COMPILE__
    asm volatile("" : "+v"(x));
#endif
    return x;
}

DEVICE char *dynamic_smem_in_register() { return dynamic_smem(); }

// ---- Dependent launch: kernels never overlap ----

DEVICE void launch_dependents() {}
DEVICE void wait_for_prior_grid() {}

// ---- Copies to smem: they pass through registers, and are done when the call returns ----

DEVICE void cp_async(void *to, const void *from, bool in_bounds) {
    *static_cast<uint4 *>(to) = in_bounds ? *static_cast<const uint4 *>(from) : uint4{0, 0, 0, 0};
}

// Without vendor readers, `bytes` is 0 or 16.
DEVICE void cp_async_streaming(void *to, const void *from, int bytes, bool predicate = true) {
    if (predicate) cp_async(to, from, bytes != 0);
}

DEVICE void cp_async_commit() {}
DEVICE void cp_async_wait(int) {}
DEVICE void cp_async_wait_all() {}
DEVICE void prefetch(const void *) {}
DEVICE void prefetch_l2(const void *) {}

// ---- Math ----

DEVICE float rounded_product(float a, float b) { return opaque(a * b); }
DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
DEVICE float fast_inverse(float x) { return 1 / x; }
DEVICE float fast_tanh(float x) { return tanhf(x); }

DEVICE uint32_t pack(int32_t type, float low, float high) {
    auto to_bits = [=](float x) -> uint32_t {
        // Both are computed, or a type that is known only at run time would cost a branch for each value.
        uint16_t as_f16 = bit_cast<uint16_t>(static_cast<_Float16>(x));
        uint16_t as_bf16 = ak_to_bf16(x);
        return type == AK_F16 ? as_f16 : as_bf16;
    };
    return to_bits(low) | to_bits(high) << 16;
}

DEVICE float unpack(int32_t type, uint16_t bits) {
    return type == AK_F16 ? static_cast<float>(bit_cast<_Float16>(bits)) : ak_from_bf16(bits);
}

} // namespace ak
