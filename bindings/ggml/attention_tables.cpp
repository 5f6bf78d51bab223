#include "attention_tables.h"

#include "attention_node.h"
#include "visibility.h"

#include <cmath>

namespace attention {
namespace {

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

// One row without a limit makes the others useless, so it stops there.
void fill_key_limits(const ggml_tensor *node, const ak_team &team, int32_t *key_limits) {
    const int64_t queries = queries_of(node);
    const int64_t rows = batch_of(node) * queries;
    const int64_t end = rows * (team.index + 1) / team.count;
    for (int64_t row = rows * team.index / team.count; row < end; row++) {
        key_limits[row] = key_limit_of(mask_row(node, row / queries, row % queries), keys_of(node));
        if (key_limits[row] == NO_KEY_LIMIT) return;
    }
}

} // namespace

size_t table_bytes(const ggml_tensor *node) {
    return sizeof(int32_t) * batch_of(node) * (queries_of(node) + 1) + sizeof(float) * q_heads_of(node);
}

tables tables_in(char *memory, const ggml_tensor *node) {
    auto *key_limits = reinterpret_cast<int32_t *>(memory);
    int32_t *kv_lengths = key_limits + batch_of(node) * queries_of(node);
    return {key_limits, kv_lengths, reinterpret_cast<float *>(kv_lengths + batch_of(node))};
}

void fill_tables(const ggml_tensor *node, const ak_team &team, const tables &tables) {
    if (team.index == 0 && has_alibi(node)) fill_slopes(node, tables.slopes);
    if (team.index == 0 && node->src[KV_ROWS]) fill_kv_lengths(node, tables.kv_lengths);
    if (heads_share_mask(node)) fill_key_limits(node, team, tables.key_limits);
}

} // namespace attention
