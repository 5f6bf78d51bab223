// Launches a backward pass: preprocessing first, and then a kernel for each gradient.
#include AK_VENDOR_HEADER

#include "gpu/attention/backward/launch.cuh"

#include "gpu/common/operand_type.cuh"
#include "gpu/common/rows.cuh"

namespace ak {
namespace {

int widest_head(const ak_attention &p) { return ak_max(p.head_size, p.value_size); }

bool has_direct_operands(const ak_backward &problem, int32_t type) {
    const ak_attention &p = problem.forward;
    return is_direct(p.q, p.head_size, type) && is_direct(p.k, p.head_size, type) &&
           is_direct(p.v, p.value_size, type) && is_direct(problem.dout, p.value_size, type);
}

bool has_aligned_rows(const ak_backward &problem) {
    const ak_attention &p = problem.forward;
    return is_aligned(p.out, p.value_size) && is_aligned(problem.dout, p.value_size) &&
           is_aligned(problem.dq.rows, p.head_size) && is_aligned(problem.dk.rows, p.head_size) &&
           is_aligned(problem.dv.rows, p.value_size);
}

// The parameters that say where the tile flags, lse and delta lie.
BackwardParams lay_out_workspace(const ak_backward &problem, Workspace &workspace) {
    BackwardParams params = {};
    params.problem = problem;
    ak_attention &p = params.problem.forward;
    params.map = reserve_tile_flags(p, workspace);
    params.query_reach = Reach::of(p, p.queries, p.keys, workspace);
    params.key_reach = Reach::of(p, p.keys, p.queries, workspace);
    params.query_tiles = TokenTiles::of(p.queries, p.batch, kMaskTile);
    int64_t bytes = params.query_tiles.count * p.q_heads * int64_t{sizeof *params.lse_delta};
    params.lse_delta = reinterpret_cast<LseDelta<kMaskTile> *>(workspace.take(bytes));
    return params;
}

// What the scheduler divides up for the dQ kernel. It packs no GQA heads, since a tile of scores has one head.
ak_attention schedule_queries(ak_attention p) {
    p.group = 1;
    return p;
}

} // namespace

ak_attention schedule_keys(const ak_attention &p) {
    ak_attention transposed = schedule_queries(p);
    transposed.queries = p.keys;
    transposed.keys = p.queries;
    transposed.q_heads = p.kv_heads;
    return transposed;
}

ak_status launch_backward_grid(const ak_call &call, BackwardFunction function, int64_t ctas,
                               const BackwardParams &params, int smem_bytes, int ctas_y) {
    if (ctas == 0) return AK_OK;
    AK_TRY(check_cta_count(ctas, call.error));
    return launch(call, function, {ctas, kBackwardThreads, smem_bytes, ctas_y}, params);
}

const char *BackwardKernel::why_not(const ak_device &device, const ak_backward &problem) const {
    if (operand_type(device, problem.forward.compute_type) != type) return "it computes in another type";
    bool is_widest = !wider_smem_bytes || wider_smem_bytes > device.smem_bytes;
    if (widest_head(problem.forward) > width && !is_widest) return "its heads are wider than this kernel's tile";
    if (converts) return nullptr;
    if (!has_direct_operands(problem, type))
        return "its q, k, v or dout has another type, or rows that are not aligned to 16 bytes";
    if (!has_aligned_rows(problem)) return "its out, dq, dk or dv has rows that are not aligned to 16 bytes";
    return nullptr;
}

int64_t BackwardKernel::workspace_bytes(const ak_device &device, const ak_backward &problem) const {
    Workspace workspace = {};
    lay_out_workspace(problem, workspace);
    workspace.take(own_workspace(device, problem.forward));
    return workspace.bytes;
}

// The need itself depends on shapes alone, and grows with them.
int64_t BackwardKernel::workspace_bound(const ak_device &device, const ak_backward &problem) const {
    return workspace_bytes(device, problem);
}

// A second CTA on the SM hides more than a second stage does.
bool BackwardKernel::pays_for_two_stages(const ak_device &device) const {
    int ctas = 2 * smem_bytes <= device.smem_bytes ? 2 : 1;
    return ctas * double_buffered_smem_bytes <= device.smem_bytes;
}

// Launches a CTA for each tile of params.scheduled, and each slice of the gradients' `channels`.
ak_status BackwardKernel::launch_gradient(const ak_call &call, BackwardFunction function, BackwardParams &params,
                                          int channels) const {
    const ak_attention &scheduled = params.scheduled;
    if (!scheduled.batch || !scheduled.q_heads || !scheduled.queries.max_length) return AK_OK;
    params.scheduler = TileScheduler::of(scheduled, kMaskTile, call.device->l2_bytes);
    int bytes = params.double_buffered ? double_buffered_smem_bytes : smem_bytes;
    int slices = static_cast<int>(ak_ceil_div(channels, width));
    return launch_backward_grid(call, function, params.scheduler.work_tiles, params, bytes, slices);
}

ak_status BackwardKernel::launch_gradients(const ak_call &call, BackwardParams &params) const {
    const ak_attention &p = params.problem.forward;
    params.double_buffered = widest_head(p) <= width && pays_for_two_stages(*call.device);
    params.scheduled = schedule_keys(p);
    AK_TRY(launch_gradient(call, dk_dv, params, widest_head(p)));
    params.scheduled = schedule_queries(p);
    return launch_gradient(call, dq, params, p.head_size);
}

ak_status BackwardKernel::launch(const ak_call &call, const ak_backward &problem) const {
    Workspace workspace = {call.workspace};
    BackwardParams params = lay_out_workspace(problem, workspace);
    const ak_attention &p = params.problem.forward;
    params.direct = has_direct_operands(problem, type);
    params.aligned = has_aligned_rows(problem);

    if (params.query_tiles.count && p.q_heads) {
        AK_TRY(fill_tile_flags(call, p, params.map));
        AK_TRY(fill_reaches(call, p, params.map, params.query_reach, params.key_reach));
        AK_TRY(launch_preprocess(call, params));
    }

    ak_call with_own_workspace = call;
    with_own_workspace.workspace = workspace.take(own_workspace(*call.device, p));
    AK_TRY(launch_gradients(with_own_workspace, params));

    if (problem.dsinks.data) AK_TRY(launch_dsinks(call, params));
    if (!problem.dbias.data) return AK_OK;
    return launch_backward_grid(call, dbias.function, dbias.ctas(problem), params, dbias.smem_bytes);
}

} // namespace ak
