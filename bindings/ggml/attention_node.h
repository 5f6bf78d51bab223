// What a node of GGML_OP_FLASH_ATTN_EXT holds.
#pragma once

#include <ggml-impl.h>

namespace attention {

enum source { Q, K, V, MASK, SINKS, KV_ROWS, SOURCE_COUNT };
// N_KV_MAX bounds the keys that a row of the mask shows. It is only a hint.
enum parameter { SCALE, MAX_BIAS, SOFTCAP, ACCUMULATOR, N_KV_MAX, PARAMETER_COUNT };

inline int64_t batch_of(const ggml_tensor *node) { return node->src[Q]->ne[3]; }

inline int64_t q_heads_of(const ggml_tensor *node) { return node->src[Q]->ne[2]; }

inline int64_t queries_of(const ggml_tensor *node) { return node->src[Q]->ne[1]; }

inline int64_t keys_of(const ggml_tensor *node) {
    return node->src[KV_ROWS] ? node->src[KV_ROWS]->ne[0] : node->src[K]->ne[1];
}

inline bool has_alibi(const ggml_tensor *node) { return ggml_get_op_params_f32(node, MAX_BIAS) > 0; }

inline bool heads_share_mask(const ggml_tensor *node) { return node->src[MASK] && node->src[MASK]->ne[2] == 1; }

inline const ggml_fp16_t *mask_row(const ggml_tensor *node, int64_t b, int64_t query) {
    const ggml_tensor *mask = node->src[MASK];
    const char *row = static_cast<const char *>(mask->data) + b % mask->ne[3] * mask->nb[3] + query * mask->nb[1];
    return reinterpret_cast<const ggml_fp16_t *>(row);
}

inline const int32_t *kv_rows_of(const ggml_tensor *node, int64_t b) {
    return static_cast<const int32_t *>(node->src[KV_ROWS]->data) + b * keys_of(node);
}

} // namespace attention
