// Shares a forward call between decode and prefill, and lays out its workspace. See docs/kernels/portable-gpu.md.
#include AK_VENDOR_HEADER

#include "gpu/attention/routing.cuh"

#include "gpu/attention/prefill/conversion.cuh"
#include "gpu/common/operand_type.cuh"

namespace ak {
namespace {

// The first kernel of the list that the device can run and that passes the test, or NULL.
template <typename Kernel, typename Test>
const Kernel *find_kernel(ak_kernel_list list, const ak_device &device, Test passes) {
    for (int n = 0; ak_kernel_at(list, n); n++) {
        const ak_kernel *entry = ak_kernel_at(list, n);
        if (ak_can_run(&device, entry) && passes(host_of<Kernel>(entry))) return &host_of<Kernel>(entry);
    }
    return nullptr;
}

template <typename Test> bool any_prefill_kernel(const ak_device &device, Test passes) {
    return find_kernel<PrefillKernel>(prefill_kernels(), device, passes);
}

// ---- Which sequences go to decode ----

// The tokens whose rows, with a GQA group packed in, fill one MMA's 16.
int tokens_in_one_mma(const ak_attention &p) { return ak_clamp(16 / p.group, 1, p.queries.max_length); }

bool has_prefill_that_can_decode(const ak_device &device) {
    return any_prefill_kernel(device, [](const PrefillKernel &kernel) { return kernel.can_decode; });
}

// Past 32 rows the GEMMs are the limit, and prefill has faster ones. Planning its splits takes some microseconds more.
bool prefill_is_faster(const ak_device &device, const ak_attention &p) {
    constexpr int64_t kMinKeysPerSm = 1024;
    bool compute_bound = int64_t{p.queries.max_length} * p.group > 32;
    int64_t kv_heads = int64_t{p.batch} * p.kv_heads;
    bool is_long = p.keys.max_length >= kMinKeysPerSm * device.processors / ak_max64(kv_heads, 1);
    bool fills_gpu = kv_heads >= device.processors && !p.keys.lengths.data;
    if (!compute_bound || p.head_size > 256 || p.k.type != p.compute_type) return false;
    return fills_gpu || (is_long && p.compute_type != AK_F32 && has_prefill_that_can_decode(device));
}

// Decode is slow to start on a sequence, which is all the work there is in short prompts. The kernel that takes those
// needs no workspace, so this does not change the bound.
bool are_short_prompts(const ak_device &device, const ak_attention &p) {
    if (p.queries.max_length < 2 || !fills_gpu_with_short_sequences(device, p) || device.forced_kernel) return false;
    return any_prefill_kernel(device, [&](const PrefillKernel &kernel) {
        return kernel.holds_all_keys && kernel.type == p.compute_type && !kernel.why_not_prefill(device, p);
    });
}

// Whether the shapes may send some sequence to prefill. But for short prompts, once true it stays so as the batch or
// a length grows.
bool may_prefill(const ak_device &device, const ak_attention &p) {
    if (p.key_lists.given) return false; // no two queries share their keys
    if (p.dropout.threshold || ak_forced_kernel(prefill_kernels(), &device)) return true;
    if (p.batch_invariant) return p.queries.max_length > tokens_in_one_mma(p);
    return p.queries.max_length > kMaxDecodeTokens || prefill_is_faster(device, p) || are_short_prompts(device, p);
}

// With wide heads, a single token may be enough work for a prefill kernel. That depends on more than the shapes. With
// batch_invariant there would be no splits.
bool prefill_beats_decode(const ak_device &device, const ak_attention &p) {
    if (!has_wide_heads(p) || p.batch_invariant || ak_forced_kernel(decode_kernels(), &device)) return false;
    return any_prefill_kernel(device, [&](const PrefillKernel &kernel) {
        return kernel.type == p.compute_type && kernel.beats_decode(device, p);
    });
}

// The most queries that a sequence may have and still go to decode; 0 for none.
int decode_tokens(const ak_device &device, const ak_attention &p) {
    if (prefill_beats_decode(device, p)) return 0;
    if (!may_prefill(device, p)) return p.queries.max_length;
    if (p.dropout.threshold || ak_forced_kernel(prefill_kernels(), &device) || !ak_is_varlen(&p.queries)) return 0;
    // With batch_invariant, a sequence's kernel must follow from its own length.
    if (p.batch_invariant) return tokens_in_one_mma(p);
    bool has_cache = p.keys.lengths.data || p.keys.tokens > p.queries.tokens;
    return has_cache && p.batch > 1 ? tokens_in_one_mma(p) : 0;
}

// The decode kernel for the short sequences of a mixed batch, or NULL.
const DecodeKernel *first_decode_kernel(const ak_device &device, const ak_attention &p, int tokens) {
    if (!tokens) return nullptr;
    auto takes_call = [&](const DecodeKernel &kernel) { return !kernel.why_not_decode(device, p, tokens); };
    return find_kernel<DecodeKernel>(decode_kernels(), device, takes_call);
}

// ---- The launches of a call ----

// A call that falls to prefill only because no decode kernel fits reads each key once, and gains nothing by converting.
Conversion conversion_for(const ak_device &device, const ak_attention &p, const PrefillKernel &kernel,
                          Workspace &workspace) {
    if (!may_prefill(device, p) || prefill_beats_decode(device, p)) return {p};
    return Conversion::of(device, p, {kernel.needs_direct_rows, kernel.converts_in_loader(p), kernel.multiplies_fp8},
                          workspace);
}

bool has_split_plan(const ak_device &device, const ak_attention &p, const PrefillKernel &kernel) {
    return (may_prefill(device, p) || prefill_beats_decode(device, p)) && kernel.gains_by_splits(device, p);
}

// The workspace is [tile flags][converted inputs][the plan, or prefill's]. Decode runs last, and reuses all but the
// flags. Without `memory` this only finds the size.
struct Route {
    AttentionParams params = {};
    const DecodeKernel *decode;
    const PrefillKernel *prefill;
    Conversion conversion = {};
    SplitPlan plan = {};
    char *decode_workspace = nullptr;
    char *prefill_workspace = nullptr;
    int64_t workspace_bytes;

    // Either kernel may be NULL.
    Route(const ak_device &device, const ak_attention &p, const DecodeKernel *decode, const PrefillKernel *prefill,
          char *memory)
        : decode(decode), prefill(prefill) {
        Workspace workspace = {memory};
        params.problem = p;
        params.hiding_pages = p.page_table;
        if (decode || !prefill->holds_all_keys) params.map = reserve_tile_flags(params.problem, workspace);
        Workspace of_decode = workspace;
        if (decode) {
            params.decode_tokens = decode_tokens(device, p);
            decode_workspace = of_decode.take(decode->decode_workspace(device, p, params.decode_tokens));
        }
        if (prefill) {
            conversion = conversion_for(device, params.problem, *prefill, workspace);
            if (has_split_plan(device, p, *prefill))
                plan = SplitPlan::of(device, p, prefill->tile_rows, workspace);
            else
                prefill_workspace = workspace.take(prefill->prefill_workspace(device, conversion.converted));
        }
        workspace_bytes = ak_max64(workspace.bytes, of_decode.bytes);
    }

    ak_status launch(ak_call call) const {
        AK_TRY(fill_tile_flags(call, params.problem, params.map));
        if (prefill) AK_TRY(launch_prefill(call));
        call.workspace = decode_workspace;
        return decode ? decode->launch_decode(call, params) : AK_OK;
    }

    ak_status launch_prefill(ak_call call) const {
        AttentionParams converted = params;
        converted.problem = conversion.converted;
        // Equal tiles come out even in any sections, and small ones keep more of K and V in L2.
        int64_t l2_bytes = call.device->l2_bytes / (plan.whole_tiles ? 4 : 1);
        converted.scheduler = TileScheduler::of(converted.problem, prefill->tile_rows, l2_bytes);
        converted.plan = plan;
        AK_TRY(check_cta_count(converted.scheduler.work_tiles, call.error));

        AK_TRY(conversion.launch(call, params.problem, params.decode_tokens));
        if (plan.queues) AK_TRY(launch_planning(call, converted));
        call.workspace = prefill_workspace;
        AK_TRY(prefill->launch_prefill(call, converted));
        return plan.queues ? launch_planned_combine(call, converted) : AK_OK;
    }
};

// Whether a prefill kernel takes the short sequences of a mixed batch too. A compressed cache is better read as it is.
bool takes_all_sequences(const ak_device &device, const ak_attention &p, const PrefillKernel &kernel) {
    bool has_plain_cache = p.k.type == kernel.type && p.v.type == kernel.type;
    return kernel.can_decode && has_plain_cache && has_split_plan(device, p, kernel);
}

Route prefill_route(const ak_device &device, const ak_attention &p, const PrefillKernel &kernel, char *memory) {
    int tokens = p.key_lists.given || takes_all_sequences(device, p, kernel) ? 0 : decode_tokens(device, p);
    return Route(device, p, first_decode_kernel(device, p, tokens), &kernel, memory);
}

} // namespace

const char *DecodeKernel::why_not(const ak_device &device, const ak_attention &p) const {
    if (p.dropout.threshold) return "decode has no dropout";
    if (p.key_lists.given && !reads_key_lists) return "it takes no listed keys";
    int tokens = decode_tokens(device, p);
    if (!tokens || tokens < p.queries.max_length) return "its sequences have too many queries for decode";
    return why_not_decode(device, p, tokens);
}

int64_t DecodeKernel::workspace_bytes(const ak_device &device, const ak_attention &p) const {
    return Route(device, p, this, nullptr, nullptr).workspace_bytes;
}

ak_status DecodeKernel::launch(const ak_call &call, const ak_attention &p) const {
    return Route(*call.device, p, this, nullptr, call.workspace).launch(call);
}

const char *PrefillKernel::why_not(const ak_device &device, const ak_attention &p) const {
    if (p.key_lists.given && !reads_key_lists) return "it takes no listed keys";
    if (type != operand_type(device, p.compute_type)) return "it has another compute type";
    Workspace no_memory = {};
    return why_not_prefill(device, conversion_for(device, p, *this, no_memory).converted);
}

int64_t PrefillKernel::workspace_bytes(const ak_device &device, const ak_attention &p) const {
    return prefill_route(device, p, *this, nullptr).workspace_bytes;
}

ak_status PrefillKernel::launch(const ak_call &call, const ak_attention &p) const {
    return prefill_route(*call.device, p, *this, call.workspace).launch(call);
}

int64_t attention_workspace_bound(const ak_device &device, const ak_attention &p) {
    Workspace workspace = {};
    ak_attention copy = p;
    reserve_tile_flags(copy, workspace);
    Workspace of_decode = workspace;
    if (!p.dropout.threshold) {
        int tokens = p.batch_invariant ? tokens_in_one_mma(p) : ak_min(p.queries.max_length, kMaxDecodeTokens);
        of_decode.take(decode_workspace_bound(device, p, tokens));
    }

    ConversionNeeds needs = {};
    int64_t prefill_bytes = 0;
    for (int n = 0; ak_kernel_at(prefill_kernels(), n); n++) {
        const ak_kernel *entry = ak_kernel_at(prefill_kernels(), n);
        if (!ak_can_run(&device, entry)) continue;
        const PrefillKernel &kernel = host_of<PrefillKernel>(entry);
        needs.direct |= kernel.needs_direct_rows;
        needs.keeps_bits |= kernel.has_converting_loader;
        prefill_bytes = ak_max64(prefill_bytes, kernel.prefill_workspace_bound(device, p));
    }
    if (may_prefill(device, p)) workspace.take(Conversion::workspace_bound(device, p, needs));
    if (may_prefill(device, p) || (has_wide_heads(p) && has_prefill_that_can_decode(device)))
        workspace.take(SplitPlan::workspace_bound(device, p));
    workspace.take(prefill_bytes);
    return ak_max64(workspace.bytes, of_decode.bytes);
}

} // namespace ak
