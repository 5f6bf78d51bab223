// Stands in for the CUDA runtime's header, as sm_80 or sm_90.
#pragma once

#define AK_WARP_SIZE 32
#define RUNTIME(name) cuda##name
#define GPU_NAME_PREFIX "sm_"
#include "language.h"
#include "runtime.h"

#define cudaMallocHost cudaMalloc
#define cudaFreeHost cudaFree

using cudaDeviceProp = DeviceProperties;
using cudaPointerAttributes = PointerAttributes;

enum { cudaFuncAttributeMaxDynamicSharedMemorySize, cudaLaunchAttributeProgrammaticStreamSerialization };

struct cudaFuncAttributes {
    int ptxVersion = emulator::gpu().is_hopper ? 90 : 80;
};

inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *, void (*)()) { return emulator::use_device(); }

// What this thread last opted in to, which holds for its next launch alone.
inline thread_local size_t opted_in_smem_bytes;

template <typename Kernel> cudaError_t cudaFuncSetAttribute(Kernel, int, int bytes) {
    if (bytes > emulator::gpu().smem_bytes) return emulator::fail(cudaErrorInvalidValue);
    opted_in_smem_bytes = bytes;
    return cudaSuccess;
}

struct cudaLaunchAttribute {
    int id;
    struct {
        int programmaticStreamSerializationAllowed;
    } val;
};

struct cudaLaunchConfig_t {
    dim3 gridDim, blockDim;
    size_t dynamicSmemBytes;
    cudaStream_t stream;
    cudaLaunchAttribute *attrs;
    unsigned numAttrs;
};

template <typename Params>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t *config, void (*kernel)(Params), const Params &params) {
    size_t allowed_bytes = opted_in_smem_bytes ? opted_in_smem_bytes : 48 << 10;
    opted_in_smem_bytes = 0;
    if (config->dynamicSmemBytes > allowed_bytes) return emulator::fail(cudaErrorInvalidValue);
    emulator::launch(kernel, config->gridDim, config->blockDim, config->dynamicSmemBytes, config->stream, params);
    return cudaSuccess;
}

inline bool __isGlobal(const void *) { return true; }
#define __logf logf

inline uint32_t __umulhi(uint32_t a, uint32_t b) { return static_cast<uint32_t>(uint64_t{a} * b >> 32); }

// prmt: nibble n of the selector says which of the eight bytes becomes byte n of the result.
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
    uint64_t bytes = uint64_t{high} << 32 | low;
    uint32_t result = 0;
    for (int n = 0; n < 4; n++) {
        uint32_t index = (selector >> 4 * n) & 7;
        uint32_t byte = (bytes >> 8 * index) & 0xff;
        result |= byte << 8 * n;
    }
    return result;
}
