// GGML_OP_FLASH_ATTN_EXT as ak_flash_attention.
#include "op.h"
#include "visibility.h"

#include <ggml-impl.h>

#include <cmath>

namespace {

enum source { Q, K, V, MASK, SINKS, KV_ROWS, SOURCE_COUNT };
// N_KV_MAX bounds the keys that a row of the mask shows. It is only a hint.
enum parameter { SCALE, MAX_BIAS, SOFTCAP, ACCUMULATOR, N_KV_MAX, PARAMETER_COUNT };

constexpr int KEY_AXIS = 1;      // of k and v
constexpr int BIAS_KEY_AXIS = 3; // of bias
constexpr int64_t MAX_DECODE_QUERIES = 16;
constexpr int64_t MAX_OWN_TABLE_ROWS = 4;
constexpr size_t MAX_OWN_TABLE_BYTES = 1024;

// ---- The node ----

int64_t batch_of(const ggml_tensor *node) { return node->src[Q]->ne[3]; }

int64_t q_heads_of(const ggml_tensor *node) { return node->src[Q]->ne[2]; }

int64_t queries_of(const ggml_tensor *node) { return node->src[Q]->ne[1]; }

int64_t keys_of(const ggml_tensor *node) {
    return node->src[KV_ROWS] ? node->src[KV_ROWS]->ne[0] : node->src[K]->ne[1];
}

bool has_alibi(const ggml_tensor *node) { return ggml_get_op_params_f32(node, MAX_BIAS) > 0; }

bool heads_share_mask(const ggml_tensor *node) { return node->src[MASK] && node->src[MASK]->ne[2] == 1; }

const ggml_fp16_t *mask_row(const ggml_tensor *node, int64_t b, int64_t query) {
    const ggml_tensor *mask = node->src[MASK];
    const char *row = static_cast<const char *>(mask->data) + b % mask->ne[3] * mask->nb[3] + query * mask->nb[1];
    return reinterpret_cast<const ggml_fp16_t *>(row);
}

const int32_t *kv_rows_of(const ggml_tensor *node, int64_t b) {
    return static_cast<const int32_t *>(node->src[KV_ROWS]->data) + b * keys_of(node);
}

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

// ---- The tables ----

// The inputs that ggml has no tensor for.
struct tables {
    int32_t *key_limits; // [B, Sq], where the heads share a mask
    int32_t *kv_lengths; // [B], with kv_rows
    float *slopes;       // [Hq], with ALiBi
};

size_t table_bytes(const ggml_tensor *node) {
    return sizeof(int32_t) * batch_of(node) * (queries_of(node) + 1) + sizeof(float) * q_heads_of(node);
}

tables tables_in(char *memory, const ggml_tensor *node) {
    auto *key_limits = reinterpret_cast<int32_t *>(memory);
    int32_t *kv_lengths = key_limits + batch_of(node) * queries_of(node);
    return {key_limits, kv_lengths, reinterpret_cast<float *>(kv_lengths + batch_of(node))};
}

// With n the largest power of two up to Hq, the first n heads have the slopes 2^(-max_bias (h + 1) / n). The other
// heads' exponents lie halfway between those.
void fill_slopes(const ggml_tensor *node, float *slopes) {
    const float max_bias = ggml_get_op_params_f32(node, MAX_BIAS);
    const int64_t heads = q_heads_of(node);
    const int64_t n = INT64_C(1) << std::ilogb(heads);
    for (int64_t head = 0; head < heads; head++) {
        const float steps = head < n ? head + 1.0f : head - n + 0.5f;
        slopes[head] = std::exp2(-max_bias * steps / n);
    }
}

void fill_kv_lengths(const ggml_tensor *node, int32_t *kv_lengths) {
    for (int64_t b = 0; b < batch_of(node); b++) kv_lengths[b] = unpadded_length(kv_rows_of(node, b), keys_of(node));
}

// Fills this thread's share. One row without a limit makes the others useless, so it stops there.
void fill_key_limits(const ggml_tensor *node, const ak_team &team, int32_t *key_limits) {
    const int64_t queries = queries_of(node);
    const int64_t rows = batch_of(node) * queries;
    const int64_t end = rows * (team.index + 1) / team.count;
    for (int64_t row = rows * team.index / team.count; row < end; row++) {
        key_limits[row] = key_limit_of(mask_row(node, row / queries, row % queries), keys_of(node));
        if (key_limits[row] == NO_KEY_LIMIT) return;
    }
}

void fill_tables(const ggml_tensor *node, const ak_team &team, const tables &tables) {
    if (team.index == 0 && has_alibi(node)) fill_slopes(node, tables.slopes);
    if (team.index == 0 && node->src[KV_ROWS]) fill_kv_lengths(node, tables.kv_lengths);
    if (heads_share_mask(node)) fill_key_limits(node, team, tables.key_limits);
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

// ---- The op ----

refusal plan(const ggml_tensor *node, const worker &worker, uint64_t &workspace_size) {
    if (refusal reason = check(node)) return reason;
    const ak_attention_args args = arguments_of(node, worker, tables{});
    const ak_status status = ak_attention_query(worker.context, &args, &workspace_size, nullptr);
    workspace_size += table_bytes(node);
    return refusal_of(status);
}

refusal attend(const ggml_tensor *node, const worker &worker, const tables &tables) {
    ak_attention_args args = arguments_of(node, worker, tables);
    drop_needless_pages(args, node, tables);
    drop_needless_bias(args, node, tables);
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
