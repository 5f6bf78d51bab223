// GGML_OP_SSM_SCAN as ak_ssd_scan and ak_ssd_step.
//
// The node holds out, and then K snapshots of every sequence's state. Snapshot n is the state n tokens before the end.
#include "op.h"

#include <ggml-impl.h>

namespace {

enum source { STATES, X, DT, A, B, C, IDS, SOURCE_COUNT };
enum parameter { SNAPSHOTS, PARAMETER_COUNT };

constexpr int TOKEN_AXIS = 1;
constexpr ak_tensor ak_ssd_args::*PER_TOKEN[] = {&ak_ssd_args::x, &ak_ssd_args::dt, &ak_ssd_args::B, &ak_ssd_args::C,
                                                 &ak_ssd_args::out};

// ---- The arguments ----

refusal check(const ggml_tensor *node) {
    if (refusal reason = refuse_unknown_fields(node, SOURCE_COUNT, PARAMETER_COUNT)) return reason;
    if (node->src[A]->ne[0] != 1) return "it is Mamba-1, whose decay differs within a head";
    if (ggml_get_op_params_i32(node, SNAPSHOTS) < 1) return "it keeps no state";
    return nullptr;
}

bool has_growing_state(const ggml_tensor *node) {
    const auto *rates = static_cast<const float *>(node->src[A]->data);
    return std::any_of(rates, rates + node->src[A]->ne[1], [](float rate) { return rate > 0; });
}

// Only as many are written as there are tokens.
int64_t snapshots_of(const ggml_tensor *node) {
    return std::min<int64_t>(ggml_get_op_params_i32(node, SNAPSHOTS), node->src[X]->ne[2]);
}

// [sequences, H, P, N]
ak_tensor snapshot(const ggml_tensor *node, int64_t n) {
    const int64_t sequences = node->src[X]->ne[3];
    ak_tensor states = view_of(node->src[STATES], {3, 2, 1, 0});
    states.data = node->data ? static_cast<float *>(node->data) + ggml_nelements(node->src[X]) : nullptr;
    return slice(states, 0, n * sequences, sequences);
}

// Some tokens of every sequence, with the tensors of a step: [sequences, tokens, ...].
ak_ssd_args arguments_of(const ggml_tensor *node, const worker &worker, int64_t first_token, int64_t tokens) {
    const ggml_tensor *x = node->src[X];
    ak_ssd_args args = {};
    args.struct_size = sizeof args;
    args.team = &worker.team;
    args.workspace = worker.workspace;
    args.workspace_size = worker.workspace_size;
    args.x = view_of(x, {3, 2, 1, 0});
    args.dt = view_of(node->src[DT], {2, 1, 0});
    args.A = view_of(node->src[A], {1});
    args.B = view_of(node->src[B], {3, 2, 1, 0});
    args.C = view_of(node->src[C], {3, 2, 1, 0});
    args.out = dense_view(node->data, AK_F32, {x->ne[3], x->ne[2], x->ne[1], x->ne[0]});
    args.dt_softplus = true;
    for (auto tensor : PER_TOKEN) args.*tensor = slice(args.*tensor, TOKEN_AXIS, first_token, tokens);
    return args;
}

// The tokens up to the oldest snapshot.
ak_ssd_args prefix_of(const ggml_tensor *node, const worker &worker) {
    const int64_t oldest = snapshots_of(node) - 1;
    ak_ssd_args args = arguments_of(node, worker, 0, node->src[X]->ne[2] - oldest);
    args.initial_states = view_of(node->src[STATES], {3, 2, 1, 0});
    args.state_indices = view_of(node->src[IDS], {0});
    args.final_states = snapshot(node, oldest);
    return args;
}

bool is_step(const ak_ssd_args &args) { return args.x.shape[TOKEN_AXIS] <= AK_MAX_STEP_TOKENS; }

// A scan has one axis for sequences and tokens, which ggml's strides need not allow. So each sequence is a call.
ak_ssd_args scan_of(ak_ssd_args args, int64_t sequence) {
    for (auto tensor : PER_TOKEN) args.*tensor = entry(args.*tensor, sequence);
    args.state_indices = slice(args.state_indices, 0, sequence, 1);
    args.final_states = slice(args.final_states, 0, sequence, 1);
    return args;
}

// ---- The op ----

refusal plan(const ggml_tensor *node, const worker &worker, uint64_t &workspace_size) {
    if (refusal reason = check(node)) return reason;
    const ak_ssd_args prefix = prefix_of(node, worker);
    if (is_step(prefix)) return nullptr;
    const ak_ssd_args scan = scan_of(prefix, 0);
    return refusal_of(ak_ssd_query(worker.context, &scan, &workspace_size, nullptr));
}

ak_status compute_prefix(const ggml_tensor *node, const worker &worker) {
    const ak_ssd_args prefix = prefix_of(node, worker);
    if (is_step(prefix)) return ak_ssd_step(worker.context, &prefix);
    for (int64_t sequence = 0; sequence < prefix.x.shape[0]; sequence++) {
        const ak_ssd_args scan = scan_of(prefix, sequence);
        if (ak_status status = ak_ssd_scan(worker.context, &scan)) return status;
    }
    return AK_OK;
}

refusal compute(const ggml_tensor *node, const worker &worker) {
    if (refusal reason = check(node)) return reason;
    if (has_growing_state(node)) return "its A is positive";
    ak_status status = compute_prefix(node, worker);

    const int64_t last_token = node->src[X]->ne[2] - 1;
    for (int64_t n = snapshots_of(node) - 2; n >= 0 && status == AK_OK; n--) {
        ak_ssd_args step = arguments_of(node, worker, last_token - n, 1);
        step.initial_states = snapshot(node, n + 1);
        step.final_states = snapshot(node, n);
        status = ak_ssd_step(worker.context, &step);
    }
    return refusal_of(status);
}

} // namespace

const served_op ssm_scan = {GGML_OP_SSM_SCAN, plan, compute};
