// The host side of the SSD backward pass.
#pragma once

#include "gpu/common/registry.cuh"
#include "gpu/ssd/backward/params.cuh"

namespace ak::scan_backward {

struct Kernel : HostKernel<ak_ssd_backward> {
    void (*states)(Params) = nullptr;
    void (*gradients)(Params) = nullptr;
    int32_t type = AK_NONE; // of its GEMMs' operands
    int state_tile = 0;
    int states_smem_bytes = 0;
    int one_stage_smem_bytes = 0, stage_bytes = 0; // of `gradients`

    int stages(const ak_device &device) const {
        return one_stage_smem_bytes + stage_bytes <= device.smem_bytes ? 2 : 1;
    }
    int gradients_smem_bytes(const ak_device &device) const {
        return one_stage_smem_bytes + (stages(device) - 1) * stage_bytes;
    }

    const char *why_not(const ak_device &device, const ak_ssd_backward &p) const;
    int64_t workspace_bytes(const ak_device &device, const ak_ssd_backward &p) const;
    ak_status launch(const ak_call &call, const ak_ssd_backward &p) const;
};

// In instances/.
const ak_kernel_family *kernels_f16();
const ak_kernel_family *kernels_bf16();
const ak_kernel_family *kernels_f32();

// In elementwise.cu: what comes before the two kernels above, and what comes after.
ak_status prepare_chunks(const ak_call &call, const Params &params);
ak_status finish_gradients(const ak_call &call, const Params &params);

} // namespace ak::scan_backward
