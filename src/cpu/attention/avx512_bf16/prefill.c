// Prefill with bf16 GEMMs on AVX512-BF16. They are the f32 kernel's GEMMs, with a pair of bf16 in place of each float.
#include "cpu/attention/bf16_prefill.h"
#include "cpu/gemm/gemm.h"
#include "cpu/runtime/define_kernel.h"

enum {
    FUSED_KEYS = 4, // of one microkernel, which leaves the softmax some registers
    BLOCK_PAIRS = BLOCK_KEYS / 2,
};

// ---- Packing ----

// K is [key][pair of channels].
AK_INLINE float *packed_k(const kv_block *block, const ak_attention *p, int sub_block) {
    return (float *)block->k + sub_block * SUB_BLOCK_KEYS * q_panel_rows(p);
}

// V is [block of 32 channels][pair of keys][channel].
AK_INLINE float *packed_v(const kv_block *block, int first_channel, int pair) {
    return (float *)block->v + first_channel * BLOCK_PAIRS + pair * BF16_LANES;
}

// The whole vectors of a row are converted in registers, since `type` is a constant.
AK_INLINE void convert_vectors(int32_t type, __m512i *to, const char *row, int count) {
    for (int n = 0; n < count; n++) {
        int d = n * BF16_LANES;
        if (type == AK_BF16)
            to[n] = _mm512_loadu_si512((const uint16_t *)row + d);
        else
            to[n] = round_to_bf16(load_values(type, row, d), load_values(type, row, d + VEC_LANES));
    }
}

// The rare cases: a partial last vector, or a row that is NULL. Inlining them slows the common one.
static __attribute__((noinline)) void read_rest_as_bf16(int32_t type, __m512i *to, const char *row, int first,
                                                        int size) {
    for (int n = first; n < bf16_vectors(size); n++) to[n] = load_as_bf16(type, row, n * BF16_LANES, size);
}

static __attribute__((noinline)) void read_row_as_bf16(int32_t type, __m512i *to, const char *row, int size) {
    int converted = row ? size / BF16_LANES : 0;
    WITH_CONSTANT_TYPE(type, convert_vectors, to, row, converted);
    if (converted * BF16_LANES < size) read_rest_as_bf16(type, to, row, converted, size);
}

// Interleaves the V of two keys.
static void pack_pair_of_v(kv_block *block, const ak_attention *p, int pair, const char *const *rows) {
    const vec_bits lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const vec_bits zip_low = lanes | (lanes + BF16_LANES) << 16;
    const vec_bits zip_high = zip_low + (VEC_LANES | VEC_LANES << 16);
    __m512i even[AK_MAX_HEAD_SIZE / BF16_LANES];
    __m512i odd[AK_MAX_HEAD_SIZE / BF16_LANES];
    read_row_as_bf16(p->v.type, even, rows[0], p->value_size);
    read_row_as_bf16(p->v.type, odd, rows[1], p->value_size);
    int vectors = bf16_vectors(p->value_size);
    __m512i *to = (__m512i *)packed_v(block, 0, pair);
    for (int n = 0; n < vectors; n++) {
        to[0] = _mm512_permutex2var_epi16(even[n], (__m512i)zip_low, odd[n]);
        to[1] = _mm512_permutex2var_epi16(even[n], (__m512i)zip_high, odd[n]);
        to += 2 * BLOCK_PAIRS;
    }
}

static void pack_sub_block(kv_block *block, const ak_attention *p, int sub_block, const char *const *k_rows,
                           const char *const *v_rows) {
    __m512i *k = (__m512i *)packed_k(block, p, sub_block);
    for (int j = 0; j < SUB_BLOCK_KEYS; j++)
        read_row_as_bf16(p->k.type, k + j * bf16_vectors(p->head_size), k_rows[j], p->head_size);
    for (int pair = 0; pair < SUB_BLOCK_PAIRS; pair++)
        pack_pair_of_v(block, p, sub_block * SUB_BLOCK_PAIRS + pair, v_rows + 2 * pair);
}

// ---- The steps of the main loop ----

// S^T[key][lane] = K[key][d] Q^T[d][lane], from the first key of a sub-block
AK_INLINE gemm_args qk_gemm(prefill_state *state, const query_tile *tile, int sub_block) {
    const ak_attention *p = state->task->problem;
    return (gemm_args){
        .m = SUB_BLOCK_KEYS,
        .k = (p->head_size + 1) / 2,
        .has_bf16_pairs = true,
        .a = packed_k(state->block, p, sub_block),
        .a_row_stride = q_panel_rows(p),
        .a_column_stride = 1,
        .b = tile->q,
        .c = state->block->scores,
        .prefetch = &state->prefetch,
    };
}

// Whether every |x| is at most `bound`, which a NaN is not.
AK_INLINE bool is_within(const panel_row x, float bound) {
    __mmask16 within = UINT16_MAX;
    unrolled_for (int v = 0; v < NR_VECTORS; v++)
        within &= _mm512_cmp_ps_mask(_mm512_abs_ps(x[v]), vec_splat(bound), _CMP_LE_OQ);
    return within == UINT16_MAX;
}

// Computes P of a sub-block from its scores while they are in registers, on the guess that row_max need not move.
// Returns false, with the tile as it was, if the guess is wrong or row_max is not moderate.
static __attribute__((noinline)) bool try_fused_softmax(prefill_state *state, query_tile *tile, int sub_block) {
    const float max_sum = SUB_BLOCK_KEYS * 256; // about what needs_rescale allows
    float scale_log2 = state->block->early_scale * state->softmax_scale * AK_LOG2E;
    panel_row offset;
    unrolled_for (int v = 0; v < NR_VECTORS; v++) offset[v] = tile->row_max[v] * (state->softmax_scale * AK_LOG2E);
    if (!is_within(offset, MAX_EXPONENT_OFFSET)) return false;

    gemm_args qk = qk_gemm(state, tile, sub_block);
    panel_row *probabilities = state->block->probabilities + sub_block * SUB_BLOCK_PAIRS;
    panel_row sum = {0};
    for (int key = 0; key < SUB_BLOCK_KEYS; key += FUSED_KEYS) {
        panel_row scores[FUSED_KEYS];
        gemm_in_registers(scores, &qk, key, FUSED_KEYS, NR_VECTORS);
        unrolled_for (int j = 0; j < FUSED_KEYS; j += 2)
            softmax_of_pair(probabilities[(key + j) / 2], sum, scores + j, scale_log2, offset);
    }
    if (!is_within(sum, max_sum)) return false;
    unrolled_for (int v = 0; v < NR_VECTORS; v++) tile->row_sum[v] += sum[v];
    return true;
}

// Computes P of a sub-block from scores that are in memory.
static void softmax(prefill_state *state, query_tile *tile, panel_row *scores, int sub_block) {
    panel_row *probabilities = state->block->probabilities + sub_block * SUB_BLOCK_PAIRS;
    float scale_log2 = state->softmax_scale * AK_LOG2E;
    panel_row offset;
    unrolled_for (int v = 0; v < NR_VECTORS; v++) offset[v] = exponent_offset(tile->row_max[v], scale_log2, scores, v);
    panel_row sum = {0};
    for (int pair = 0; pair < SUB_BLOCK_PAIRS; pair++)
        softmax_of_pair(probabilities[pair], sum, scores + 2 * pair, scale_log2, offset);
    unrolled_for (int v = 0; v < NR_VECTORS; v++) tile->row_sum[v] += sum[v];
}

// O^T[d][lane] += V^T[d][key] P^T[key][lane]
static __attribute__((noinline)) void accumulate_pv(prefill_state *state, query_tile *tile, int first, int end) {
    if (first == end) return;
    int size = state->task->problem->value_size;
    panel_row ones;
    unrolled_for (int v = 0; v < NR_VECTORS; v++) ones[v] = vec_splat(1);
    for (int d = 0; d < size; d += BF16_LANES) {
        gemm_args pv = {
            .m = ak_min(BF16_LANES, size - d),
            .k = (end - first) * SUB_BLOCK_PAIRS,
            .has_bf16_pairs = true,
            .a = packed_v(state->block, d, first * SUB_BLOCK_PAIRS),
            .a_row_stride = 1,
            .a_column_stride = BF16_LANES,
            .b = state->block->probabilities + first * SUB_BLOCK_PAIRS,
            .c = tile->out + d,
            .beta = tile->is_started ? ones : NULL,
            .prefetch = &state->prefetch,
        };
        gemm(pv, NR_VECTORS);
    }
    tile->is_started = true;
}

// ---- The main loop ----

// Computes P of some sub-blocks in separate passes over their scores, as any option allows.
static void unfused_softmax(prefill_state *state, query_tile *tile, ak_range keys, tile_flags flags,
                            int *first_pending) {
    kv_block *block = state->block;
    int first = first_sub_block(block, keys);
    int end = end_sub_block(block, keys);

    // S^T = K Q^T
    gemm_args qk = qk_gemm(state, tile, first);
    qk.m = keys.end - block->first_key - first * SUB_BLOCK_KEYS;
    gemm(qk, NR_VECTORS);
    modify_scores(state, qk.c, tile, keys, flags);

    // P = exp(S - row_max)
    for (int sub_block = first; sub_block < end; sub_block++) {
        panel_row *scores = qk.c + (sub_block - first) * SUB_BLOCK_KEYS;
        update_row_max(state, tile, scores, sub_block, first_pending);
        softmax(state, tile, scores, sub_block);
    }
}

static void attend_block(prefill_state *state, query_tile *tile, ak_range keys, tile_flags flags) {
    const ak_attention_task *task = state->task;
    const ak_attention *p = task->problem;
    kv_block *block = state->block;
    int first = first_sub_block(block, keys);
    int end = end_sub_block(block, keys);
    bool only_scales = is_moderate_scale(score_scale(task)) && p->softcap == 0 && !p->alibi_slopes.data;
    int microkernels = (end - first) * SUB_BLOCK_KEYS / FUSED_KEYS + p->value_size / MR;
    pace_prefetches(&state->prefetch, microkernels);

    int first_pending = first;
    for (int sub_block = first; sub_block < end; sub_block++) {
        ak_range own_keys = keys_of_sub_block(block, sub_block, keys);
        tile_flags own_flags = classify_sub_block(task, tile, own_keys, flags);
        bool is_full = own_keys.end - own_keys.begin == SUB_BLOCK_KEYS && !is_masked(own_flags);
        if (is_full && only_scales && try_fused_softmax(state, tile, sub_block)) continue;

        // A bias is read faster in long rows, so where one begins, the rest of the block goes at once.
        if (own_flags.dense & AK_TILE_MASKED) {
            unfused_softmax(state, tile, (ak_range){own_keys.begin, keys.end}, flags, &first_pending);
            break;
        }
        unfused_softmax(state, tile, own_keys, own_flags, &first_pending);
    }

    // O += P V
    accumulate_pv(state, tile, first_pending, end);
}

// ---- The kernel ----

static const char *why_not(const ak_kernel *kernel, const ak_device *device, const void *problem) {
    const ak_attention *p = problem;
    if (p->dropout.threshold) return "it has no dropout";
    if (p->compute_type != AK_BF16) return "compute_type is not bf16";
    if (kernel != device->forced_kernel && !ak_has_fast_avx512_bf16()) return "this CPU multiplies as fast in f32";
    return NULL;
}

static const ak_forward_config config = {
    .tile_rows = NR,
    .max_task_heads = 1,
    .max_task_values = 1 << 17, // 384 KB, with Q in bf16 and O in f32
    .rows = &AK_FOR_ISA(ak_rows),
    .scratch_bytes = scratch_bytes,
    .run = run_bf16_prefill,
};

AK_DEFINE_KERNEL(ak_prefill, "prefill", .why_not = why_not, .config = &config,
                 .workspace_bytes = ak_forward_workspace_bytes, .launch = ak_launch_forward);
