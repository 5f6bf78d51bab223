// Hopper's delta scan for a head's gate, which does the work of both generic kernels in one. T and M then never reach
// global memory, and q and k are read once. The grid and the splits are those of gpu/delta/scan/split.cuh.
#pragma once

#include "cuda/sm90/delta/preparer.cuh"
#include "cuda/sm90/delta/state_warpgroup.cuh"
#include "gpu/delta/scan/launch.cuh"

namespace ak::sm90::delta_scan {

template <typename T> __global__ void __launch_bounds__(kThreads, 1) fused_scan(GRID_CONSTANT ScanParams params) {
    check_constant_smem();
    auto &smem = *reinterpret_cast<Smem<T> *>(constant_smem());
    constexpr int kStateWarps = kStateThreads / kWarpSize;
    int warp = shfl(warp_id(), 0); // tells the compiler that all lanes agree
    if (warp < kStateWarps) {
        setmaxnreg_inc<kStateRegisters>();
        SplitWork<Sizes<T>> work(params);
        if (work.exists()) StateWarpgroup<T>(smem, work, warp).run();
    } else {
        setmaxnreg_dec<kPreparerRegisters>();
        SplitWork<Sizes<T>> work(params);
        if (work.exists()) Preparer<T>(smem, warp - kStateWarps).run(work.chunks());
    }
}

template <typename T> ScanKernel fused_kernel(const char *name) {
    ScanKernel kernel = ScanKernel::of<Sizes<T>>(name);
    kernel.features = kWgmma;
    kernel.smem_bytes = sizeof(Smem<T>);
    kernel.is_fused = true;
    kernel.carry = fused_scan<T>;
    kernel.carry_threads = kThreads;
    return kernel;
}

} // namespace ak::sm90::delta_scan
