// The fused backward kernels with bf16 operands.
#include "cuda/sm90/backward/fused/launch.cuh"

#include "cuda/kernels.cuh"

namespace ak::sm90 {

const ak_kernel_family *fused_backward_bf16() {
    static const KernelFamily family(AK_FUSED_BACKWARDS(bf16));
    return &family;
}

} // namespace ak::sm90
