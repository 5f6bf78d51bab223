#include "gradients.h"
#include "sparse.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct maker {
    arena *arena;
    scenario s;
    rng random;
    ak_attention_args args;
} maker;

static bool has(const maker *m, unsigned features) { return m->s.features & features; }
static int or_else(int x, int otherwise) { return x ? x : otherwise; }

scenario with_defaults(scenario s) {
    s.kv_length = or_else(s.kv_length, s.q_length);
    s.kv_heads = or_else(s.kv_heads, s.q_heads);
    s.value_size = or_else(s.value_size, s.head_size);
    s.features |= s.backward ? LSE : 0;
    s.k_type = s.k_type ? s.k_type : s.type;
    s.v_type = s.v_type ? s.v_type : s.k_type;
    return s;
}

// [outer, tokens, heads, size], without the first axis where `outer` is 0 and the last where `size` is.
static ak_tensor make_rows(maker *m, ak_type type, int outer, int tokens, int heads, int size) {
    int64_t shape[] = {outer, tokens, heads, size}, gap = has(m, MISALIGNED) ? (type == AK_F32 ? 4 : 2) : 0;
    int64_t row = bytes_of(type, or_else(size, 1)) + gap, bytes = row * heads * tokens * or_else(outer, 1);
    ak_tensor t = ak_dense_tensor(arena_bytes(m->arena, bytes + gap) + gap, type, 2 + !!outer + !!size, shape + !outer);
    int token_axis = !!outer;
    t.stride[0] = row * heads * tokens;
    t.stride[token_axis] = has(m, HEAD_MAJOR) ? row : row * heads;
    t.stride[token_axis + 1] = has(m, HEAD_MAJOR) ? row * tokens : row;
    return t;
}

static int random_length(maker *m, int most) {
    if (random_chance(&m->random, 25)) return random_chance(&m->random, 70) ? most : 0;
    return random_int(&m->random, 0, most);
}

// Makes the offsets and lengths of one side, and returns the extent of its token axis.
static int make_side(maker *m, unsigned packed, unsigned ragged, int most, const int *given, ak_tensor *starts,
                     ak_tensor *lengths) {
    int32_t *start = NULL, *length = NULL;
    if (has(m, packed)) start = (*starts = arena_tensor(m->arena, AK_I32, SHAPE(m->s.batch + 1))).data;
    if (has(m, ragged) || (ragged == KV_LENGTHS && m->s.page_size))
        length = (*lengths = arena_tensor(m->arena, AK_I32, SHAPE(m->s.batch))).data;
    for (int b = 0, total = 0; b < m->s.batch; b++) {
        int rows = !start ? most : given ? given[b] : random_length(m, most);
        if (start) start[b] = total, start[b + 1] = total += rows;
        if (length) length[b] = given ? given[b] : has(m, ragged) ? random_length(m, rows) : rows;
    }
    return start ? start[m->s.batch] + 3 : most; // spare packed rows, which nothing may touch
}

// Hands out shuffled pages, and returns how many there are.
static int make_page_table(maker *m) {
    int size = m->s.page_size, most = (m->s.kv_length + size - 1) / size, pages = 1;
    const ak_tensor *lengths = &m->args.kv_lengths;
    for (int b = 0; b < m->s.batch; b++) pages += ((int)value_at(lengths, b, 0, 0, 0) + size - 1) / size;
    int *order = calloc((size_t)pages, sizeof *order), next = 0;
    for (int i = 0; i < pages; i++) {
        int other = random_int(&m->random, 0, i);
        order[i] = order[other];
        order[other] = i;
    }
    m->args.page_table = arena_tensor(m->arena, AK_I32, SHAPE(m->s.batch, most));
    for (int b = 0; b < m->s.batch; b++)
        for (int j = 0; j < value_at(lengths, b, 0, 0, 0); j += size)
            encode(AK_I32, address_of(&m->args.page_table, b, j / size, 0, 0), order[next++]);
    free(order);
    return pages;
}

// The first key whose page is still in use.
static int first_kept_key(const maker *m, sequence s) {
    if (!m->s.page_size || !has(m, LEFT) || has(m, Q_POSITIONS | KV_POSITIONS)) return 0;
    int first = m->s.q_offset + (has(m, ALIGN_START) ? 0 : s.kv_length - s.q_length) - m->s.window_left;
    return first < 0 ? 0 : first - first % m->s.page_size;
}

static void fill_rows(maker *m, sequence s) {
    const ak_attention_args *a = &m->args;
    for (int i = 0; i < s.q_length; i++)
        for (int h = 0; h < m->s.q_heads; h++)
            fill_random(&m->random, m->s.type, query_row(a, &a->q, s, i, h), m->s.head_size);
    int first = first_kept_key(m, s);
    for (int j = 0; j < first && j < s.kv_length; j += m->s.page_size)
        encode(AK_I32, address_of(&a->page_table, s.b, j / m->s.page_size, 0, 0), j % 2 ? -7 : INT32_MAX);
    for (int j = first; j < s.kv_length; j++)
        for (int h = 0; h < m->s.kv_heads; h++) {
            fill_random(&m->random, m->s.k_type, key_row(a, &a->k, s, j, h), m->s.head_size);
            if (!has(m, V_IN_K)) fill_random(&m->random, m->s.v_type, key_row(a, &a->v, s, j, h), m->s.value_size);
        }
}

static void make_activations(maker *m) {
    const scenario *s = &m->s;
    ak_attention_args *a = &m->args;
    int q_tokens = make_side(m, PACKED_Q, Q_LENGTHS, s->q_length, s->q_lengths, &a->cu_seqlens_q, &a->q_lengths);
    int kv_tokens = make_side(m, PACKED_K, KV_LENGTHS, s->kv_length, s->kv_lengths, &a->cu_seqlens_k, &a->kv_lengths);
    int q_outer = has(m, PACKED_Q) ? 0 : s->batch, kv_outer = has(m, PACKED_K) ? 0 : s->batch;
    if (s->page_size) kv_outer = make_page_table(m), kv_tokens = s->page_size;
    a->q = make_rows(m, s->type, q_outer, q_tokens, s->q_heads, s->head_size);
    a->k = make_rows(m, s->k_type, kv_outer, kv_tokens, s->kv_heads, s->head_size);
    a->v = has(m, V_IN_K) ? a->k : make_rows(m, s->v_type, kv_outer, kv_tokens, s->kv_heads, s->value_size);
    a->v.shape[a->v.rank - 1] = s->value_size;
    a->out = make_rows(m, has(m, F32_OUT) ? AK_F32 : s->type, q_outer, q_tokens, s->q_heads, s->value_size);
    if (has(m, LSE)) a->lse = make_rows(m, AK_F32, q_outer, q_tokens, s->q_heads, 0);
    for (int b = 0; b < s->batch; b++) fill_rows(m, sequence_at(a, b));
}

static ak_tensor make_per_head(maker *m, int heads, double low, double high) {
    ak_tensor t = arena_tensor(m->arena, AK_F32, SHAPE(heads));
    for (int h = 0; h < heads; h++)
        ((float *)t.data)[h] = (float)(low + (high - low) * random_int(&m->random, 0, 16) / 16);
    return t;
}

// Values from `low` to `high` in runs long enough to fill tiles, plus `slope` for each token.
static ak_tensor make_per_token(maker *m, ak_type type, bool keys, int low, int high, int slope) {
    const ak_tensor *rows = keys ? &m->args.k : &m->args.q;
    int length = rows->rank == 3 ? (int)rows->shape[0] : keys ? m->s.kv_length : m->s.q_length;
    int count = rows->rank == 3 ? length : m->s.batch * length;
    ak_tensor t = rows->rank == 3 ? arena_tensor(m->arena, type, SHAPE(length))
                                  : arena_tensor(m->arena, type, SHAPE(m->s.batch, length));
    for (int i = 0, value = 0, left = 0; i < count; i++, left--) {
        if (!left) {
            value = random_int(&m->random, low, high);
            left = random_int(&m->random, 1, random_chance(&m->random, 50) ? 4 : 300);
        }
        encode(type, (char *)t.data + bytes_of(type, i), value + slope * (i % length));
    }
    return t;
}

// Patches that are hidden, untouched or random, so that tiles of every kind occur.
static ak_tensor make_pairs(maker *m, ak_type type) {
    int64_t shape[] = {m->s.batch, m->s.q_heads, m->s.q_length, m->s.kv_length};
    for (int axis = 0; axis < 4; axis++) shape[axis] = random_chance(&m->random, axis < 2 ? 50 : 12) ? 1 : shape[axis];
    ak_tensor t = arena_tensor(m->arena, type, 4, shape);
    if (has(m, HEAD_MAJOR)) t.stride[2] = bytes_of(type, 1), t.stride[3] = bytes_of(type, shape[2]);
    uint64_t seed = random_bits(&m->random);
    for (int64_t plane = 0; plane < shape[0] * shape[1]; plane++)
        for (int i = 0; i < shape[2]; i++)
            for (int j = 0; j < shape[3]; j++) {
                int kind = random_int(&(rng){seed + (uint64_t)((plane * 999 + i / 140) * 999 + j / 200)}, 0, 3);
                bool hidden = kind == 0 || (kind > 1 && random_chance(&m->random, 20));
                double bias = hidden ? -INFINITY : kind == 1 ? 0 : random_int(&m->random, -64, 64) / 32.0;
                encode(type, address_of(&t, plane / shape[1], plane % shape[1], i, j),
                       type == AK_BOOL ? !hidden : bias);
            }
    return t;
}

static ak_tensor make_causal_bias(maker *m) {
    ak_tensor t = arena_tensor(m->arena, AK_F16, SHAPE(1, 1, m->s.q_length, m->s.kv_length));
    uint16_t *bias = t.data, hidden;
    encode(AK_F16, &hidden, -INFINITY);
    for (int i = 0; i < m->s.q_length; i++)
        for (int j = 0; j < m->s.kv_length; j++) *bias++ = j > i + m->s.kv_length - m->s.q_length ? hidden : 0;
    return t;
}

static void make_rules(maker *m) {
    const scenario *s = &m->s;
    ak_attention_args *a = &m->args;
    if (has(m, BIAS)) a->bias = make_pairs(m, (ak_type)random_int(&m->random, AK_F32, AK_BF16));
    if (has(m, CAUSAL_BIAS)) a->bias = make_causal_bias(m);
    if (has(m, MASK)) a->mask = make_pairs(m, AK_BOOL);
    if (has(m, BIAS_SCALE)) a->bias_scale = make_per_head(m, s->q_heads, -0.5, 1.5);
    if (has(m, ALIBI)) a->alibi_slopes = make_per_head(m, s->q_heads, 0, 0.125);
    if (has(m, SINKS)) a->sinks = make_per_head(m, s->q_heads, -2, 5);
    if (has(m, KV_SCALES))
        a->k_scale = make_per_head(m, s->kv_heads, -0.4, 1.2), a->v_scale = make_per_head(m, 1, 0.25, 2);
    if (has(m, SEGMENTS)) a->q_segment_ids = make_per_token(m, AK_I32, false, -1, 2, 0);
    if (has(m, SEGMENTS)) a->kv_segment_ids = make_per_token(m, AK_I32, true, -1, 2, 0);
    if (s->document) {
        a->q_segment_ids = a->kv_segment_ids = arena_tensor(m->arena, AK_I32, SHAPE(s->batch, s->q_length));
        for (int i = 0; i < s->batch * s->q_length; i++)
            ((int32_t *)a->q_segment_ids.data)[i] = i % s->q_length / s->document;
    }
    if (has(m, Q_VALID)) a->q_valid = make_per_token(m, AK_BOOL, false, 0, 3, 0);
    if (has(m, KV_VALID)) a->kv_valid = make_per_token(m, AK_BOOL, true, 0, 2, 0);
    if (has(m, KEY_LIMITS)) a->key_limits = make_per_token(m, AK_I32, false, -2, s->kv_length + 9, 0);
    if (has(m, Q_POSITIONS)) a->q_positions = make_per_token(m, AK_I32, false, -50, 100, 1);
    if (has(m, KV_POSITIONS)) a->kv_positions = make_per_token(m, AK_I32, true, -100, 50, 1);
}

static ak_tensor make_like(maker *m, const ak_tensor *t, bool widens) {
    const int64_t *last = t->shape + t->rank - 3;
    return make_rows(m, widens ? AK_F32 : (ak_type)t->type, t->rank == 4 ? (int)t->shape[0] : 0, (int)last[0],
                     (int)last[1], (int)last[2]);
}

static void make_gradients(maker *m, bool with_dlse) {
    ak_attention_args *a = &m->args;
    ak_gradient_args *g = arena_gradients(m->arena);
    bool widens = has(m, F32_OUT);
    g->dout = make_like(m, &a->out, false), g->dq = make_like(m, &a->q, widens);
    g->dk = make_like(m, &a->k, widens), g->dv = make_like(m, &a->v, widens);
    if (with_dlse) g->dlse = arena_tensor(m->arena, AK_F32, a->lse.rank, a->lse.shape);
    if (has(m, SINKS)) g->dsinks = arena_tensor(m->arena, AK_F32, SHAPE(m->s.q_heads));
    if (has(m, BIAS)) g->dbias = arena_tensor(m->arena, AK_F32, 4, a->bias.shape);
    for (int b = 0; b < m->s.batch; b++) {
        sequence s = sequence_at(a, b);
        for (int n = 0; n < s.q_length * m->s.q_heads; n++) {
            int i = n / m->s.q_heads, head = n % m->s.q_heads;
            fill_random(&m->random, (ak_type)g->dout.type, query_row(a, &g->dout, s, i, head), m->s.value_size);
            if (with_dlse) fill_random(&m->random, AK_F32, query_row(a, &g->dlse, s, i, head), 1);
        }
    }
    a->gradients = g;
}

static uint64_t workspace_size(const maker *m) {
    uint64_t bytes;
    ak_attention_args twin = on_device(m->arena, m->args);
    must(ak_attention_query(m->arena->context, &twin, &bytes, NULL));
    return bytes;
}

ak_attention_args make_call(arena *a, scenario s, uint64_t seed) {
    maker m = {.arena = a, .s = with_defaults(s), .random = {seed}};
    // Without a tensor that they size, bounds are optional; leave them out of every other call.
    bool bounded = seed % 2 || has(&m, BIAS | CAUSAL_BIAS | MASK | SEGMENTS | KV_VALID | KV_POSITIONS | SPLASH) ||
                   s.q_block || s.splash_window;
    m.args = (ak_attention_args){
        .struct_size = sizeof m.args,
        .max_q_length = bounded ? m.s.q_length : 0,
        .max_kv_length = bounded ? m.s.kv_length : 0,
        .scale = s.scale,
        .softcap = s.softcap,
        .compute_type = (int32_t)s.compute_type,
        .align = has(&m, ALIGN_START) ? AK_ALIGN_START : AK_ALIGN_END,
        .q_offset = s.q_offset,
        .causal = has(&m, CAUSAL),
        .causal_block = s.causal_block,
        .window_left = s.window_left,
        .has_window_left = has(&m, LEFT),
        .window_right = s.window_right,
        .has_window_right = has(&m, RIGHT),
        .chunk = s.chunk,
        .batch_invariant = has(&m, INVARIANT),
        .dropout = s.dropout,
        .seed = seed * UINT64_C(0x9e3779b97f4a7c15),
    };
    make_activations(&m);
    make_rules(&m);
    make_sparsity(a, &m.s, &m.random, &m.args);
    uint64_t bytes = has(&m, WORKSPACE) ? workspace_size(&m) : 0;
    if (s.backward) make_gradients(&m, seed % 2);
    if (has(&m, WORKSPACE)) {
        m.args.workspace_size = workspace_size(&m) > bytes ? workspace_size(&m) : bytes;
        m.args.workspace = arena_bytes(a, (int64_t)m.args.workspace_size);
    }
    return m.args;
}

double worst_error(const arena *a, const ak_attention_args *args) {
    double worst = 0;
    int heads = q_head_count(args);
    size_t row_bytes = (size_t)bytes_of((ak_type)args->out.type, args->out.shape[args->out.rank - 1]);
    for (int b = 0; b < sequence_count(args); b++) {
        sequence s = sequence_at(args, b);
#pragma omp parallel for schedule(dynamic, 8) reduction(max : worst) if (s.q_rows * heads > 8)
        for (int row = 0; row < s.q_rows * heads; row++) {
            int i = row % s.q_rows, head = row / s.q_rows;
            worst = fmax(worst, row_error(args, s, i, head));
            memset(query_row(args, &args->out, s, i, head), 0xff, row_bytes);
            if (args->lse.data) memset(query_row(args, &args->lse, s, i, head), 0xff, sizeof(float));
        }
    }
    return is_wiped(a, &args->out) && is_wiped(a, &args->lse) ? worst : INFINITY;
}
