// Score modification and masking, one pass for each option. Scores are transposed: a row of them has one key, and a
// lane has one query row. A hidden score becomes -inf.
#pragma once

#include "core/attention/dropout.h"
#include "cpu/attention/tile_flags.h"
#include "cpu/simd/math.h"
#include "cpu/simd/transpose.h"

// ---- For any kernel: scores[key][stride], of whose lanes the first `lanes` count ----

AK_INLINE vec softcap_scores(vec scores, float softcap) { return softcap * vec_tanh(scores * (1 / softcap)); }

// S -= slope * |query position - key position|
AK_INLINE void apply_alibi(float *restrict scores, int stride, int lanes, const ak_attention_task *task,
                           const query_rows *restrict rows, ak_range keys) {
    for (int32_t j = keys.begin; j < keys.end; j++) {
        int32_t position = ak_key_info_at(task->problem, &task->sequence, j).position;
        for (int lane = 0; lane < lanes; lane++)
            scores[lane] -= rows->alibi_slope[lane] * ak_distance(rows->position[lane], position);
        scores += stride;
    }
}

AK_INLINE void apply_token_mask(float *restrict scores, int stride, int lanes, const ak_attention_task *task,
                                const query_rows *restrict rows, ak_range keys) {
    for (int32_t j = keys.begin; j < keys.end; j++) {
        ak_key_info key = ak_key_info_at(task->problem, &task->sequence, j);
        for (int lane = 0; lane < lanes; lane++) {
            ak_query_mask query = {
                .first = rows->first[lane],
                .last = rows->last[lane],
                .limit = rows->limit[lane],
                .segment = rows->segment[lane],
            };
            scores[lane] = ak_is_visible(query, key) ? scores[lane] : -INFINITY;
        }
        scores += stride;
    }
}

AK_INLINE void apply_sparse_mask(float *restrict scores, int stride, int lanes, const ak_attention_task *task,
                                 const query_rows *rows, ak_range keys) {
    // Each lane's bits for the keys of one mask tile, in halves that are as wide as a score, so that loops vectorise.
    uint32_t visible[2][NR];
    for (int32_t j = keys.begin; j < keys.end; j++) {
        if (j == keys.begin || j % AK_MASK_TILE == 0) {
            for (int lane = 0; lane < lanes; lane++) {
                uint64_t bits = ak_sparse_bits(task->problem, rows->extent.b, rows->head[lane], rows->token[lane],
                                               j / AK_MASK_TILE);
                visible[0][lane] = (uint32_t)bits;
                visible[1][lane] = (uint32_t)(bits >> 32);
            }
        }
        int half = j / 32 % 2;
        int bit = j % 32;
        for (int lane = 0; lane < lanes; lane++)
            scores[lane] = visible[half][lane] >> bit & 1 ? scores[lane] : -INFINITY;
        scores += stride;
    }
}

// ---- For prefill and the backward pass: a panel of scores, of whose vectors the first `vectors` count ----

AK_INLINE void apply_softcap(panel_row *scores, int vectors, int key_count, float softcap) {
    if (softcap == 0) return;
    for (int j = 0; j < key_count; j++) {
        for (int v = 0; v < vectors; v++) scores[j][v] = softcap_scores(scores[j][v], softcap);
    }
}

static inline void apply_dense_bias(panel_row *scores, int vectors, const ak_attention_task *task,
                                    const query_rows *rows, ak_range keys) {
    int key_count = keys.end - keys.begin;
    _Alignas(vec) float buffers[VEC_LANES][BLOCK_KEYS];
    for (int v = 0; v < vectors; v++) {
        // Lanes that repeat a row, as the heads of a group and those past the last row do, share its buffer.
        const float *bias_of[VEC_LANES];
        for (int i = 0; i < VEC_LANES; i++) {
            int lane = v * VEC_LANES + i;
            bool is_new = i == 0 || (lane < rows->count && has_own_dense_row(task->problem, rows, lane));
            if (is_new) read_dense_bias(buffers[i], task, rows, lane, keys);
            bias_of[i] = is_new ? buffers[i] : bias_of[i - 1];
        }
        for (int first = 0; first < key_count; first += VEC_LANES) {
            vec bias[VEC_LANES];
            unrolled_for (int i = 0; i < VEC_LANES; i++) bias[i] = vec_load(bias_of[i] + first);
            vec_transpose(bias);
            // Adding -inf would let a hidden key's NaN through.
            for (int j = 0; j < ak_min(VEC_LANES, key_count - first); j++)
                scores[first + j][v] = vec_select(bias[j] == -INFINITY, bias[j], scores[first + j][v] + bias[j]);
        }
    }
}

// All that comes between the softcap and the softmax.
static inline void apply_bias_and_masks(panel_row *scores, int vectors, const ak_attention_task *task,
                                        const query_rows *rows, ak_range keys, tile_flags flags) {
    int lanes = vectors * VEC_LANES;
    if (task->problem->alibi_slopes.data) apply_alibi((float *)scores, NR, lanes, task, rows, keys);
    if (flags.dense & AK_TILE_MASKED) apply_dense_bias(scores, vectors, task, rows, keys);
    if (flags.sparse & AK_TILE_MASKED) apply_sparse_mask((float *)scores, NR, lanes, task, rows, keys);
    if (flags.tokens & AK_TILE_MASKED) apply_token_mask((float *)scores, NR, lanes, task, rows, keys);
}

// Multiplies each probability by 0 or by keep_scale.
static __attribute__((noinline, unused)) void apply_dropout(panel_row *probabilities, int vectors,
                                                            const ak_attention_task *task, const query_rows *rows,
                                                            ak_range keys) {
    enum { KEYS_PER_DRAW = 8 }; // of ak_keep_mask8
    const ak_dropout dropout = task->problem->dropout;
    uint64_t seed = ak_dropout_seed(&dropout);
    uint32_t keep_bits[NR];
    for (int32_t j = keys.begin; j < keys.end; j++) {
        uint32_t key = (uint32_t)(task->problem->first_key + j);
        if (j == keys.begin || key % KEYS_PER_DRAW == 0) {
            for (int lane = 0; lane < NR; lane++) {
                keep_bits[lane] = ak_keep_mask8(&dropout, seed, task->sequence.index, rows->head[lane],
                                                rows->token[lane], key / KEYS_PER_DRAW);
            }
        }
        float *of_key = (float *)probabilities[j - keys.begin];
        for (int lane = 0; lane < vectors * VEC_LANES; lane++)
            of_key[lane] *= keep_bits[lane] >> key % KEYS_PER_DRAW & 1 ? dropout.keep_scale : 0;
    }
}
