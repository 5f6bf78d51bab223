// The SSD scan kernels with f32 operands, the fastest first.
#include AK_VENDOR_HEADER

#include "gpu/ssd/scan/kernel.cuh"

namespace ak {

const ak_kernel_family *scan_f32() {
    static const KernelFamily family{
        scan_kernel<f32, kSmallState, PipelinedChunks32>(AK_VENDOR "-scan-f32-n128-t32-pipelined"),
        scan_kernel<f32, kSmallState, SerialChunks16>(AK_VENDOR "-scan-f32-n128-t16"),
        scan_kernel<f32, kLargeState, SerialChunks16>(AK_VENDOR "-scan-f32-n256-t16"),
    };
    return &family;
}

} // namespace ak
