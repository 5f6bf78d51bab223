// All that NVIDIA supplies to the kernels of gpu/. docs/kernels/portable-gpu.md has the contract.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/mma.cuh"
#include "gpu/common/warp.cuh"

// For gpu/attention/decode/vendor_extras.cuh. The emulator has no TMA.
#define AK_DECODE_READERS "cuda/decode/readers.cuh"
#ifdef __CUDACC__
#define AK_DECODE_TMA_LOADER "cuda/decode/tma_loader.cuh"
#endif
