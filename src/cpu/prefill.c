// Attention for many query rows. Queries lie along the vector lanes, so a row's maximum and sum need no
// shuffles, and both products broadcast single values of K and V straight from their rows.
#include "cpu/panels.h"

// A panel of query rows and its running softmax.
typedef struct tile {
    panel_row max, sum;
    panel_row *q, *out; // [channel][lane]
    int vectors;
    query_lanes queries;
} tile;

static int64_t scratch_bytes(const ak_attention *p, int32_t rows, int32_t heads) {
    size_t panels = (size_t)(whole_vectors(p->head_size) + whole_vectors(p->value_size)) * sizeof(panel_row);
    size_t packed = (size_t)(packed_stride(p->head_size) + packed_stride(p->value_size)) * sizeof(float);
    return ak_ceil_div(rows, PANEL_WIDTH) * (int64_t)(sizeof(tile) + panels) +
           (int64_t)(KEY_BLOCK * (packed + sizeof(panel_row)));
}

static void begin_tile(tile *t, const ak_attention_task *task, const packed_rows *staging) {
    const ak_attention *p = task->problem;
    const query_lanes *q = &t->queries;
    int lanes = t->vectors * VEC_LANES, channels = whole_vectors(p->head_size);
    float scale = p->scale * ak_head_value(&p->k_scale, task->kv_head, 1);
    for (int lane = 0; lane < lanes; lane++)
        read_row(p->q.type, staging->values + lane * staging->stride,
                 ak_query_row(&p->q, &task->sequence, q->token[lane], q->head[lane]), p->head_size);
    transpose((float *)t->q, PANEL_WIDTH, staging->values, staging->stride, lanes, channels);
    for (int v = 0; v < t->vectors; v++) {
        for (int d = 0; d < p->head_size; d++) t->q[d][v] *= scale;
        t->max[v] = vec_splat(-INFINITY);
        t->sum[v] = vec_splat(0);
    }
    memset(t->out, 0, (size_t)p->value_size * sizeof(panel_row));
}

static void finish_tile(const tile *t, const ak_attention_task *task, const packed_rows *staging) {
    const ak_attention *p = task->problem;
    const query_lanes *q = &t->queries;
    transpose(staging->values, staging->stride, (const float *)t->out, PANEL_WIDTH, whole_vectors(p->value_size),
              t->vectors * VEC_LANES);
    for (int lane = 0; lane < q->count; lane++) {
        int v = lane / VEC_LANES, i = lane % VEC_LANES;
        finish_lane(task, q, lane, (ak_mass){t->max[v][i], t->sum[v][i]}, staging->values + lane * staging->stride);
    }
}

// Turns scores into weights, and says how much of the earlier result to keep.
AK_INLINE void softmax(panel_row *scores, int count, tile *t, vec *keep, int vectors) {
    panel_row max, sum;
    unrolled_for (int v = 0; v < vectors; v++) max[v] = t->max[v];
    for (int j = 0; j < count; j++)
        unrolled_for (int v = 0; v < vectors; v++) max[v] = vec_max(scores[j][v], max[v]);
    unrolled_for (int v = 0; v < vectors; v++) {
        vec earlier = t->max[v];
        t->max[v] = max[v];
        max[v] = vec_max(max[v], vec_splat(-FLT_MAX)); // a row with nothing visible yet must not compute -inf + inf
        keep[v] = vec_exp(earlier - max[v]);
        sum[v] = vec_splat(0);
    }
    for (int j = 0; j < count; j++)
        unrolled_for (int v = 0; v < vectors; v++) sum[v] += scores[j][v] = vec_exp(scores[j][v] - max[v]);
    unrolled_for (int v = 0; v < vectors; v++) t->sum[v] = vec_fma(t->sum[v], keep[v], sum[v]);
}

// One block of keys and the room to work on it.
typedef struct key_block {
    packed_rows k, v;
    panel_row *scores;
} key_block;

AK_INLINE void attend(tile *t, const ak_attention_task *task, const key_block *block, ak_range keys, tile_marks marks,
                      int vectors) {
    const ak_attention *p = task->problem;
    const packed_rows *k = &block->k, *v = &block->v;
    panel_row *scores = block->scores, keep;
    int count = keys.end - keys.begin;
    multiply((product){scores, NULL, packed_row(k, keys.begin), k->stride, 1, t->q, count, p->head_size}, vectors);
    for (int j = 0; j < count && p->softcap != 0; j++)
        for (int n = 0; n < vectors; n++) scores[j][n] = cap_scores(scores[j][n], p->softcap);
    apply_rules(scores, vectors, task, &t->queries, keys, marks);
    softmax(scores, count, t, keep, vectors);
    if (p->dropout.threshold) drop_weights(scores, vectors, task, &t->queries, keys);
    multiply((product){t->out, keep, packed_row(v, keys.begin), 1, v->stride, scores, p->value_size, count}, vectors);
}

static int vectors_for(int rows) {
    if (rows <= VEC_LANES) return 1;
    return rows <= PANEL_WIDTH / 2 ? PANEL_VECTORS / 2 : PANEL_VECTORS;
}

static __attribute__((noinline)) void step(tile *t, const ak_attention_task *task, const key_block *block,
                                           ak_range keys, tile_marks marks) {
    if (t->vectors == 1)
        attend(t, task, block, keys, marks, 1);
    else if (t->vectors == PANEL_VECTORS)
        attend(t, task, block, keys, marks, PANEL_VECTORS);
    else
        attend(t, task, block, keys, marks, PANEL_VECTORS / 2);
}

static void run(const ak_attention_task *task, char *scratch) {
    const ak_attention *p = task->problem;
    int tile_count = (int)ak_ceil_div(task->rows, PANEL_WIDTH);
    tile *tiles = take(&scratch, (size_t)tile_count * sizeof(tile));
    key_block block = {.scores = take(&scratch, KEY_BLOCK * sizeof(panel_row))};
    block.k = take_rows(&scratch, p->head_size);
    block.v = take_rows(&scratch, p->value_size);

    ak_range reach = {INT32_MAX, 0};
    for (int n = 0; n < tile_count; n++) {
        tile *t = &tiles[n];
        int rows = ak_min(PANEL_WIDTH, task->rows - n * PANEL_WIDTH);
        t->q = take(&scratch, (size_t)whole_vectors(p->head_size) * sizeof(panel_row));
        t->out = take(&scratch, (size_t)whole_vectors(p->value_size) * sizeof(panel_row));
        t->vectors = vectors_for(rows);
        gather_queries(&t->queries, task, task->first_row + (int64_t)n * PANEL_WIDTH, rows, PANEL_WIDTH);
        begin_tile(t, task, &block.k);
        reach = ak_join_ranges(reach, t->queries.reach);
    }

    for (int64_t start = reach.begin - reach.begin % KEY_BLOCK; start < reach.end; start += KEY_BLOCK) {
        ak_range wanted = keys_of_block(start, reach);
        bool packed = false;
        for (tile *t = tiles; t < tiles + tile_count; t++) {
            ak_range keys = ak_intersect(wanted, t->queries.reach);
            tile_marks marks = mark_tile(task, &t->queries, &keys);
            if (!is_visible(marks)) continue;
            if (!packed) {
                pack(&block.k, task, &p->k, p->head_size, wanted);
                pack(&block.v, task, &p->v, p->value_size, wanted);
                packed = true;
            }
            step(t, task, &block, keys, marks);
        }
    }
    for (int n = 0; n < tile_count; n++) finish_tile(&tiles[n], task, &block.v);
}

const ak_cpu_kernel AK_FOR_ISA(ak_prefill) = {
    "cpu-prefill-" AK_ISA_NAME, PANEL_WIDTH, INT32_MAX, 1, scratch_bytes, run};
