#include "case.h"

#include "harness/gradients.h"
#include "harness/sparse.h"

#include <math.h>
#include <stdio.h>

enum { CHECKED_ROWS = 64 };

static bool is_decode(const scenario *s) { return s->q_length <= 8 && !s->backward; }

// The keys that a query sees, or 0.
static int window_of(const scenario *s) { return s->features & LEFT ? s->window_left + 1 : s->splash_window; }

static int q_length_of(const scenario *s, int b) { return s->q_lengths ? s->q_lengths[b] : s->q_length; }
static int kv_length_of(const scenario *s, int b) { return s->kv_lengths ? s->kv_lengths[b] : s->kv_length; }

// The keys that any of the queries `first` to `last` sees.
static double visible_keys(const scenario *s, int b, int first, int last) {
    double length = kv_length_of(s, b), shift = length - q_length_of(s, b);
    double begin = window_of(s)  ? fmax(first + shift + 1 - window_of(s), 0)
                   : s->document ? first - first % s->document
                                 : 0;
    return fmax((s->features & (CAUSAL | CAUSAL_BIAS) || window_of(s) ? last + shift + 1 : length) - begin, 0);
}

static double share_of_blocks(const scenario *s) {
    if (!s->q_block) return 1;
    int rows = (s->q_length - 1) / s->q_block + 1, columns = (s->kv_length - 1) / s->kv_block + 1;
    double shown = 0, all = (double)s->batch * s->q_heads * rows * columns;
    for (int row = 0; row < s->batch * s->q_heads * rows; row++)
        for (int column = 0; column < columns; column++) shown += block_is_shown(s, row / rows, row % rows, column);
    return shown / all;
}

static double count_flops(const scenario *s) {
    double pairs = 0;
    for (int b = 0; b < s->batch; b++)
        for (int i = 0; i < q_length_of(s, b); i++) pairs += visible_keys(s, b, i, i);
    return (s->backward ? 5 : 2) * pairs * share_of_blocks(s) * s->q_heads * (s->head_size + s->value_size);
}

static double count_bytes(const scenario *s) {
    double keys = 0;
    for (int b = 0; b < s->batch; b++) keys += visible_keys(s, b, 0, q_length_of(s, b) - 1);
    int64_t value_bytes = s->features & V_IN_K ? 0 : bytes_of(s->v_type, s->value_size);
    return keys * s->kv_heads * (double)(bytes_of(s->k_type, s->head_size) + value_bytes);
}

static void print_json_lengths(const char *key, const int *lengths, int count) {
    printf(", \"%s\": %s", key, lengths ? "[" : "null");
    for (int b = 0; lengths && b < count; b++) printf(b + 1 < count ? "%d, " : "%d]", lengths[b]);
}

static const struct {
    unsigned feature;
    const char *name;
} feature_names[] = {{CAUSAL, "causal"},         {CAUSAL_BIAS, "causal_bias"}, {ALIBI, "alibi"},  {PACKED_Q, "packed"},
                     {HEAD_MAJOR, "head_major"}, {INVARIANT, "invariant"},     {V_IN_K, "v_in_k"}};
enum { NAMED_FEATURES = sizeof feature_names / sizeof feature_names[0] };

static void print_json(const void *given) {
    const scenario full = with_defaults(*(const scenario *)given), *s = &full;
    printf(", \"type\": \"%s\", \"cache_type\": \"%s\", \"compute_type\": \"%s\"", type_name(s->type),
           type_name(s->k_type), type_name(s->compute_type ? s->compute_type : s->type));
    printf(", \"batch\": %d, \"q_length\": %d, \"kv_length\": %d, \"q_heads\": %d, \"kv_heads\": %d, \"head_size\": %d"
           ", \"value_size\": %d, \"page_size\": %d, \"window\": %d, \"softcap\": %g",
           s->batch, s->q_length, s->kv_length, s->q_heads, s->kv_heads, s->head_size, s->value_size, s->page_size,
           window_of(s), s->softcap);
    printf(", \"splash\": %s, \"document\": %d, \"block_size\": %d, \"block_percent\": %d", json_flag(s->splash_window),
           s->document, s->q_block, s->block_percent);
    printf(", \"dropout\": %g, \"backward\": %s", s->dropout, json_flag(s->backward));
    print_json_lengths("q_lengths", s->q_lengths, s->batch);
    print_json_lengths("kv_lengths", s->kv_lengths, s->batch);
    for (int i = 0; i < NAMED_FEATURES; i++)
        printf(", \"%s\": %s", feature_names[i].name, json_flag(s->features & feature_names[i].feature));
}

// The first row, the last one and random ones.
static double sampled_error(const ak_attention_args *args) {
    double worst = 0;
#pragma omp parallel for reduction(max : worst)
    for (int n = 0; n < CHECKED_ROWS; n++) {
        rng r = {(uint64_t)n};
        int last_sequence = sequence_count(args) - 1, last_head = q_head_count(args) - 1;
        sequence s = sequence_at(args, n < 2 ? n * last_sequence : random_int(&r, 0, last_sequence));
        int i = n < 2 ? n * (s.q_rows - 1) : random_int(&r, 0, s.q_rows - 1);
        int head = n < 2 ? n * last_head : random_int(&r, 0, last_head);
        worst = fmax(worst, row_error(args, s, i, head));
        if (!args->gradients) continue;
        worst = fmax(worst, query_gradient_error(args, s, i, head));
        worst = fmax(worst, key_gradient_error(args, s, random_int(&r, 0, s.kv_rows - 1), kv_head_of(args, head)));
    }
    return worst;
}

static void run_attention(const ak_context *context, const job *j, void *stream) {
    ak_attention_args args = *(const ak_attention_args *)j->args;
    args.stream = stream;
    must((args.gradients ? ak_attention_backward : ak_flash_attention)(context, &args));
}

static job prepare(const void *given, arena *memory, result *r) {
    scenario s = *(const scenario *)given;
    s.features |= WORKSPACE;
    ak_attention_args args = make_call(memory, s, 1), *twin = arena_struct(memory, sizeof *twin);
    *twin = on_device(memory, args);
    must(ak_attention_query(memory->context, twin, &r->workspace_bytes, &r->kernel));
    must(s.backward ? arena_both_passes(memory, &args) : arena_attention(memory, &args));
    r->error = sampled_error(&args);
    return (job){run_attention, twin, {is_decode(&s) ? &twin->k : NULL, is_decode(&s) ? &twin->v : NULL}};
}

bench_case attention_case(const scenario *given) {
    scenario s = with_defaults(*given);
    ak_type products = s.compute_type ? s.compute_type : s.type;
    bench_case c = {
        s.name,     "attention", given, "", count_flops(&s), count_bytes(&s), is_decode(&s) ? AK_NONE : products,
        print_json, prepare};
    snprintf(c.shape, sizeof c.shape, "%s B%d S%d/%d H%d/%d D%d%s", type_name(s.type), s.batch, s.q_length, s.kv_length,
             s.q_heads, s.kv_heads, s.head_size, s.features & CAUSAL ? " causal" : "");
    return c;
}
