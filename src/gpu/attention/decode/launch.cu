// Which calls an instance of the split-KV kernel takes, its workspace, and its launch.
#include AK_VENDOR_HEADER

#include "gpu/attention/decode/launch.cuh"

#include "gpu/attention/decode/listed_keys.cuh"
#include "gpu/attention/split/combine.cuh"

namespace ak::decode {
namespace {

const char *why_not_types(const ak_device &device, const ak_attention &p, const Variant &variant) {
    int32_t mma_type = choose_mma_type(device, p);
    if (!variant.is_quantised) return mma_type == variant.mma_type ? nullptr : "it has another compute type";
    if (mma_type == AK_F32) return "it has another compute type";
    return ak_is_compressed(p.k.type) || ak_is_compressed(p.v.type) ? nullptr : "it is for quantised caches";
}

const char *why_not_formats(const ak_attention &p, const Variant &variant) {
    if (variant.has_options && !variant.is_quantised) return nullptr;
    Formats formats = choose_formats(p, variant);
    if (formats.terms > 1) return "it has another compute type";
    return formats.k.is_copied && formats.v.is_copied ? nullptr
                                                      : "it needs aligned rows of K and V, of a type that it reads";
}

// With batch_invariant, the sequences' tiles are never added up.
bool has_too_many_tiles(const ak_attention &p) { return (p.batch_invariant ? p.batch : max_batch_tiles(p)) > kMaxCtas; }

// What the plan and the workspace are made for.
struct Shapes {
    ak_attention problem;
    int tokens;

    static Shapes of(const ak_attention &p, int tokens) {
        return p.key_lists.given ? Shapes{tokens_as_sequences(p), 1} : Shapes{p, tokens};
    }
};

// Fills in the TMA loaders, if the call can use them.
bool describe_for_tma(Params &params, const ak_device &device) {
    constexpr int64_t kMinKeys = 4096; // in a shorter call, fetching the descriptors costs more than they save
    const ak_attention &p = params.problem;
    if (p.key_lists.given) return false;
    if (p.k.type == AK_FP8_E4M3 && p.v.type == AK_FP8_E4M3) return false; // fp8 has instructions to spare for cp.async
    if (int64_t{p.batch} * p.keys.max_length < kMinKeys || p.page_size.value % kFragment != 0) return false;
    auto describe = [&](TmaLoader &loader, const ak_rows &cache, const KvFormat &format) {
        return loader.describe(device, p, cache, params.warps.head_blocks, format.row_bytes, format.stride);
    };
    return describe(params.k_tma, p.k, params.smem.k) &&
           (params.smem.v_is_k || describe(params.v_tma, p.v, params.smem.v));
}

int64_t entry_bytes(bool combines_in_kernel) { return combines_in_kernel ? sizeof(ArrivalCounter) : sizeof(SplitTile); }

// The workspace is [entry][head block] of counters or tiles, and then the partial results.
struct SplitWorkspace {
    char *entries = nullptr;
    char *partials = nullptr;
    int64_t bytes = 0;

    SplitWorkspace(const ak_attention &p, const Plan &plan, char *memory) {
        if (plan.combining == kNoSplits) return;
        Workspace workspace = {memory};
        int64_t entry_count = int64_t{plan.split_kv.combine_entries()} * plan.head_blocks;
        entries = workspace.take(entry_count * entry_bytes(plan.combining == kInSplitKvKernel));
        int64_t rows = plan.split_kv.partial_count(p) * plan.head_blocks * plan.smem.block_rows;
        partials = workspace.take(rows * Partials::row_bytes(p));
        bytes = workspace.bytes;
    }
};

CombineParams combine_params(const Params &params) {
    CombineParams combine = {params, params.partials, params.split_tiles};
    combine.max_tiles = params.split_kv.combine_entries() * params.scheduler.head_blocks.value;
    combine.max_tile_rows = params.smem.block_rows;
    return combine;
}

} // namespace

Instance::Instance(const char *name, const Variant &variant, void (*function)(Params))
    : variant(variant), function(function) {
    this->name = name;
    features = mma_features(variant.mma_type);
    smem_bytes = min_smem_bytes(variant);
    reads_key_lists = variant.has_options;
}

// The cheapest tests come first, since a call asks every instance before its own.
const char *Instance::why_not_decode(const ak_device &device, const ak_attention &p, int) const {
    if (p.head_size > variant.width || p.value_size > ak_min(variant.width, kMaxValueSize))
        return "its heads are too narrow";
    if (const char *reason = why_not_types(device, p, variant)) return reason;
    if (!variant.has_options && (has_tile_flags(p) || p.softcap != 0 || p.alibi_slopes.data))
        return "it has no bias, mask, token tables, sparsity, softcap or ALiBi";
    if (const char *reason = why_not_formats(p, variant)) return reason;
    if (min_smem_bytes(p, variant) > device.smem_bytes) return "two stages of K and V do not fit in smem";
    bool has_too_many = p.key_lists.given ? has_too_many_tiles(tokens_as_sequences(p)) : has_too_many_tiles(p);
    return has_too_many ? "the batch has too many keys to split" : nullptr;
}

int64_t Instance::decode_workspace(const ak_device &device, const ak_attention &problem, int max_tokens) const {
    const auto [p, tokens] = Shapes::of(problem, max_tokens);
    Plan plan = choose_plan(device, p, variant, tokens);
    if (plan.grid_head_blocks() > kMaxCtas) return 0; // the launch refuses so large a grid
    return SplitWorkspace(p, plan, nullptr).bytes;
}

ak_status Instance::launch_decode(const ak_call &call, const AttentionParams &attention) const {
    const auto [p, tokens] = Shapes::of(attention.problem, attention.decode_tokens);
    Plan plan = choose_plan(*call.device, p, variant, tokens);
    AK_TRY(check_cta_count(plan.grid_head_blocks(), call.error));

    Params params = {attention};
    params.scheduler.heads = ak_divisor_of(plan.heads);
    params.scheduler.head_blocks = ak_divisor_of(plan.head_blocks);
    params.scheduler.group = ak_divisor_of(p.group);
    params.warps = plan.warps;
    params.smem = plan.smem;
    params.split_kv = plan.split_kv;
    params.ctas_per_partition = ak_divisor_of(plan.head_blocks / plan.warps.head_blocks);
    if (!attention.problem.queries.cu_seqlens.data)
        params.padded_tokens = ak_divisor_of(attention.problem.queries.tokens);
    params.q_is_copied =
        plan.smem.k.type == variant.mma_type && is_direct(p.q, p.head_size, variant.mma_type) && plan.smem.terms == 1;
    params.heads_per_row = ak_divisor_of(plan.warps.head_blocks);
    params.uses_tma = variant.is_quantised && describe_for_tma(params, *call.device);

    SplitWorkspace workspace(p, plan, call.workspace);
    params.partials = Partials::at(workspace.partials, p);
    params.partial_count = plan.split_kv.partial_count(p);
    if (plan.combining == kInSplitKvKernel) params.counters = reinterpret_cast<ArrivalCounter *>(workspace.entries);
    if (plan.combining == kInCombineKernel) params.split_tiles = reinterpret_cast<SplitTile *>(workspace.entries);

    LaunchConfig config = {};
    config.threads = plan.warps.count() * kWarpSize;
    config.smem_bytes = plan.smem.bytes;
    do {
        config.ctas = int64_t{params.split_kv.partitions} * params.ctas_per_partition.value;
        AK_TRY(ak::launch(call, function, config, params));
        if (params.split_tiles) AK_TRY(launch_combine(call, combine_params(params)));
    } while (params.split_kv.advance_to_next_launch());
    return AK_OK;
}

} // namespace ak::decode

int64_t ak::decode_workspace_bound(const ak_device &device, const ak_attention &problem, int max_tokens) {
    const auto [p, tokens] = decode::Shapes::of(problem, max_tokens);
    if (p.head_size > decode::kMaxHeadSize || p.value_size > decode::kMaxValueSize) return 0;
    int64_t partial_rows = decode::max_partial_rows(device, p, tokens);
    if (!partial_rows) return 0;
    Workspace workspace = {};
    workspace.take(decode::max_combine_entries(device, p, tokens) * int64_t{sizeof(SplitTile)});
    workspace.take(partial_rows * Partials::row_bytes(p));
    return workspace.bytes;
}
