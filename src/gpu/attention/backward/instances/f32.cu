// The generic backward kernels with f32 operands, the narrowest first.
#include AK_VENDOR_HEADER

#include "gpu/attention/backward/dbias.cuh"
#include "gpu/attention/backward/kernel.cuh"
#include "gpu/attention/backward/mma_gemms.cuh"

namespace ak {

template DbiasKernel dbias_kernel<f32>();

const ak_kernel_family *backward_f32() {
    static const KernelFamily family{
        backward_kernel<MmaGemms<f32>, kNarrowHead>(AK_VENDOR "-backward-f32-d64"),
        backward_kernel<MmaGemms<f32>, kWideHead>(AK_VENDOR "-backward-f32-d128"),
    };
    return &family;
}

} // namespace ak
