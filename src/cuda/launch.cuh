// What the host side of gpu/ needs from a vendor.
#pragma once

#include "core/backend.h"
#include "gpu/grid.cuh"

#include <cuda_runtime.h>

namespace ak {

#define AK_VENDOR "cuda"

inline bool has_matrix_tile(const ak_device &device, int32_t type) { return type != AK_BF16 || device.level >= 80; }

inline ak_status report(ak_error *error, cudaError_t result, const char *action) {
    if (result == cudaSuccess) return AK_OK;
    cudaGetLastError(); // reported here, so the next call must not find it
    return AK_FAIL(error, result == cudaErrorMemoryAllocation ? AK_OUT_OF_MEMORY : AK_DEVICE_FAILURE,
                   "CUDA could not %s: %s", action, cudaGetErrorString(result));
}

// Each kernel takes one struct.
template <typename Argument>
ak_status launch(const ak_call &call, void (*kernel)(Argument), Grid grid, const Argument &argument) {
    cudaLaunchAttribute overlap = {cudaLaunchAttributeProgrammaticStreamSerialization};
    overlap.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config = {dim3(static_cast<unsigned>(grid.blocks), grid.columns),
                                 dim3(grid.threads),
                                 static_cast<size_t>(grid.shared_bytes),
                                 static_cast<cudaStream_t>(call.stream),
                                 &overlap,
                                 grid.overlaps && call.device->level >= 90};
    void *arguments[] = {const_cast<Argument *>(&argument)};
    return report(call.error, cudaLaunchKernelExC(&config, reinterpret_cast<const void *>(kernel), arguments),
                  "launch a kernel");
}

inline ak_status zero_async(const ak_call &call, void *memory, size_t bytes) {
    return report(call.error, cudaMemsetAsync(memory, 0, bytes, static_cast<cudaStream_t>(call.stream)),
                  "clear scratch");
}

template <typename Argument> ak_status allow_shared_bytes(ak_error *error, void (*kernel)(Argument), int bytes) {
    return report(error, cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
                  "load a kernel");
}

} // namespace ak
