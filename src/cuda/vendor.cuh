// All that NVIDIA supplies to the kernels of gpu/.
#pragma once

#include "cuda/byte_tile.cuh"
#include "cuda/launch.cuh"
#include "gpu/lanes.cuh"

#ifdef __CUDACC__
#include "cuda/slab_copier.cuh"
#endif
