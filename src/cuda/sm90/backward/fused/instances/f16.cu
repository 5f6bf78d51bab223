// The fused backward kernels with f16 operands.
#include "cuda/sm90/backward/fused/launch.cuh"

#include "cuda/kernels.cuh"

namespace ak::sm90 {

const ak_kernel_family *fused_backward_f16() {
    static const KernelFamily family(AK_FUSED_BACKWARDS(f16));
    return &family;
}

} // namespace ak::sm90
