// GGML_OP_FLASH_ATTN_EXT as ak_flash_attention.
#include "attention_node.h"
#include "attention_tables.h"
#include "op.h"
#include "visibility.h"

#include <cstring>
#include <numeric>

namespace {

using namespace attention;

constexpr int KEY_AXIS = 1;      // of k and v
constexpr int HEAD_AXIS = 2;     // likewise
constexpr int BIAS_KEY_AXIS = 3; // of bias
constexpr int64_t MAX_DECODE_QUERIES = 16;
constexpr int64_t MAX_OWN_TABLE_ROWS = 4;
constexpr size_t MAX_OWN_TABLE_BYTES = 1024;

refusal check(const ggml_tensor *node) {
    if (refusal reason = refuse_unknown_fields(node, SOURCE_COUNT, PARAMETER_COUNT)) return reason;
    const int32_t accumulator = ggml_get_op_params_i32(node, ACCUMULATOR);
    if (accumulator != GGML_PREC_UNDEFINED && accumulator != GGML_PREC_F32 && accumulator != GGML_PREC_BF16)
        return "its accumulator has an unknown precision";
    if (!type_of(node->src[K]) || !type_of(node->src[V])) return "attnkit lacks the type of K or V";
    if (keys_of(node) > INT32_MAX) return "it has 2^31 keys or more";

    if (const ggml_tensor *mask = node->src[MASK]) {
        if (mask->type != GGML_TYPE_F16 || !ggml_is_contiguous(mask)) return "its mask is not contiguous f16";
        if (mask->ne[0] < keys_of(node) || mask->ne[1] < queries_of(node)) return "its mask is smaller than its scores";
    }
    if (const ggml_tensor *kv_rows = node->src[KV_ROWS]) {
        if (kv_rows->type != GGML_TYPE_I32 || !ggml_is_contiguous(kv_rows)) return "its kv_rows is not contiguous i32";
        if (kv_rows->ne[1] != batch_of(node)) return "its kv_rows lacks a list for each sequence";
        if (node->src[K]->ne[3] != 1 || node->src[V]->ne[3] != 1) return "it has kv_rows into several caches";
    }
    return nullptr;
}

// ---- The arguments ----

// ggml's decode rounds q to K's type, or to 8 bits where K is in blocks. A prompt's products may be in bf16.
ak_type compute_type_of(const ggml_tensor *node, const worker &worker) {
    const ggml_tensor *k = node->src[K];
    if (k->type == GGML_TYPE_F32) return AK_F32;
    if (queries_of(node) > MAX_DECODE_QUERIES && worker.allows_bf16) return AK_BF16;
    if (ggml_blck_size(k->type) > 1) return AK_INT8;
    return k->type == GGML_TYPE_BF16 ? AK_BF16 : AK_F16;
}

// They hold for any values in the node's tensors.
ak_attention_args arguments_of(const ggml_tensor *node, const worker &worker, const tables &tables) {
    ak_attention_args args = {};
    args.struct_size = sizeof args;
    args.team = &worker.team;
    args.q = view_of(node->src[Q], {3, 1, 2, 0});
    args.k = view_of(node->src[K], {3, 1, 2, 0});
    args.v = view_of(node->src[V], {3, 1, 2, 0});
    args.out = view_of(node, {3, 2, 1, 0});
    args.scale = ggml_get_op_params_f32(node, SCALE);
    args.has_scale = true;
    args.softcap = ggml_get_op_params_f32(node, SOFTCAP);
    args.compute_type = compute_type_of(node, worker);

    if (node->src[MASK]) {
        args.bias = view_of(node->src[MASK], {3, 2, 1, 0});
        args.bias.shape[2] = queries_of(node); // the mask may be padded
        args.bias.shape[BIAS_KEY_AXIS] = keys_of(node);
        args.broadcast_by_remainder = true;
        // The mask holds the distances, so ALiBi's slope multiplies it.
        if (has_alibi(node)) args.bias_scale = dense_view(tables.slopes, AK_F32, {q_heads_of(node)});
    }
    if (node->src[SINKS]) args.sinks = view_of(node->src[SINKS], {0});
    if (node->src[KV_ROWS]) { // each row of the cache is a page of one token
        args.k = view_of(node->src[K], {1, 3, 2, 0});
        args.v = view_of(node->src[V], {1, 3, 2, 0});
        args.page_table = view_of(node->src[KV_ROWS], {1, 0});
        args.kv_lengths = dense_view(tables.kv_lengths, AK_I32, {batch_of(node)});
    }
    return args;
}

// llama.cpp lists the rows even of a lone sequence, which mostly follow each other.
void drop_needless_pages(ak_attention_args &args, const ggml_tensor *node, const tables &tables) {
    if (!node->src[KV_ROWS] || batch_of(node) != 1) return;
    const int32_t *rows = kv_rows_of(node, 0);
    const int32_t keys = tables.kv_lengths[0];
    if (keys == 0 || rows[0] < 0 || rows[0] > node->src[K]->ne[1] - keys || !are_consecutive(rows, keys)) return;
    args.k = slice(view_of(node->src[K], {3, 1, 2, 0}), KEY_AXIS, rows[0], keys);
    args.v = slice(view_of(node->src[V], {3, 1, 2, 0}), KEY_AXIS, rows[0], keys);
    if (node->src[MASK]) args.bias.shape[BIAS_KEY_AXIS] = keys;
    args.page_table = {};
    args.kv_lengths = {};
}

// A mask that only limits each query's keys is then read once, and not for every KV head.
void drop_needless_bias(ak_attention_args &args, const ggml_tensor *node, const tables &tables) {
    if (!heads_share_mask(node)) return;
    int32_t *end = tables.key_limits + batch_of(node) * queries_of(node);
    if (std::find(tables.key_limits, end, NO_KEY_LIMIT) != end) return;
    args.key_limits = dense_view(tables.key_limits, AK_I32, {batch_of(node), queries_of(node)});
    args.bias = {};
    args.bias_scale = {};
    args.broadcast_by_remainder = false;
}

// ---- Where ggml is faster ----

constexpr int64_t MIN_SCORES = 256; // ggml computes fewer in the time that a call takes to start
constexpr int64_t GGML_TILE_QUERIES = 64;
constexpr int64_t DECODE_GROUP = 16;

bool is_too_small(const ak_attention_args &args, const ggml_tensor *node, const tables &tables) {
    const int64_t rows = batch_of(node) * queries_of(node);
    const int64_t scores_per_head = args.key_limits.data
                                        ? std::accumulate(tables.key_limits, tables.key_limits + rows, INT64_C(0))
                                        : rows * keys_of(node);
    return q_heads_of(node) * scores_per_head < MIN_SCORES;
}

// Otherwise it computes whole tiles, as our prefill kernels do.
bool ggml_skips_single_keys(const ggml_tensor *node) {
    const ggml_type type = node->src[K]->type;
    const bool has_tiled_type = type == node->src[V]->type && (type == GGML_TYPE_F32 || type == GGML_TYPE_F16);
    return !has_tiled_type || queries_of(node) < GGML_TILE_QUERIES;
}

// As in MLA.
bool has_lone_kv_head(const ggml_tensor *node) {
    return node->src[K]->ne[2] == 1 && node->src[V]->ne[2] == 1 && q_heads_of(node) % DECODE_GROUP == 0;
}

// Whether ggml would beat a prefill kernel, as in top-k attention. The last query stands for them all. ggml spends less
// on a visible key when many heads in turn find it in the CPU's cache.
bool is_scattered(const ak_attention_args &args, const ggml_tensor *node) {
    if (!args.bias.data || !ggml_skips_single_keys(node)) return false;
    const double break_even = has_lone_kv_head(node) ? 1.0 / 8 : 1.0 / 48;
    return density_of_visible_blocks(mask_row(node, 0, queries_of(node) - 1), keys_of(node)) < break_even;
}

// A lone KV head may have more query heads than a decode kernel takes, so it is given as several with a stride of 0.
void repeat_lone_kv_head(ak_attention_args &args, const ggml_tensor *node) {
    for (ak_tensor *cache : {&args.k, &args.v}) {
        cache->shape[HEAD_AXIS] = q_heads_of(node) / DECODE_GROUP;
        cache->stride[HEAD_AXIS] = 0;
    }
}

// Only the decode kernels do.
bool gathers_visible_keys(const ak_attention_args &args, const worker &worker) {
    const char *kernel = "";
    return ak_attention_query(worker.context, &args, nullptr, &kernel) == AK_OK && std::strstr(kernel, "decode");
}

// ---- The op ----

refusal plan(const ggml_tensor *node, const worker &worker, uint64_t &workspace_size) {
    if (refusal reason = check(node)) return reason;
    ak_attention_args args = arguments_of(node, worker, tables{});
    uint64_t size = 0;
    uint64_t size_with_repeated_head = 0;
    ak_status status = ak_attention_query(worker.context, &args, &size, nullptr);
    if (status == AK_OK && has_lone_kv_head(node)) {
        repeat_lone_kv_head(args, node);
        status = ak_attention_query(worker.context, &args, &size_with_repeated_head, nullptr);
    }
    workspace_size = table_bytes(node) + std::max(size, size_with_repeated_head);
    return refusal_of(status);
}

refusal attend(const ggml_tensor *node, const worker &worker, const tables &tables) {
    ak_attention_args args = arguments_of(node, worker, tables);
    drop_needless_pages(args, node, tables);
    drop_needless_bias(args, node, tables);
    if (is_too_small(args, node, tables)) return "it is so small that ggml is faster";
    if (is_scattered(args, node)) {
        if (has_lone_kv_head(node)) repeat_lone_kv_head(args, node);
        if (!gathers_visible_keys(args, worker)) return "its keys are so scattered that ggml is faster";
    }
    args.workspace = worker.workspace + table_bytes(node);
    args.workspace_size = worker.workspace_size - table_bytes(node);
    return refusal_of(ak_flash_attention(worker.context, &args));
}

// For a few queries, each thread fills the same tables for itself, which is quicker than a barrier.
refusal attend_with_own_tables(const ggml_tensor *node, const worker &worker) {
    alignas(float) char memory[MAX_OWN_TABLE_BYTES];
    const tables tables = tables_in(memory, node);
    const ak_team alone = {sizeof alone, /*index=*/0, /*count=*/1, nullptr, nullptr};
    fill_tables(node, alone, tables);
    return attend(node, worker, tables);
}

refusal attend_with_shared_tables(const ggml_tensor *node, const worker &worker) {
    const tables tables = tables_in(worker.workspace, node);
    fill_tables(node, worker.team, tables);
    worker.team.barrier(worker.team.user);
    const refusal reason = attend(node, worker, tables);
    if (reason) worker.team.barrier(worker.team.user); // ggml's kernel must not overwrite tables that are being read
    return reason;
}

refusal compute(const ggml_tensor *node, const worker &worker) {
    if (refusal reason = check(node)) return reason;
    if (worker.workspace_size < table_bytes(node)) return "the workspace is too small";
    const bool is_small =
        batch_of(node) * queries_of(node) <= MAX_OWN_TABLE_ROWS && table_bytes(node) <= MAX_OWN_TABLE_BYTES;
    return is_small ? attend_with_own_tables(node, worker) : attend_with_shared_tables(node, worker);
}

} // namespace

const served_op flash_attn_ext = {GGML_OP_FLASH_ATTN_EXT, plan, compute};
