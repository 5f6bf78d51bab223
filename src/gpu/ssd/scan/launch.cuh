// The host side of the generic SSD scan kernels.
#pragma once

#include "gpu/common/workspace_bound.cuh"
#include "gpu/ssd/scan/config.cuh"

namespace ak {

struct ScanKernel : BoundedKernel<ak_ssd> {
    void (*function)(ScanParams) = nullptr;
    int32_t type = AK_NONE; // of its GEMMs' operands
    int max_state_size = 0;
    int threads = 0;
    bool needs_direct_rows = false; // it converts nothing
    bool takes_bundles = false;

    const char *why_not(const ak_device &device, const ak_ssd &p) const;
    int64_t workspace_bytes(const ak_device &device, const ak_ssd &p) const;
    int64_t workspace_bound(const ak_device &device, const ak_ssd &p) const override;
    ak_status launch(const ak_call &call, const ak_ssd &p) const;
    // One of the launches that `launch` makes.
    virtual ak_status launch_grid(const ak_call &call, LaunchConfig config, const ScanParams &params) const;
};

// In instances/.
const ak_kernel_family *scan_f16();
const ak_kernel_family *scan_bf16();
const ak_kernel_family *scan_f32();

} // namespace ak
