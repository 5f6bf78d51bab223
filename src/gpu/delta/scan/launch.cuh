// The host side of the delta scan's kernels.
#pragma once

#include "gpu/common/workspace_bound.cuh"
#include "gpu/delta/scan/config.cuh"

namespace ak::delta {

struct ScanKernel final : BoundedKernel<ak_delta> {
    using Function = void (*)(ScanParams);

    int32_t type = AK_NONE; // of its GEMMs' operands
    int max_key_size = 0;
    int chunk_size = 0;
    int value_tile = 0;
    Function carry = nullptr;
    int carry_threads = 0;

    // A fused kernel prepares its own chunks, and has none of the rest. It takes a head's gate and direct rows alone.
    bool is_fused = false;
    Function prepare_by_head = nullptr;
    Function prepare_by_channel = nullptr;
    int prepare_threads = 0;
    int prepare_smem_bytes = 0;
    int record_bytes = 0;
    int gated_rows_bytes = 0;
    int head_stage_bytes = 0;
    int channel_stage_bytes = 0;

    template <typename Config> static ScanKernel of(const char *name) {
        ScanKernel kernel;
        kernel.name = name;
        kernel.type = kType<typename Config::T>;
        kernel.features = mma_features(kernel.type);
        kernel.max_key_size = Config::kKeySize;
        kernel.chunk_size = Config::kChunkSize;
        kernel.value_tile = Config::kValueTile;
        return kernel;
    }

    const char *why_not(const ak_device &device, const ak_delta &p) const;
    int64_t workspace_bytes(const ak_device &device, const ak_delta &p) const;
    int64_t workspace_bound(const ak_device &device, const ak_delta &p) const override;
    ak_status launch(const ak_call &call, const ak_delta &p) const;
};

// Turns the summaries of each sequence's splits into the states after them. In chain.cu.
ak_status chain_splits(const ak_call &call, const ScanParams &params);

// In instances/.
const ak_kernel_family *scan_f16();
const ak_kernel_family *scan_bf16();
const ak_kernel_family *scan_f32();

} // namespace ak::delta
