// The host side of the backward pass. One entry of the registry is a dQ kernel, a dK/dV kernel and a dbias kernel.
#pragma once

#include "gpu/attention/backward/params.cuh"
#include "gpu/common/workspace_bound.cuh"

namespace ak {

using BackwardFunction = void (*)(BackwardParams);

struct DbiasKernel {
    BackwardFunction function = nullptr;
    int64_t (*ctas)(const ak_backward &problem) = nullptr;
    int smem_bytes = 0;
};

// Instantiated in instances/, once for all kernels of an operand type.
template <typename T> DbiasKernel dbias_kernel();

struct BackwardKernel : BoundedKernel<ak_backward> {
    BackwardFunction dq = nullptr;
    BackwardFunction dk_dv = nullptr;
    DbiasKernel dbias;
    int32_t type = AK_NONE; // of its GEMMs' operands
    int width = 0;
    // Of its family's wider kernel, if any. Where none can run, it takes wider heads in slices.
    int wider_smem_bytes = 0;
    bool converts = false; // it takes rows of any type and alignment
    int double_buffered_smem_bytes = 0;

    const char *why_not(const ak_device &device, const ak_backward &problem) const;
    int64_t workspace_bytes(const ak_device &device, const ak_backward &problem) const;
    int64_t workspace_bound(const ak_device &device, const ak_backward &problem) const override;
    ak_status launch(const ak_call &call, const ak_backward &problem) const;

  protected:
    // A vendor's kernel may replace these two. The second makes dQ, dK and dV, with the first as call.workspace.
    virtual int64_t own_workspace(const ak_device &, const ak_attention &) const { return 0; }
    virtual ak_status launch_gradients(const ak_call &call, BackwardParams &params) const;

  private:
    bool pays_for_two_stages(const ak_device &device) const;
    ak_status launch_gradient(const ak_call &call, BackwardFunction function, BackwardParams &params,
                              int channels) const;
};

// What the scheduler divides up for a kernel whose CTAs own keys.
ak_attention schedule_keys(const ak_attention &p);

// Launches CTAs of kBackwardThreads. A backward pass may have no queries or no keys, so there may be none.
ak_status launch_backward_grid(const ak_call &call, BackwardFunction function, int64_t ctas,
                               const BackwardParams &params, int smem_bytes = 0, int ctas_y = 1);

// In preprocess.cu and dsinks.cu.
ak_status launch_preprocess(const ak_call &call, const BackwardParams &params);
ak_status launch_dsinks(const ak_call &call, const BackwardParams &params);

// In instances/.
const ak_kernel_family *backward_f16();
const ak_kernel_family *backward_bf16();
const ak_kernel_family *backward_f32();

} // namespace ak
