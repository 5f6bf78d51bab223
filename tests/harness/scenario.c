// Builds a random attention call from a scenario: its lengths, page table, Q, K and V, gradients and workspace.
#include "builder.h"

#include <stdlib.h>

enum { SPARE_PACKED_ROWS = 3 }; // after the last sequence, which nothing may touch

scenario with_defaults(scenario s) {
    if (!s.name) s.name = "";
    if (!s.batch) s.batch = 1;
    if (!s.q_heads) s.q_heads = 1;
    if (!s.kv_length) s.kv_length = s.q_length;
    if (!s.kv_heads) s.kv_heads = s.q_heads;
    if (!s.value_size) s.value_size = s.head_size;
    if (!s.k_type) s.k_type = s.type;
    if (!s.v_type) s.v_type = s.k_type;
    if (s.backward) s.features |= LSE;
    return s;
}

ak_type out_type_of(const scenario *s) {
    if (s->features & F32_OUT) return AK_F32;
    return s->type == AK_FP8_E4M3 ? AK_BF16 : s->type;
}

// ---- Lengths and pages ----

// Full and empty sequences are more likely than the others.
static int random_length(builder *m, int max_length) {
    if (random_chance(&m->random, 25)) return random_chance(&m->random, 70) ? max_length : 0;
    return random_int(&m->random, 0, max_length);
}

// How the queries, or the keys, are batched.
typedef struct batching {
    int max_length;
    const int *given_lengths;
    bool is_packed;
    bool has_lengths;
    bool is_ragged; // sequences may be shorter than their rows
} batching;

// Makes the offsets and the lengths, and returns the extent of the token axis.
static int make_lengths(builder *m, batching how, ak_tensor *cu_seqlens, ak_tensor *lengths) {
    if (how.is_packed) *cu_seqlens = arena_tensor(m->arena, AK_I32, SHAPE(m->s.batch + 1));
    if (how.has_lengths) *lengths = arena_tensor(m->arena, AK_I32, SHAPE(m->s.batch));
    int32_t *starts = cu_seqlens->data;
    int total = 0;
    for (int b = 0; b < m->s.batch; b++) {
        int rows = how.max_length;
        if (starts) {
            rows = how.given_lengths ? how.given_lengths[b] : random_length(m, how.max_length);
            starts[b] = total;
            total += rows;
            starts[b + 1] = total;
        }
        if (!lengths->data) continue;
        int length = rows;
        if (how.given_lengths) {
            length = how.given_lengths[b];
        } else if (how.is_ragged) {
            length = random_length(m, rows);
        }
        ((int32_t *)lengths->data)[b] = length;
    }
    return how.is_packed ? total + SPARE_PACKED_ROWS : how.max_length;
}

// Page 0 is never left in use, so that a kernel which clamps -1 reads NaN.
static bool hides_page(builder *m, int page) {
    return m->s.hidden_percent && (page == 0 || random_chance(&m->random, m->s.hidden_percent));
}

// Hands out shuffled pages, and returns how many there are. One is left over.
static int make_page_table(builder *m) {
    int page_size = m->s.page_size;
    const ak_tensor *lengths = &m->args.kv_lengths;
    int pages = 1;
    for (int b = 0; b < m->s.batch; b++) pages += ((int)value_at(lengths, b, 0, 0, 0) + page_size - 1) / page_size;
    int *order = calloc((size_t)pages, sizeof *order);
    for (int i = 0; i < pages; i++) {
        int other = random_int(&m->random, 0, i);
        order[i] = order[other];
        order[other] = i;
    }

    int columns = (m->s.kv_length + page_size - 1) / page_size;
    m->args.page_table = arena_tensor(m->arena, AK_I32, SHAPE(m->s.batch, columns));
    int next = 0;
    for (int b = 0; b < m->s.batch; b++) {
        int length = (int)value_at(lengths, b, 0, 0, 0);
        for (int j = 0; j < length; j += page_size) {
            int page = order[next++];
            encode(AK_I32, address_of(&m->args.page_table, b, j / page_size, 0, 0), hides_page(m, page) ? -1 : page);
        }
    }
    free(order);
    return pages;
}

// Pages that lie wholly left of every query's window get bad ids, as if freed. Returns the first key after them.
static int free_old_pages(builder *m, sequence s) {
    int page_size = m->s.page_size;
    if (!page_size || !has(m, LEFT) || has(m, Q_POSITIONS | KV_POSITIONS)) return 0;
    int first_position = m->s.q_offset + (has(m, ALIGN_START) ? 0 : s.kv_length - s.q_length);
    int first_visible = first_position - m->s.window_left;
    int first_kept = first_visible < 0 ? 0 : first_visible - first_visible % page_size;
    for (int j = 0; j < first_kept && j < s.kv_length; j += page_size) {
        encode(AK_I32, address_of(&m->args.page_table, s.b, j / page_size, 0, 0), j % 2 ? -7 : INT32_MAX);
    }
    return first_kept;
}

// ---- Q, K, V and their gradients ----

// A tensor [outer, tokens, heads, size]. An `outer` of 0 leaves out the first axis, and a `size` of 0 the last.
static ak_tensor make_rows(builder *m, ak_type type, int outer, int tokens, int heads, int size) {
    const int64_t shape[] = {outer, tokens, heads, size};
    int token_axis = outer ? 1 : 0;
    int32_t rank = token_axis + (size ? 3 : 2);
    int64_t gap = 0;
    if (has(m, MISALIGNED)) gap = type == AK_F32 ? 4 : 2;
    int64_t row_bytes = bytes_of(type, size ? size : 1) + gap;
    int64_t outer_stride = row_bytes * heads * tokens;

    char *data = arena_bytes(m->arena, outer_stride * (outer ? outer : 1) + gap) + gap;
    ak_tensor t = ak_dense_tensor(data, type, rank, outer ? shape : shape + 1);
    t.stride[0] = outer_stride;
    t.stride[token_axis] = has(m, HEAD_MAJOR) ? row_bytes : row_bytes * heads;
    t.stride[token_axis + 1] = has(m, HEAD_MAJOR) ? row_bytes * tokens : row_bytes;
    return t;
}

static void fill_qkv(builder *m, sequence s) {
    const ak_attention_args *a = &m->args;
    for (int i = 0; i < s.q_length; i++) {
        for (int head = 0; head < m->s.q_heads; head++) {
            fill_random(&m->random, m->s.type, query_row(a, &a->q, s, i, head), m->s.head_size);
        }
    }
    int first_kept = free_old_pages(m, s);
    for (int j = first_kept; j < s.kv_length; j++) {
        if (is_in_hidden_page(a, s.b, j)) continue;
        for (int head = 0; head < m->s.kv_heads; head++) {
            fill_random(&m->random, m->s.k_type, key_row(a, &a->k, s, j, head), m->s.head_size);
            if (!has(m, V_IN_K)) fill_random(&m->random, m->s.v_type, key_row(a, &a->v, s, j, head), m->s.value_size);
        }
    }
}

static void add_activations(builder *m) {
    const scenario *s = &m->s;
    ak_attention_args *a = &m->args;
    batching queries = {.max_length = s->q_length,
                        .given_lengths = s->q_lengths,
                        .is_packed = has(m, PACKED_Q),
                        .has_lengths = has(m, Q_LENGTHS),
                        .is_ragged = has(m, Q_LENGTHS)};
    batching keys = {.max_length = s->kv_length,
                     .given_lengths = s->kv_lengths,
                     .is_packed = has(m, PACKED_K),
                     .has_lengths = has(m, KV_LENGTHS) || s->page_size,
                     .is_ragged = has(m, KV_LENGTHS)};
    int q_tokens = make_lengths(m, queries, &a->cu_seqlens_q, &a->q_lengths);
    int kv_tokens = make_lengths(m, keys, &a->cu_seqlens_k, &a->kv_lengths);
    int q_outer = queries.is_packed ? 0 : s->batch;
    int kv_outer = keys.is_packed ? 0 : s->batch;
    if (s->page_size) {
        kv_outer = make_page_table(m);
        kv_tokens = s->page_size;
    }
    a->q = make_rows(m, s->type, q_outer, q_tokens, s->q_heads, s->head_size);
    a->k = make_rows(m, s->k_type, kv_outer, kv_tokens, s->kv_heads, s->head_size);
    a->v = has(m, V_IN_K) ? a->k : make_rows(m, s->v_type, kv_outer, kv_tokens, s->kv_heads, s->value_size);
    a->v.shape[a->v.rank - 1] = s->value_size;
    a->out = make_rows(m, out_type_of(s), q_outer, q_tokens, s->q_heads, s->value_size);
    if (has(m, LSE)) a->lse = make_rows(m, AK_F32, q_outer, q_tokens, s->q_heads, 0);
    for (int b = 0; b < s->batch; b++) fill_qkv(m, sequence_at(a, b));
}

static ak_tensor make_gradient_of(builder *m, const ak_tensor *t) {
    ak_type type = has(m, F32_OUT) ? AK_F32 : (ak_type)t->type;
    int outer = t->rank == 4 ? (int)t->shape[0] : 0;
    return make_rows(m, type, outer, (int)t->shape[t->rank - 3], head_count(t), row_size(t));
}

// dbias sums along axes of 1, but does not repeat by remainder.
static ak_tensor make_dbias(builder *m) {
    const int64_t *of_bias = m->args.bias.shape;
    int batch = of_bias[0] == 1 ? 1 : m->s.batch;
    int heads = of_bias[1] == 1 ? 1 : m->s.q_heads;
    return arena_tensor(m->arena, AK_F32, SHAPE(batch, heads, of_bias[2], of_bias[3]));
}

static void add_gradients(builder *m, bool with_dlse) {
    ak_attention_args *a = &m->args;
    ak_gradient_args *g = arena_gradients(m->arena);
    g->reproducible = m->s.reproducible;
    g->dout = make_gradient_of(m, &a->out);
    g->dq = make_gradient_of(m, &a->q);
    g->dk = make_gradient_of(m, &a->k);
    g->dv = make_gradient_of(m, &a->v);
    if (with_dlse) g->dlse = arena_tensor(m->arena, AK_F32, a->lse.rank, a->lse.shape);
    if (has(m, SINKS)) g->dsinks = arena_tensor(m->arena, AK_F32, SHAPE(m->s.q_heads));
    if (has(m, BIAS)) g->dbias = make_dbias(m);
    for (int b = 0; b < m->s.batch; b++) {
        sequence s = sequence_at(a, b);
        for (int i = 0; i < s.q_length; i++) {
            for (int head = 0; head < m->s.q_heads; head++) {
                fill_random(&m->random, (ak_type)g->dout.type, query_row(a, &g->dout, s, i, head), m->s.value_size);
                if (with_dlse) fill_random(&m->random, AK_F32, query_row(a, &g->dlse, s, i, head), 1);
            }
        }
    }
    a->gradients = g;
}

// ---- The whole call ----

static uint64_t workspace_size(const builder *m, const ak_gradient_args *gradients) {
    ak_attention_args pass = m->args;
    pass.gradients = gradients;
    pass = on_device(m->arena, pass);
    uint64_t bytes;
    must(ak_attention_query(m->arena->context, &pass, &bytes, NULL));
    return bytes;
}

// One workspace serves both passes.
static void add_workspace(builder *m) {
    uint64_t forward = workspace_size(m, NULL);
    uint64_t backward = workspace_size(m, m->args.gradients);
    m->args.workspace_size = forward > backward ? forward : backward;
    m->args.workspace = arena_bytes(m->arena, (int64_t)m->args.workspace_size);
}

ak_attention_args make_call(arena *a, scenario s, uint64_t seed) {
    builder m = {.arena = a, .s = with_defaults(s), .random = {seed}};
    bool odd_seed = seed % 2;
    // The maximum lengths are optional unless they size a tensor, so even seeds leave them out where they can.
    bool needs_max_lengths = has(&m, BIAS | CAUSAL_BIAS | MASK | SEGMENTS | KV_VALID | KV_POSITIONS | SPLASH) ||
                             s.q_block || s.splash_window;
    bool has_max_lengths = needs_max_lengths || odd_seed;
    m.args = (ak_attention_args){
        .struct_size = sizeof m.args,
        .max_q_length = has_max_lengths ? m.s.q_length : 0,
        .max_kv_length = has_max_lengths ? m.s.kv_length : 0,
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
        .broadcast_by_remainder = has(&m, BY_REMAINDER),
        .dropout = s.dropout,
        .seed = seed * UINT64_C(0x9e3779b97f4a7c15), // spread over both halves of Philox's key
    };
    add_activations(&m);
    add_score_modifiers(&m);
    add_sparsity(&m);
    if (s.listed_keys) add_key_lists(&m);
    if (s.backward) add_gradients(&m, odd_seed);
    if (has(&m, WORKSPACE)) add_workspace(&m);
    return m.args;
}
