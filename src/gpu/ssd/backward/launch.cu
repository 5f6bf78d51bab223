// Lays out the SSD backward pass's workspace, and launches its kernels.
#include AK_VENDOR_HEADER

#include "gpu/ssd/backward/launch.cuh"

#include "gpu/common/module.cuh"
#include "gpu/common/operand_type.cuh"
#include "gpu/ssd/backward/gradients.cuh"
#include "gpu/ssd/scan/config.cuh"

namespace ak {
namespace scan_backward {
namespace {

// How many chunks of one group it takes to give each SM a CTA.
int64_t chunks_to_fill(const ak_device &device, const ak_ssd &p) { return device.processors / (p.heads / p.group); }

// Where there are fewer, a group's heads are divided among several CTAs.
int32_t slice_count(const ak_device &device, const ak_ssd &p) {
    int64_t whole_chunks = ak_max64(ak_ceil_div(p.varlen.tokens, kChunkSize), 1);
    return ak_clamp(static_cast<int32_t>(chunks_to_fill(device, p) / whole_chunks), 1, p.group);
}

// The scan that recomputes y for the gate's gradient. It leaves y in dz.
ak_ssd ungated_scan(const ak_ssd_backward &p) {
    ak_ssd scan = p.forward;
    scan.z = {};
    scan.out = p.dz;
    return scan;
}

// Without `memory` it only finds the size, which never falls as the batch or the tokens grow.
struct BackwardWorkspace : Workspace {
    Params params = {};
    char *for_scan = nullptr;

    BackwardWorkspace(const Kernel &kernel, const ak_device &device, const ak_ssd_backward &problem, char *memory)
        : Workspace{memory} {
        const ak_ssd &p = problem.forward;
        int64_t chunks = chunk_count(p);
        int64_t records = chunks * p.heads;
        params.problem = problem;
        params.chunks = static_cast<int32_t>(chunks);
        params.padded_head_size = static_cast<int32_t>(ak_round_up(p.head_size, 16));
        params.padded_state_size = static_cast<int32_t>(ak_round_up(p.state_size, 16));
        params.slices = slice_count(device, p);
        params.stages = kernel.stages(device);
        params.aligned_dx = is_aligned(problem.dx, p.head_size);
        params.decays = take_array<ChunkDecays>(records);
        params.terms = take_array<ChunkTerms>(records);
        params.sums = take_array<float>(records * (kHeadSums + params.padded_head_size));
        params.D = take_array<float>(int64_t{p.heads} * params.padded_head_size);
        if (p.state_size > kernel.state_tile) params.partial_dx = take_token_rows(p, AK_F32, params.padded_head_size);

        ak_rows dy = problem.dout;
        if (p.z.data) {
            dy = take_token_rows(p, dy.type, p.head_size);
            ak_ssd scan = ungated_scan(problem);
            for_scan = take(ssd_scan_operator()->workspace_bound(&device, &scan));
        }
        params.sides[kInput] = side_of(kernel, device, p.x, p.B, problem.dB);
        params.sides[kOutput] = side_of(kernel, device, dy, p.C, problem.dC);
    }

  private:
    template <typename Item> Item *take_array(int64_t count) {
        return reinterpret_cast<Item *>(take(count * int64_t{sizeof(Item)}));
    }

    ak_rows take_token_rows(const ak_ssd &p, int32_t type, int size) {
        int64_t row_bytes = ak_row_bytes(type, size);
        return {take(row_bytes * p.heads * p.varlen.tokens), 0, row_bytes * p.heads, row_bytes, type};
    }

    SideTensors side_of(const Kernel &kernel, const ak_device &device, ak_rows channels, ak_rows projection,
                        ak_rows dprojection) {
        const ak_ssd &p = params.problem.forward;
        int64_t row_bytes = ak_row_bytes(kernel.type, params.padded_state_size);
        int64_t state_bytes = row_bytes * params.padded_head_size;
        ak_rows states = {take(state_bytes * p.heads * chunk_count(p)), state_bytes * p.heads, row_bytes, state_bytes,
                          kernel.type};

        // Room for the slices' sums is taken by its bound, since longer sequences have fewer slices.
        int64_t sum_bytes = ak_row_bytes(AK_F32, params.padded_state_size);
        int64_t token_bytes = sum_bytes * (p.heads / p.group);
        char *sums =
            take(token_bytes * ak_min64(chunks_to_fill(device, p) * kChunkSize, int64_t{p.group} * p.varlen.tokens));
        if (params.slices > 1) dprojection = {sums, token_bytes * p.varlen.tokens, token_bytes, sum_bytes, AK_F32};

        return {channels,
                projection,
                dprojection,
                states,
                is_direct(channels, p.head_size, kernel.type),
                is_direct(projection, p.state_size, kernel.type),
                is_aligned(dprojection, p.state_size)};
    }
};

ak_status recompute_y(ak_call call, const ak_ssd_backward &p, char *workspace) {
    ak_ssd scan = ungated_scan(p);
    const ak_kernel *kernel = ak_first_kernel(ssd_scan_operator()->kernels, call.device, &scan);
    call.workspace = workspace;
    return kernel->launch(kernel, &call, &scan);
}

// The choice of kernel follows from the types alone.
int64_t workspace_bound(const ak_device *device, const void *problem) {
    ak_kernel_list kernels = ssd_backward_operator()->kernels;
    const ak_kernel *forced = ak_forced_kernel(kernels, device);
    return ak_workspace_bytes(forced ? forced : ak_first_kernel(kernels, device, problem), device, problem);
}

} // namespace

const char *Kernel::why_not(const ak_device &device, const ak_ssd_backward &p) const {
    return operand_type(device, p.forward.compute_type) == type ? nullptr : "the call computes in another type";
}

int64_t Kernel::workspace_bytes(const ak_device &device, const ak_ssd_backward &p) const {
    return BackwardWorkspace(*this, device, p, nullptr).bytes;
}

ak_status Kernel::launch(const ak_call &call, const ak_ssd_backward &problem) const {
    const ak_ssd &p = problem.forward;
    AK_TRY(
        check_cta_count(ak_max64(kSides * chunk_count(p), AK_MAX_SSD_SIZE) * p.heads, call.error)); // bounds every grid
    BackwardWorkspace workspace(*this, *call.device, problem, call.workspace);
    const Params &params = workspace.params;
    if (p.batch) {
        if (p.z.data) AK_TRY(recompute_y(call, problem, workspace.for_scan));
        AK_TRY(prepare_chunks(call, params));
        int tiles = static_cast<int>(ak_ceil_div(p.head_size, kChannelTile) * ak_ceil_div(p.state_size, state_tile));
        AK_TRY(ak::launch(call, states, {int64_t{p.batch} * kSides * p.heads, kStateThreads, states_smem_bytes, tiles},
                          params));
        int64_t ctas = int64_t{params.chunks} * (p.heads / p.group) * params.slices;
        AK_TRY(ak::launch(call, gradients, {ctas, kGradientThreads, gradients_smem_bytes(*call.device)}, params));
    }
    return finish_gradients(call, params);
}

} // namespace scan_backward

const ak_operator *ssd_backward_operator() {
    using namespace scan_backward;
    static const ak_kernel_family *const families[] = {kernels_f16(), kernels_bf16(), kernels_f32(), nullptr};
    static const ak_operator op = {families, workspace_bound};
    return &op;
}

} // namespace ak
