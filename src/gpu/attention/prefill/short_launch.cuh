// The host code of the prefill kernel for short sequences.
#pragma once

#include "gpu/attention/prefill/short_kernel.cuh"

namespace ak {

struct ShortPrefillKernel final : PrefillKernel {
    void (*function)(ShortParams) = nullptr;
    bool all_options = false;
    int width = 0;
    int block_bytes = 0; // of 16 rows in smem

    const char *why_not_prefill(const ak_device &device, const ak_attention &p) const override;
    ak_status launch_prefill(const ak_call &call, const AttentionParams &params) const override;
};

template <typename T, int kWidth, bool kAllOptions> ShortPrefillKernel short_prefill(const char *name) {
    ShortPrefillKernel kernel;
    if constexpr (kHasShortPrefill) {
        kernel.name = name;
        kernel.type = kType<T>;
        kernel.features = mma_features(kernel.type);
        kernel.block_bytes = sizeof(typename ShortPrefill<T, kWidth, kAllOptions>::Block);
        kernel.smem_bytes = (kMaxShortWarps + 2 * kMaxShortBlocks) * kernel.block_bytes;
        kernel.function = short_prefill_kernel<T, kWidth, kAllOptions>;
        kernel.all_options = kAllOptions;
        kernel.width = kWidth;
        kernel.tile_rows = kShortTileRows;
        kernel.holds_all_keys = true;
    }
    return kernel;
}

} // namespace ak
