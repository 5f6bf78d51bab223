// NVIDIA's host side of the contract in docs/kernels/portable-gpu.md: its names, its limits, and launching a kernel.
#pragma once

#include "cuda/features.cuh"

#include <cuda_runtime.h>

#define AK_VENDOR "cuda"
#define AK_VENDOR_KERNELS "cuda/kernels.cuh"
#define AK_RUNTIME "CUDA"
#define GPU(name) cuda##name
#include "gpu/common/runtime.cuh"

namespace ak {

// The most smem that a CTA can have on any supported GPU, which is Hopper.
constexpr int kMaxSmemBytes = 227 << 10;

// What fits in 255 registers: the 16-row fragments of a warp in the plain prefill kernel, by head size, and the widest
// head of a kernel that takes all options.
constexpr int kRowFragmentsAt64 = 2;
constexpr int kRowFragmentsAt128 = 2;
constexpr int kMaxAllOptionsWidth = 256;

// Whether the prefill kernel for short sequences is compiled.
constexpr bool kHasShortPrefill = true;

inline bool is_kernel_failure(cudaError_t result) {
    constexpr cudaError_t kSticky[] = {
        cudaErrorIllegalAddress,      cudaErrorLaunchTimeout,      cudaErrorAssert,
        cudaErrorHardwareStackError,  cudaErrorIllegalInstruction, cudaErrorMisalignedAddress,
        cudaErrorInvalidAddressSpace, cudaErrorInvalidPc,          cudaErrorLaunchFailure,
        cudaErrorECCUncorrectable,
    };
    for (cudaError_t sticky : kSticky) {
        if (result == sticky) return true;
    }
    return false;
}

// `result` is a CUresult. The driver numbers its errors as the runtime does.
inline ak_status report_driver(ak_error *error, int result, const char *action) {
    return status_of(error, static_cast<cudaError_t>(result), action);
}

inline cudaError_t allocate_pinned(void **memory, size_t bytes) { return cudaMallocHost(memory, bytes); }
inline cudaError_t free_pinned(void *memory) { return cudaFreeHost(memory); }

// Enqueues a kernel on the call's stream. Every kernel takes one struct. The driver loads it at its first launch.
template <typename Params>
ak_status launch(const ak_call &call, void (*kernel)(Params), LaunchConfig grid, const Params &params) {
    // A kernel must opt in to more than 48 KB. It always asks for the same, so that other threads' launches stay valid.
    constexpr int kDefaultSmemBytes = 48 << 10;
    if (grid.smem_bytes > kDefaultSmemBytes) {
        int most = call.device->smem_bytes;
        cudaError_t result = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most);
        AK_TRY(report(call.error, result, "load a kernel"));
    }

    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(static_cast<unsigned>(grid.ctas), grid.ctas_y);
    config.blockDim = dim3(grid.threads);
    config.dynamicSmemBytes = grid.smem_bytes;
    config.stream = stream_of(call);

    cudaLaunchAttribute dependent_launch = {};
    dependent_launch.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    dependent_launch.val.programmaticStreamSerializationAllowed = 1;
    if (grid.dependent_launch && ak_has_features(call.device, kDependentLaunch)) {
        config.attrs = &dependent_launch;
        config.numAttrs = 1;
    }
    return report(call.error, cudaLaunchKernelEx(&config, kernel, params), "launch a kernel");
}

} // namespace ak
