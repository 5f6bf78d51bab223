// The instructions that the kernels of gpu/ may use on every NVIDIA GPU; docs/kernels/portable-gpu.md lists them. The
// emulator in tests/ stands in for this header, so include it, and not its parts. Hopper's own instructions are in the
// other files of this folder.
//
// The toolkit's <cuda/ptx> has a few of the wrappers, but including it adds seconds to the compile time of each file.
#pragma once

#include "cuda/ptx/atomic.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/griddepcontrol.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/registers.cuh"
#include "cuda/ptx/warp.cuh"
