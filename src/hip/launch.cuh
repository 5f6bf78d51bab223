// AMD's host side of the contract in docs/kernels/portable-gpu.md: its names, its limits, and launching a kernel.
#pragma once

#include "hip/instructions.cuh"

#define AK_VENDOR "hip"
#define AK_VENDOR_KERNELS "hip/kernels.cuh"
#define AK_RUNTIME "HIP"
#define GPU(name) hip##name
#include "gpu/common/runtime.cuh"

namespace ak {

// The size of LDS, which is AMD's smem.
constexpr int kMaxSmemBytes = 64 << 10;

// What fits in the registers: the 16-row fragments of a warp in the plain prefill kernel, by head size, and the widest
// head of a kernel that takes all options.
constexpr int kRowFragmentsAt64 = kIsCdna ? 2 : 1;
constexpr int kRowFragmentsAt128 = 1;
constexpr int kMaxAllOptionsWidth = kIsCdna ? 128 : 64;

constexpr bool kHasShortPrefill = false; // nothing says that it would be faster

// What a kernel on Mma<T> needs. Every GPU that the module is built for takes all types.
constexpr uint32_t mma_features(int32_t) { return 0; }

inline bool is_kernel_failure(hipError_t result) {
    return result == hipErrorIllegalAddress || result == hipErrorAssert || result == hipErrorLaunchFailure;
}

inline hipError_t allocate_pinned(void **memory, size_t bytes) { return hipHostMalloc(memory, bytes); }
inline hipError_t free_pinned(void *memory) { return hipHostFree(memory); }

// Enqueues a kernel on the call's stream. Every kernel takes one struct.
template <typename Params>
ak_status launch(const ak_call &call, void (*kernel)(Params), LaunchConfig grid, const Params &params) {
    if (grid.ctas * grid.threads > UINT32_MAX) {
        return AK_FAIL(call.error, AK_UNSUPPORTED,
                       "the call needs %lld blocks of %d threads; HIP takes under 2^32 threads",
                       static_cast<long long>(grid.ctas), grid.threads);
    }
    // This form returns its own result. The others leave it in hipGetLastError, where the host's may be waiting.
    void *arguments[] = {const_cast<Params *>(&params)};
    hipError_t result = hipLaunchKernel(reinterpret_cast<const void *>(kernel), dim3(grid.ctas, grid.ctas_y),
                                        dim3(grid.threads), arguments, grid.smem_bytes, stream_of(call));
    return report(call.error, result, "launch a kernel");
}

} // namespace ak
