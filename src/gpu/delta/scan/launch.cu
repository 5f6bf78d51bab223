// Chooses where the delta scan splits its sequences, lays out its workspace, and launches it.
#include AK_VENDOR_HEADER

#include "gpu/delta/scan/launch.cuh"

#include "gpu/common/module.cuh"
#include "gpu/common/operand_type.cuh"
#include "gpu/delta/scan/pieces.cuh"

namespace ak::delta {
namespace {

constexpr int kMinSplitTokens = 256; // a shorter split would not repay the two extra launches
constexpr int kNoSplits = INT32_MAX;

// A sequence in n splits takes about 2.5 / n of its time, since all but the last are first summarised.
constexpr int kMinSplits = 3;

int tiles(const ScanKernel &kernel, int channels) { return static_cast<int>(ak_ceil_div(channels, kernel.value_tile)); }

// How many sequences or splits the GPU takes at once, with a CTA on each SM.
int64_t parallel_splits(const ScanKernel &kernel, const ak_device &device, const ak_delta &p) {
    return device.processors / (int64_t{p.value_heads} * tiles(kernel, p.value_size));
}

// The sequences' lengths lie on the device, so this goes by their number and their sum alone.
int choose_split_tokens(const ScanKernel &kernel, const ak_device &device, const ak_delta &p) {
    int64_t parallel = parallel_splits(kernel, device, p);
    int64_t tokens = p.varlen.tokens;
    if (parallel < kMinSplits) return kNoSplits;
    int64_t mean_length = ak_ceil_div(tokens, p.batch);
    int64_t splits_of_each = parallel / p.batch;
    // Where the sequences nearly fill the GPU, only one far above their mean length is worth splitting.
    int64_t length = splits_of_each >= kMinSplits ? ak_ceil_div(mean_length, splits_of_each) : 2 * mean_length;
    length = ak_max64(ak_max64(length, ak_ceil_div(tokens, parallel)), kMinSplitTokens);
    length = ak_round_up(length, kernel.chunk_size);
    return (kMinSplits - 1) * length < tokens ? static_cast<int>(length) : kNoSplits;
}

int64_t summary_slots(const ak_delta &p, int split_tokens) { return ak_max(p.varlen.tokens - 1, 0) / split_tokens; }

// The most that any batch gets.
int64_t max_summary_slots(const ScanKernel &kernel, const ak_device &device, const ak_delta &p) {
    int64_t parallel = parallel_splits(kernel, device, p);
    return parallel < kMinSplits ? 0 : ak_min64(summary_slots(p, kMinSplitTokens), parallel);
}

ak_state_pool take_pool(Workspace &workspace, const ak_delta &p, int64_t slots, int rows) {
    ak_state_pool pool = {};
    pool.type = AK_F32;
    pool.slots = static_cast<int32_t>(slots);
    pool.row_stride = ak_row_bytes(AK_F32, p.key_size);
    pool.head_stride = rows * pool.row_stride;
    pool.slot_stride = p.value_heads * pool.head_stride;
    pool.data = workspace.take(slots * pool.slot_stride);
    return pool;
}

// Returns the size. Without `memory` that is all it finds.
int64_t lay_out_workspace(ScanParams &params, const ScanKernel &kernel, const ak_delta &p, int64_t summaries,
                          char *memory) {
    Workspace workspace{memory};
    int64_t records = piece_slots(p, kernel.chunk_size) * p.value_heads;
    params.records = workspace.take(records * kernel.record_bytes);
    params.gated_rows = workspace.take(p.has_channel_gate ? records * kernel.gated_rows_bytes : 0);
    params.summaries = take_pool(workspace, p, summaries, p.value_size);
    params.transitions = take_pool(workspace, p, summaries, p.key_size);
    return workspace.bytes;
}

bool has_direct_qk(const ak_delta &p, int32_t type) {
    return is_direct(p.q, p.key_size, type) && is_direct(p.k, p.key_size, type);
}

int stages_that_fit(const ak_device &device, int stage_bytes) { return 2 * stage_bytes <= device.smem_bytes ? 2 : 1; }

} // namespace

const char *ScanKernel::why_not(const ak_device &device, const ak_delta &p) const {
    if (operand_type(device, p.compute_type) != type) return "the call computes in another type";
    if (p.key_size > max_key_size) return "the key size is larger than it was compiled for";
    if (!is_fused) return nullptr;
    if (p.has_channel_gate) return "each channel has a gate";
    if (!has_direct_qk(p, type) || !is_direct(p.v, p.value_size, type) || !is_direct(p.out, p.value_size, type))
        return "q, k, v or out is not of the compute type, or its rows are not aligned to 16 bytes";
    // It would prepare each chunk three times: for H, for P and for the outputs.
    bool splits_all = parallel_splits(*this, device, p) / p.batch >= kMinSplits;
    if (splits_all && choose_split_tokens(*this, device, p) != kNoSplits) return "its few sequences must all be split";
    return nullptr;
}

int64_t ScanKernel::workspace_bytes(const ak_device &device, const ak_delta &p) const {
    ScanParams params;
    return lay_out_workspace(params, *this, p, summary_slots(p, choose_split_tokens(*this, device, p)), nullptr);
}

// A generic kernel needs the most. The one that serves rows which are not aligned does so at any length.
int64_t ScanKernel::workspace_bound(const ak_device &device, const ak_delta &p) const {
    ak_kernel_list kernels = delta_scan_operator()->kernels;
    const ak_kernel *chosen = ak_forced_kernel(kernels, &device);
    ak_delta unaligned = p;
    unaligned.q.token_stride |= ak_float_bytes(p.q.type);
    if (!chosen) chosen = ak_first_kernel(kernels, &device, &unaligned);
    if (!chosen || &host_of<ScanKernel>(chosen) != this) return 0;
    ScanParams params;
    return lay_out_workspace(params, *this, p, max_summary_slots(*this, device, p), nullptr);
}

ak_status ScanKernel::launch(const ak_call &call, const ak_delta &p) const {
    ScanParams params = {};
    params.problem = p;
    params.heads = ak_divisor_of(p.value_heads);
    params.direct_qk = has_direct_qk(p, type);
    params.direct_v = is_direct(p.v, p.value_size, type);
    params.direct_out = is_direct(p.out, p.value_size, type);
    params.stage_bytes = p.has_channel_gate ? channel_stage_bytes : head_stage_bytes;
    params.stages = stages_that_fit(*call.device, params.stage_bytes);
    params.split_tokens = choose_split_tokens(*this, *call.device, p);
    int64_t summaries = summary_slots(p, params.split_tokens);
    lay_out_workspace(params, *this, p, summaries, call.workspace);

    LaunchConfig chunks = {piece_slots(p, chunk_size) * p.value_heads, prepare_threads, prepare_smem_bytes};
    AK_TRY(check_cta_count(chunks.ctas, call.error));
    if (!is_fused) AK_TRY(ak::launch(call, p.has_channel_gate ? prepare_by_channel : prepare_by_head, chunks, params));

    LaunchConfig splits = {summaries * p.value_heads, carry_threads,
                           is_fused ? smem_bytes : params.stages * params.stage_bytes};
    if (summaries) {
        params.summarises = true;
        splits.ctas_y = tiles(*this, p.value_size) + tiles(*this, p.key_size);
        AK_TRY(ak::launch(call, carry, splits, params));
        AK_TRY(chain_splits(call, params));
    }
    params.summarises = false;
    splits.ctas = piece_slots(p, params.split_tokens) * p.value_heads;
    splits.ctas_y = tiles(*this, p.value_size);
    return ak::launch(call, carry, splits, params);
}

} // namespace ak::delta
