// Prefill with bf16 GEMMs on AMX. The sub-blocks go through a software pipeline: the vector units compute one's softmax
// while AMX computes the next one's scores.
#include "cpu/attention/bf16_prefill.h"
#include "cpu/gemm/amx_pack.h"
#include "cpu/runtime/define_kernel.h"

enum {
    // One round of the pipeline is one amx_gemm, with the softmax of two keys after each of its quadrants.
    ROUND_KEYS = 2 * AMX_QUADRANTS,
    ROUNDS = AMX_BLOCK / ROUND_KEYS,
};

_Static_assert(2 * SUB_BLOCK_PAIRS == AMX_BLOCK, "a sub-block must be one block of the GEMM");

// K is [sub-block][block of channels], and V^T is [block of channels][sub-block].
static void pack_sub_block(kv_block *block, const ak_attention *p, int sub_block, const char *const *k_rows,
                           const char *const *v_rows) {
    pack_a((bf16_block *)block->k + sub_block * amx_blocks(p->head_size), p->k.type, k_rows, p->head_size);
    pack_a_transposed((bf16_block *)block->v + sub_block, SUB_BLOCKS, p->v.type, v_rows, p->value_size);
}

// ---- The steps of the main loop ----

AK_INLINE panel_row *scores_of(kv_block *block, unsigned sub_block) {
    return block->scores + sub_block % 2 * SUB_BLOCK_KEYS;
}

// Computes P of one sub-block on the vector units, and S of the next on AMX. The two overlap only when their
// instructions alternate. `next_k` has `k_blocks` blocks of channels, or 0 if this sub-block is the last.
static __attribute__((noinline)) void softmax_and_next_scores(prefill_state *state, query_tile *tile,
                                                              unsigned sub_block, const bf16_block *next_k,
                                                              int k_blocks) {
    panel_row *scores = scores_of(state->block, sub_block);
    panel_row *probabilities = state->block->probabilities + sub_block * AMX_BLOCK_VNNI_ROWS;
    panel_row *q = tile->q;
    float scale_log2 = state->softmax_scale * AK_LOG2E;
    panel_row offset;
    unrolled_for (int v = 0; v < NR_VECTORS; v++) offset[v] = exponent_offset(tile->row_max[v], scale_log2, scores, v);

    // The rounds cover 128 channels, so a larger head's other channels come first.
    if (k_blocks) amx_zero_c();
    for (int k_block = ROUNDS; k_block < k_blocks; k_block++) amx_gemm(next_k, q, k_block);

    panel_row sum = {0};
    for (int round = 0; round < ROUNDS; round++) {
        issue_prefetches(&state->prefetch);
        unrolled_for (int quadrant = 0; quadrant < AMX_QUADRANTS; quadrant++) {
            // The next S^T += K Q^T
            if (round < k_blocks) amx_gemm_quadrant(next_k, q, round, quadrant);
            // P = exp(S - row_max), for two keys
            softmax_of_pair(probabilities[quadrant], sum, scores + 2 * quadrant, scale_log2, offset);
        }
        scores += ROUND_KEYS;
        probabilities += ROUND_KEYS / 2;
    }
    if (k_blocks) amx_store_c(scores_of(state->block, sub_block + 1));
    unrolled_for (int v = 0; v < NR_VECTORS; v++) tile->row_sum[v] += sum[v];
}

// O^T += V^T P^T, over sub-blocks `first` up to `end`, and 32 channels at a time.
static void accumulate_pv(prefill_state *state, query_tile *tile, int first, int end) {
    if (first == end) return;
    const bf16_block *v = state->block->v;
    panel_row *probabilities = state->block->probabilities;
    panel_row *out_end = tile->out + out_panel_rows(state->task->problem);
    for (panel_row *out = tile->out; out < out_end; out += AMX_BLOCK) {
        if (tile->is_started)
            amx_load_c(out);
        else
            amx_zero_c();
        for (int sub_block = first; sub_block < end; sub_block++) {
            amx_gemm(v, probabilities, sub_block);
            issue_prefetches(&state->prefetch);
        }
        amx_store_c(out);
        v += SUB_BLOCKS;
    }
    tile->is_started = true;
}

// ---- The main loop ----

static void attend_block(prefill_state *state, query_tile *tile, ak_range keys, tile_flags flags) {
    const ak_attention *p = state->task->problem;
    kv_block *block = state->block;
    const bf16_block *k = block->k;
    int k_blocks = amx_blocks(p->head_size);
    int first = first_sub_block(block, keys);
    int end = end_sub_block(block, keys);
    bool modifies_scores = state->softmax_scale == 1 || is_masked(flags); // see can_scale_in_softmax
    pace_prefetches(&state->prefetch, (end - first) * (ROUNDS + amx_blocks(p->value_size)));

    // S^T = K Q^T, for the first sub-block
    amx_zero_c();
    for (int k_block = 0; k_block < k_blocks; k_block++) amx_gemm(k + first * k_blocks, tile->q, k_block);
    amx_store_c(scores_of(block, first));

    int first_pending = first;
    for (int sub_block = first; sub_block < end; sub_block++) {
        panel_row *scores = scores_of(block, sub_block);
        ak_range own_keys = keys_of_sub_block(block, sub_block, keys);
        if (modifies_scores || own_keys.end - own_keys.begin < AMX_BLOCK)
            modify_scores(state, scores, tile, own_keys, classify_sub_block(state->task, tile, own_keys, flags));
        update_row_max(state, tile, scores, sub_block, &first_pending);

        // P = exp(S - row_max), and the next sub-block's S^T = K Q^T
        const bf16_block *next_k = k + (sub_block + 1) * k_blocks;
        softmax_and_next_scores(state, tile, (unsigned)sub_block, next_k, sub_block + 1 < end ? k_blocks : 0);
    }

    // O += P V
    accumulate_pv(state, tile, first_pending, end);
}

// ---- The kernel ----

static void run(const ak_attention_task *task, char *scratch) {
    amx_host_state host = amx_begin();
    run_bf16_prefill(task, scratch);
    amx_end(&host);
}

static const char *why_not(const ak_kernel *kernel, const ak_device *device, const void *problem) {
    const ak_attention *p = problem;
    if (p->dropout.threshold) return "it has no dropout";
    return amx_why_not(p->compute_type);
}

extern const ak_row_functions ak_rows_avx512;

static const ak_forward_config config = {
    .tile_rows = NR,
    .max_task_heads = 1,
    .max_task_values = 1 << 18, // 768 KB, with Q in bf16 and O in f32
    .rows = &ak_rows_avx512,
    .scratch_bytes = scratch_bytes,
    .run = run,
};

AK_DEFINE_KERNEL(ak_prefill, "prefill", .why_not = why_not, .config = &config,
                 .workspace_bytes = ak_forward_workspace_bytes, .launch = ak_launch_forward);
