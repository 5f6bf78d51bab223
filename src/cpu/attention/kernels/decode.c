// Decode: attention for a few query rows, at the speed of memory. docs/kernels/cpu.md has the design.
//
// The vector lanes hold channels. K and V are converted in registers as they come from the cache, and each load serves
// a tile of four query rows.
#include "cpu/attention/epilogue.h"
#include "cpu/attention/forward.h"
#include "cpu/attention/kernels/decode_kv.h"
#include "cpu/attention/score_mod.h"
#include "cpu/runtime/define_kernel.h"

enum {
    TILE_ROWS = 4,
    // A block's scores are [key][row], so a vector of them has several keys.
    KEYS_PER_VECTOR = VEC_LANES / TILE_ROWS,
    SCORE_VECTORS = DECODE_BLOCK_KEYS / KEYS_PER_VECTOR,
    // A task's heads take turns over each block of keys, which reads a token-major cache in order.
    MAX_TASK_HEADS = 8,
};

_Static_assert(VEC_LANES % TILE_ROWS == 0, "a vector of scores must hold whole keys");
_Static_assert(AK_MASK_TILE % DECODE_BLOCK_KEYS == 0, "a block must fit in a mask tile, so that it is never trimmed");
_Static_assert(CHANNEL_BLOCK % NR == 0 || NR == 2 * CHANNEL_BLOCK, "accumulate_pv_as must reach every channel");

// Up to TILE_ROWS query rows of one KV head, and their online softmax.
typedef struct query_tile {
    vec row_max; // lane i belongs to row i % TILE_ROWS
    vec row_sum; // likewise; a row's sum is that of its lanes
    float *q;    // scale * Q: [row][channel], padded with zeros to whole blocks of channels
    float *out;  // O, unnormalised, in the same layout
    query_rows rows;
} query_tile;

// ---- S = Q K^T ----

AK_INLINE void compute_scores_as(int32_t type, vec *scores, const float *q, const kv_rows *k) {
    unsigned channel_blocks = (unsigned)k->size / CHANNEL_BLOCK;
    for (int first_key = 0; first_key < DECODE_BLOCK_KEYS; first_key += KEYS_PER_VECTOR) {
        // One accumulator for each [key][row] of a vector of scores.
        vec acc[VEC_LANES];
        unrolled_for (int i = 0; i < VEC_LANES; i++) acc[i] = vec_splat(0);
        for (unsigned block = 0; block < channel_blocks; block++) {
            unrolled_for (int j = 0; j < KEYS_PER_VECTOR; j++) {
                prefetch_channel_block(type, k, first_key + j, channel_block_offset(type, block));
                const char *k_block = k->rows[first_key + j] + channel_block_offset(type, block);
                unrolled_for (int d = 0; d < CHANNEL_BLOCK; d += VEC_LANES) {
                    vec k_values = load_values(type, k_block, d);
                    unrolled_for (int r = 0; r < TILE_ROWS; r++) {
                        vec q_values = vec_load(q + (size_t)r * (size_t)k->size + (size_t)block * CHANNEL_BLOCK + d);
                        acc[j * TILE_ROWS + r] = vec_fma(k_values, q_values, acc[j * TILE_ROWS + r]);
                    }
                }
            }
        }
        // A tree of pairwise sums leaves the total of accumulator i in lane i.
        unrolled_for (int count = VEC_LANES / 2; count > 0; count /= 2) {
            unrolled_for (int i = 0; i < count; i++) acc[i] = vec_add_pairs(acc[2 * i], acc[2 * i + 1]);
        }
        *scores++ = acc[0];
    }
}

static __attribute__((noinline)) void compute_scores(vec *scores, const float *q, const kv_rows *k) {
    WITH_CONSTANT_TYPE(k->type, compute_scores_as, scores, q, k);
}

// Caps, biases and masks a block's scores. Those past the last key become -inf.
static void modify_scores(vec *vectors, const query_rows *rows, const ak_attention_task *task, ak_range keys,
                          tile_flags flags) {
    const ak_attention *p = task->problem;
    float *scores = (float *)vectors;
    int key_count = keys.end - keys.begin;
    if (p->softcap != 0) {
        for (int n = 0; n < SCORE_VECTORS; n++) vectors[n] = softcap_scores(vectors[n], p->softcap);
    }
    if (p->alibi_slopes.data) apply_alibi(scores, TILE_ROWS, TILE_ROWS, task, rows, keys);
    if (flags.dense & AK_TILE_MASKED) {
        for (int r = 0; r < TILE_ROWS; r++) {
            float bias[DECODE_BLOCK_KEYS];
            read_dense_bias(bias, task, rows, r, keys);
            // Adding -inf would let a hidden key's NaN through.
            for (int j = 0; j < key_count; j++)
                scores[j * TILE_ROWS + r] = bias[j] == -INFINITY ? bias[j] : scores[j * TILE_ROWS + r] + bias[j];
        }
    }
    if (flags.sparse & AK_TILE_MASKED) apply_sparse_mask(scores, TILE_ROWS, TILE_ROWS, task, rows, keys);
    if (flags.tokens & AK_TILE_MASKED) apply_token_mask(scores, TILE_ROWS, TILE_ROWS, task, rows, keys);
    for (int i = key_count * TILE_ROWS; i < DECODE_BLOCK_KEYS * TILE_ROWS; i++) scores[i] = -INFINITY;
}

// ---- P = exp(S - row_max) ----

// Turns S into P in place, and updates row_max and row_sum. Returns the factor for the earlier O.
static vec online_softmax(vec *scores, query_tile *tile) {
    vec old_max = tile->row_max;
    vec new_max = old_max;
    unrolled_for (int n = 0; n < SCORE_VECTORS; n++) new_max = vec_max(scores[n], new_max);
    // A butterfly over the lanes of each row.
    unrolled_for (int distance = TILE_ROWS; distance < VEC_LANES; distance *= 2) {
        vec shuffled;
        unrolled_for (int i = 0; i < VEC_LANES; i++) shuffled[i] = new_max[i ^ distance];
        new_max = vec_max(new_max, shuffled);
    }
    tile->row_max = new_max;
    new_max = vec_max(new_max, vec_splat(-FLT_MAX)); // a row with no key yet must not compute -inf + inf

    vec block_sum = vec_splat(0);
    unrolled_for (int n = 0; n < SCORE_VECTORS; n++) {
        scores[n] = vec_exp(scores[n] - new_max);
        block_sum += scores[n];
    }
    vec rescale = vec_exp(old_max - new_max);
    tile->row_sum = vec_fma(tile->row_sum, rescale, block_sum);
    return rescale;
}

// ---- O = rescale * O + P V ----

// For `vectors` of each row's channels, from `first_channel` on.
AK_INLINE void accumulate_channels(int32_t type, query_tile *tile, vec rescale, const float *probabilities,
                                   const kv_rows *v, int key_count, unsigned first_channel, int vectors) {
    vec acc[TILE_ROWS][NR_VECTORS];
    unrolled_for (int r = 0; r < TILE_ROWS; r++) {
        unrolled_for (int n = 0; n < vectors; n++) acc[r][n] = vec_splat(0);
    }
    size_t offset = channel_block_offset(type, first_channel / CHANNEL_BLOCK);
    // Where the vectors cover whole blocks, the compiler should know that this is 0.
    int first_in_block = vectors * VEC_LANES < CHANNEL_BLOCK ? (int)(first_channel % CHANNEL_BLOCK) : 0;
    for (int j = 0; j < key_count; j++) {
        unrolled_for (int n = 0; n < vectors; n++) {
            unsigned channel = (unsigned)n * VEC_LANES;
            if (channel % CHANNEL_BLOCK == 0)
                prefetch_channel_block(type, v, j, offset + channel_block_offset(type, channel / CHANNEL_BLOCK));
            vec values = load_values(type, v->rows[j] + offset, first_in_block + (int)channel);
            unrolled_for (int r = 0; r < TILE_ROWS; r++)
                acc[r][n] = vec_fma(values, vec_splat(probabilities[j * TILE_ROWS + r]), acc[r][n]);
        }
    }
    unrolled_for (int r = 0; r < TILE_ROWS; r++) {
        unrolled_for (int n = 0; n < vectors; n++) {
            float *out = tile->out + r * v->size + first_channel + n * VEC_LANES;
            vec_store(out, vec_fma(vec_load(out), vec_splat(rescale[r]), acc[r][n]));
        }
    }
}

AK_INLINE void accumulate_pv_as(int32_t type, query_tile *tile, vec rescale, const float *probabilities,
                                const kv_rows *v, int key_count) {
    unsigned channel = 0;
    for (; channel + NR <= (unsigned)v->size; channel += NR)
        accumulate_channels(type, tile, rescale, probabilities, v, key_count, channel, NR_VECTORS);
    // Where NR is two blocks of channels, one may be left.
    if (NR == 2 * CHANNEL_BLOCK && channel < (unsigned)v->size)
        accumulate_channels(type, tile, rescale, probabilities, v, key_count, channel, NR_VECTORS / 2);
}

static __attribute__((noinline)) void accumulate_pv(query_tile *tile, vec rescale, const float *probabilities,
                                                    const kv_rows *v, int key_count) {
    WITH_CONSTANT_TYPE(v->type, accumulate_pv_as, tile, rescale, probabilities, v, key_count);
}

// ---- A tile's start and end ----

// Of a tile's Q or O.
static size_t tile_bytes(int size) { return TILE_ROWS * (size_t)round_up_to_channel_blocks(size) * sizeof(float); }

// `first_row` counts from the task's first.
static void init_tile(query_tile *tile, const ak_attention_task *task, int first_row, char **scratch) {
    const ak_attention *p = task->problem;
    tile->q = scratch_alloc(scratch, tile_bytes(p->head_size));
    tile->out = scratch_alloc(scratch, tile_bytes(p->value_size));
    memset(tile->q, 0, tile_bytes(p->head_size));
    memset(tile->out, 0, tile_bytes(p->value_size));
    tile->row_max = vec_splat(-INFINITY);
    tile->row_sum = vec_splat(0);
    init_query_rows(&tile->rows, task, task->first_row + first_row, ak_min(TILE_ROWS, task->rows - first_row),
                    TILE_ROWS);

    int stride = round_up_to_channel_blocks(p->head_size);
    for (int r = 0; r < tile->rows.count; r++)
        read_row(p->q.type, tile->q + r * stride, row_of_lane(&p->q, task, &tile->rows, r), p->head_size);
    float scale = score_scale(task);
    for (int i = 0; i < TILE_ROWS * stride; i++) tile->q[i] *= scale;
}

static void store_tile(const query_tile *tile, const ak_attention_task *task) {
    int stride = round_up_to_channel_blocks(task->problem->value_size);
    for (int r = 0; r < tile->rows.count; r++) {
        ak_softmax_state softmax = {.max = tile->row_max[r], .sum = 0};
        for (int lane = r; lane < VEC_LANES; lane += TILE_ROWS) softmax.sum += tile->row_sum[lane];
        store_output_row(task, &tile->rows, r, softmax, tile->out + r * stride);
    }
}

// ---- The main loop ----

// One of a task's KV heads.
typedef struct head_state {
    ak_attention_task task; // the same, with this head as its first
    query_tile *tiles;
} head_state;

// Adds the iterators' current block to the tiles of head number h.
AK_INLINE void attend_block(const head_state *head, int h, int tile_count, const kv_iterator *k_iterator,
                            const kv_iterator *v_iterator, ak_range keys) {
    int key_count = keys.end - keys.begin;
    kv_rows k;
    kv_rows v;
    bool has_rows = false;
    for (int n = 0; n < tile_count; n++) {
        query_tile *tile = &head->tiles[n];
        ak_range trimmed = keys; // to all or nothing, since a block lies within one mask tile
        tile_flags flags = classify_tile(&head->task, &tile->rows, &trimmed);
        if (!is_visible(flags)) continue;
        if (!has_rows) {
            init_kv_rows(&k, k_iterator, h, head->task.kv_heads);
            init_kv_rows(&v, v_iterator, h, head->task.kv_heads);
            has_rows = true;
        }

        // S = Q K^T
        vec scores[SCORE_VECTORS];
        compute_scores(scores, tile->q, &k);
        modify_scores(scores, &tile->rows, &head->task, keys, flags);
        // P = exp(S - row_max)
        vec rescale = online_softmax(scores, tile);
        // O = rescale * O + P V
        accumulate_pv(tile, rescale, (const float *)scores, &v, key_count);
    }
}

// The keys that the task's tiles see. A key's place in its block affects the order of the sums, so it must not depend
// on which heads share the task, though each may have its own splash mask. The first key is therefore either a multiple
// of the block size, or the first that the position rules show, which is the same for all heads.
static ak_range keys_of_tiles(const ak_attention_task *task, const query_tile *tiles, int count) {
    ak_range keys = {INT32_MAX, 0};
    ak_range without_splash = {INT32_MAX, 0};
    for (int n = 0; n < count; n++) {
        const query_rows *rows = &tiles[n].rows;
        keys = ak_join_ranges(keys, rows->visible_keys);
        ak_range by_position = ak_intersect(ak_visible_keys(task->problem, &rows->bounds), task->keys);
        without_splash = ak_join_ranges(without_splash, by_position);
    }
    keys.begin = ak_max(keys.begin - keys.begin % DECODE_BLOCK_KEYS, without_splash.begin);
    return keys;
}

// Under a sparse mask, blocks end where mask tiles do. Otherwise only the last block is short.
static ak_range block_from(const ak_attention *p, int32_t first_key, ak_range task_keys) {
    int32_t size = DECODE_BLOCK_KEYS - (ak_is_sparse(p) ? first_key % DECODE_BLOCK_KEYS : 0);
    return (ak_range){first_key, first_key + ak_min(size, task_keys.end - first_key)};
}

static void run(const ak_attention_task *task, char *scratch) {
    assert(task->rows > 0 && task->kv_heads <= MAX_TASK_HEADS);
    const ak_attention *p = task->problem;
    int tile_count = (int)ak_ceil_div(task->rows, TILE_ROWS); // of each head
    query_tile *tiles = scratch_alloc(&scratch, (size_t)(task->kv_heads * tile_count) * sizeof(query_tile));
    head_state heads[MAX_TASK_HEADS];
    for (int h = 0; h < task->kv_heads; h++) {
        heads[h].task = *task;
        heads[h].task.kv_head += h;
        heads[h].tiles = tiles + h * tile_count;
        for (int n = 0; n < tile_count; n++) init_tile(&heads[h].tiles[n], &heads[h].task, n * TILE_ROWS, &scratch);
    }
    ak_range task_keys = keys_of_tiles(task, tiles, task->kv_heads * tile_count);

    kv_iterator k = {.tensor = &p->k, .size = p->head_size, .hidden_row = p->hidden_row};
    kv_iterator v = {.tensor = &p->v, .size = p->value_size, .hidden_row = p->hidden_row};
    k.padded_rows = scratch_alloc(&scratch, padded_rows_bytes(p->head_size));
    v.padded_rows = scratch_alloc(&scratch, padded_rows_bytes(p->value_size));
    ak_range keys = block_from(p, task_keys.begin, task_keys);
    advance(&k, task, keys);
    advance(&v, task, keys);
    while (!is_empty_range(keys)) {
        ak_range next_keys = block_from(p, keys.end, task_keys);
        advance(&k, task, next_keys);
        advance(&v, task, next_keys);
        for (int h = 0; h < task->kv_heads; h++) attend_block(&heads[h], h, tile_count, &k, &v, keys);
        keys = next_keys;
    }

    for (int h = 0; h < task->kv_heads; h++) {
        for (int n = 0; n < tile_count; n++) store_tile(&heads[h].tiles[n], &heads[h].task);
    }
}

static int64_t scratch_bytes(const ak_attention *p, int32_t rows, int32_t kv_heads) {
    int64_t tiles = ak_ceil_div(rows, TILE_ROWS) * kv_heads;
    size_t bytes_per_tile = sizeof(query_tile) + tile_bytes(p->head_size) + tile_bytes(p->value_size);
    return tiles * (int64_t)bytes_per_tile +
           (int64_t)(padded_rows_bytes(p->head_size) + padded_rows_bytes(p->value_size));
}

static const ak_forward_config config = {
    .tile_rows = NR / 2, // for more rows, prefill is faster, since it converts K and V once for them all
    .max_task_heads = MAX_TASK_HEADS,
    .max_task_values = 0,
    .rows = &AK_FOR_ISA(ak_rows),
    .scratch_bytes = scratch_bytes,
    .run = run,
};

AK_DEFINE_KERNEL(ak_decode, "decode", .why_not = ak_decode_why_not, .config = &config,
                 .workspace_bytes = ak_forward_workspace_bytes, .launch = ak_launch_forward);
