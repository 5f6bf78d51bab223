// Chooses where the SSD scan splits its sequences, and launches it.
#include AK_VENDOR_HEADER

#include "gpu/ssd/scan/launch.cuh"

#include "gpu/common/operand_type.cuh"

namespace ak {
namespace {

// A shorter split would not repay the first launch.
constexpr int kMinSplitTokens = 512;

int channel_tiles(const ak_ssd &p) { return static_cast<int>(ak_ceil_div(p.head_size, kChannelTile)); }

// How many sequences or splits the GPU takes at once, with a CTA on each SM.
int64_t parallel_splits(const ak_device &device, const ak_ssd &p) {
    int64_t ctas_per_split = int64_t{p.heads} * channel_tiles(p);
    return ctas_per_split ? device.processors / ctas_per_split : 0;
}

bool may_split(const ak_device &device, const ak_ssd &p) {
    return !p.batch_invariant && parallel_splits(device, p) >= 2 && p.varlen.tokens > kMinSplitTokens;
}

struct Splits {
    int tokens = INT32_MAX; // from one boundary to the next
    int boundaries = 0;
};

// The sequences' lengths lie on the device, so this goes by their number and their sum alone.
Splits choose_splits(const ak_device &device, const ak_ssd &p) {
    if (!may_split(device, p)) return {};
    int64_t tokens = p.varlen.tokens;
    int64_t parallel = parallel_splits(device, p);
    int64_t length;
    if (p.batch >= parallel) {
        // The sequences can fill the GPU, so only one far above their mean length is worth splitting.
        constexpr int kTimesMeanLength = 4;
        length = kTimesMeanLength * tokens / p.batch;
    } else {
        // Each boundary adds a split, so take one for each place that the sequences leave idle.
        int64_t boundaries = parallel - p.batch;
        length = ak_ceil_div(tokens, boundaries + 1);
    }
    length = ak_max64(length, tokens / parallel);
    length = ak_max64(length, kMinSplitTokens);
    length = ak_round_up(length, PipelinedChunks64::kChunkSize);

    Splits splits;
    splits.tokens = static_cast<int>(ak_min64(length, INT32_MAX));
    splits.boundaries = static_cast<int>((tokens - 1) / splits.tokens);
    return splits;
}

// The most that choose_splits gives for any batch. A split has at least kMinSplitTokens, and at least tokens / parallel
// rounded down, which leaves fewer than `parallel` tokens over.
int64_t max_boundaries(const ak_device &device, const ak_ssd &p) {
    if (!may_split(device, p)) return 0;
    int64_t parallel = parallel_splits(device, p);
    return ak_min64((p.varlen.tokens - 1) / kMinSplitTokens, parallel + parallel / kMinSplitTokens);
}

// A CTA of a few chunks would spend most of its time filling its pipeline. There must still be enough CTAs to even out
// the sequences' lengths.
int choose_bundle(const ak_device &device, const ak_ssd &p) {
    constexpr int kWantedTokens = 1024;
    constexpr int kMinWaves = 8;
    if (p.seq_idx.data) return 1;
    int64_t mean_length = ak_max(p.varlen.tokens / p.batch, PipelinedChunks64::kChunkSize);
    int64_t for_waves = int64_t{p.batch} * p.heads * channel_tiles(p) / (kMinWaves * device.processors);
    return static_cast<int>(ak_max64(ak_min64(kWantedTokens / mean_length, for_waves), 1));
}

// Without `memory` it only finds the size.
struct ScanWorkspace : Workspace {
    float *partial_states;
    EndingLists ending_lists;

    ScanWorkspace(const ak_ssd &p, int64_t boundaries, int state_size, char *memory) : Workspace{memory} {
        int64_t floats = boundaries * p.heads * channel_tiles(p) * partial_state_floats(state_size);
        partial_states = reinterpret_cast<float *>(take(floats * int64_t{sizeof(float)}));
        ending_lists = EndingLists::of(p, *this);
    }
};

// The parameters that do not depend on the workspace or the splits.
ScanParams params_of(const ak_ssd &p, int32_t type) {
    ScanParams params = {};
    params.problem = p;
    params.direct_x = is_direct(p.x, p.head_size, type);
    params.direct_bc = is_direct(p.B, p.state_size, type) && is_direct(p.C, p.state_size, type);
    params.direct_out = is_direct(p.out, p.head_size, type) && is_aligned(p.z, p.head_size);
    return params;
}

} // namespace

const char *ScanKernel::why_not(const ak_device &device, const ak_ssd &p) const {
    if (operand_type(device, p.compute_type) != type) return "the call computes in another type";
    if (p.state_size > max_state_size) return "the state size is larger than it was compiled for";
    if (!needs_direct_rows) return nullptr;
    ScanParams params = params_of(p, type);
    if (params.direct_x && params.direct_bc && params.direct_out) return nullptr;
    return "x, z, out, B and C are not all of its type, in rows that are aligned to 16 bytes";
}

int64_t ScanKernel::workspace_bytes(const ak_device &device, const ak_ssd &p) const {
    return ScanWorkspace(p, choose_splits(device, p).boundaries, max_state_size, nullptr).bytes;
}

int64_t ScanKernel::workspace_bound(const ak_device &device, const ak_ssd &p) const {
    // A small state gets a kernel for large ones only if that is forced.
    bool oversized = p.state_size <= kSmallState && max_state_size > kSmallState;
    if (why_not(device, p) || (oversized && !device.forced_kernel)) return 0;
    return ScanWorkspace(p, max_boundaries(device, p), max_state_size, nullptr).bytes;
}

ak_status ScanKernel::launch_grid(const ak_call &call, LaunchConfig config, const ScanParams &params) const {
    return ak::launch(call, function, config, params);
}

ak_status ScanKernel::launch(const ak_call &call, const ak_ssd &p) const {
    Splits splits = choose_splits(*call.device, p);
    ScanParams params = params_of(p, type);
    params.split_tokens = splits.tokens;
    params.bundle = takes_bundles && !splits.boundaries ? choose_bundle(*call.device, p) : 1;
    ScanWorkspace workspace(p, splits.boundaries, max_state_size, call.workspace);
    params.partial_states = workspace.partial_states;
    params.ending_lists = workspace.ending_lists;

    int64_t work_tiles = ak_ceil_div(p.segments, params.bundle) + splits.boundaries;
    LaunchConfig config = {};
    config.ctas = work_tiles * p.heads;
    config.ctas_y = channel_tiles(p);
    config.threads = threads;
    config.smem_bytes = smem_bytes;
    AK_TRY(check_cta_count(config.ctas, call.error));

    AK_TRY(params.ending_lists.fill(call, p));
    if (splits.boundaries) {
        params.states_only = true;
        AK_TRY(launch_grid(call, config, params));
    }
    params.states_only = false;
    return launch_grid(call, config, params);
}

} // namespace ak
