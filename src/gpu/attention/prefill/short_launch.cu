// Which calls the prefill kernel for short sequences takes, and its launch.
#include AK_VENDOR_HEADER

#include "gpu/attention/prefill/short_launch.cuh"

namespace ak {

const char *ShortPrefillKernel::why_not_prefill(const ak_device &device, const ak_attention &p) const {
    if (ak_max(p.head_size, p.value_size) > width) return "its heads are wider than this kernel's tile";
    if (p.keys.max_length > kMaxShortKeys) return "its sequences may have more keys than it holds";
    if (p.batch_invariant) return "with batch_invariant, the longest sequence must not choose the kernel";
    if (p.page_size.value || p.dropout.threshold || ak_is_sparse(&p)) return "it has pages, dropout or a sparse mask";
    if (!all_options && needs_all_options(p)) return "it needs a kernel with all options";
    bool has_direct_inputs =
        is_direct(p.q, p.head_size, type) && is_direct(p.k, p.head_size, type) && is_direct(p.v, p.value_size, type);
    if (!has_direct_inputs || !is_aligned(p.out, p.value_size))
        return "it needs q, k and v of the compute type, and all rows aligned to 16 bytes";
    if (!fills_gpu_with_short_sequences(device, p) && !ak_forced_kernel(prefill_kernels(), &device))
        return "it has too few sequences and heads";
    return nullptr;
}

ak_status ShortPrefillKernel::launch_prefill(const ak_call &call, const AttentionParams &common) const {
    const ak_attention &p = common.problem;
    const TileScheduler &scheduler = common.scheduler;
    int tokens = ak_min(p.queries.max_length, scheduler.token_tiles.tokens.value);
    int64_t row_blocks = ak_ceil_div(tokens * scheduler.heads.value, 16);
    // With two rounds or more, the second one's Q loads under the first.
    int64_t rounds = ak_max64(ak_ceil_div(row_blocks, kMaxShortWarps), row_blocks > 2 ? 2 : 1);

    ShortParams params = {common};
    params.warps = static_cast<int32_t>(ak_ceil_div(row_blocks, rounds));
    params.key_blocks = static_cast<int32_t>(ak_ceil_div(p.keys.max_length, 16));
    params.tensor_mask = TileMap::needed(p) ? kTensorMask : 0;
    int smem = (params.warps + 2 * params.key_blocks) * block_bytes;
    return ak::launch(call, function, {scheduler.work_tiles, params.warps * kWarpSize, smem}, params);
}

} // namespace ak
