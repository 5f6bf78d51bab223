// Makes a bench case of an attention scenario: counts its work, describes it, and checks a sample of its rows.
#include "attention.h"

#include "harness/gradients.h"
#include "harness/sparse.h"

#include <math.h>
#include <stdio.h>

enum { CHECKED_ROWS = 64, MAX_DECODE_TOKENS = 8 };

static bool is_decode(const scenario *s) { return s->q_length <= MAX_DECODE_TOKENS && !s->backward; }

// How many keys a sliding window holds, or 0 without one.
static int window_of(const scenario *s) { return s->features & LEFT ? s->window_left + 1 : s->splash_window; }

static int q_length_of(const scenario *s, int b) { return s->q_lengths ? s->q_lengths[b] : s->q_length; }
static int kv_length_of(const scenario *s, int b) { return s->kv_lengths ? s->kv_lengths[b] : s->kv_length; }

// How many keys are visible to any of the queries `first` to `last`.
static double visible_keys(const scenario *s, int b, int first, int last) {
    if (s->scattered_keys) return fmin((last - first + 1.0) * s->scattered_keys, s->kv_length);
    int window = window_of(s);
    double alignment = kv_length_of(s, b) - q_length_of(s, b); // query i lies at key i + alignment
    double begin = 0;
    if (window) {
        begin = fmax(first + alignment + 1 - window, 0);
    } else if (s->document) {
        begin = first - first % s->document;
    }
    begin = fmax(begin - s->global_keys, 0);
    bool is_causal = (s->features & (CAUSAL | CAUSAL_BIAS)) || window;
    double end = is_causal ? last + alignment + 1 : kv_length_of(s, b);
    if (s->document) end = fmin(end, last - last % s->document + s->document);
    double keys = fmax(end - begin, 0);
    if (!s->listed_keys) return keys;
    // A list is drawn from all keys, so this is the expected number.
    double listed_share = fmin((double)s->listed_keys / kv_length_of(s, b), 1);
    return keys * (1 - pow(1 - listed_share, last - first + 1));
}

static double share_of_blocks(const scenario *s) {
    if (!s->q_block) return 1;
    if (s->blocks_per_row) return fmin((double)s->blocks_per_row * s->kv_block / s->kv_length, 1);
    int planes = s->batch * s->q_heads;
    int rows = (s->q_length - 1) / s->q_block + 1;
    int columns = (s->kv_length - 1) / s->kv_block + 1;
    double shown = 0;
    for (int plane = 0; plane < planes; plane++) {
        for (int row = 0; row < rows; row++) {
            for (int column = 0; column < columns; column++) {
                if (block_is_shown(s, plane, row, column)) shown++;
            }
        }
    }
    return shown / ((double)planes * rows * columns);
}

// As FlashAttention counts them: two GEMMs over the visible pairs in the forward pass, and five in the backward one.
static double count_flops(const scenario *s) {
    double pairs = 0;
    for (int b = 0; b < s->batch; b++) {
        for (int i = 0; i < q_length_of(s, b); i++) pairs += visible_keys(s, b, i, i);
    }
    int gemms = s->backward ? 5 : 2;
    return gemms * pairs * share_of_blocks(s) * s->q_heads * (s->head_size + s->value_size);
}

// The visible part of the KV cache, read once.
static double count_bytes(const scenario *s) {
    double keys = 0;
    for (int b = 0; b < s->batch; b++) keys += visible_keys(s, b, 0, q_length_of(s, b) - 1);
    int64_t value_bytes = s->features & V_IN_K ? 0 : bytes_of(s->v_type, s->value_size);
    return keys * share_of_blocks(s) * s->kv_heads * (double)(bytes_of(s->k_type, s->head_size) + value_bytes);
}

static void print_json_lengths(const char *key, const int *lengths, int count) {
    printf(", \"%s\": ", key);
    if (!lengths) {
        printf("null");
        return;
    }
    for (int b = 0; b < count; b++) printf("%s%d", b == 0 ? "[" : ", ", lengths[b]);
    putchar(']');
}

static const struct {
    unsigned feature;
    const char *name;
} feature_names[] = {{CAUSAL, "causal"},         {CAUSAL_BIAS, "causal_bias"}, {ALIBI, "alibi"},  {PACKED_Q, "packed"},
                     {HEAD_MAJOR, "head_major"}, {INVARIANT, "invariant"},     {V_IN_K, "v_in_k"}};

static const char *const json_of_bias[] = {
    [NO_MODEL_BIAS] = "null", [BIAS_BY_HEAD] = "\"head\"", [BIAS_BY_KEY] = "\"key\""};

static void print_json(const void *given) {
    const scenario full = with_defaults(*(const scenario *)given);
    const scenario *s = &full;
    printf(", \"type\": \"%s\", \"cache_type\": \"%s\", \"compute_type\": \"%s\"", type_name(s->type),
           type_name(s->k_type), type_name(s->compute_type ? s->compute_type : s->type));
    printf(", \"batch\": %d, \"q_length\": %d, \"kv_length\": %d, \"q_heads\": %d, \"kv_heads\": %d, \"head_size\": %d"
           ", \"value_size\": %d, \"page_size\": %d, \"window\": %d, \"softcap\": %g",
           s->batch, s->q_length, s->kv_length, s->q_heads, s->kv_heads, s->head_size, s->value_size, s->page_size,
           window_of(s), s->softcap);
    printf(", \"splash\": %s, \"document\": %d, \"block_size\": %d, \"block_percent\": %d", json_flag(s->splash_window),
           s->document, s->q_block, s->block_percent);
    printf(", \"dropout\": %g, \"backward\": %s", s->dropout, json_flag(s->backward));
    printf(", \"reproducible\": %s", json_flag(s->reproducible));
    printf(", \"bias\": %s, \"scattered_keys\": %d", json_of_bias[s->model_bias], s->scattered_keys);
    printf(", \"listed_keys\": %d, \"global_keys\": %d, \"blocks_per_row\": %d", s->listed_keys, s->global_keys,
           s->blocks_per_row);
    print_json_lengths("q_lengths", s->q_lengths, s->batch);
    print_json_lengths("kv_lengths", s->kv_lengths, s->batch);
    for (size_t i = 0; i < COUNT(feature_names); i++) {
        printf(", \"%s\": %s", feature_names[i].name, json_flag(s->features & feature_names[i].feature));
    }
}

// Sample 0 is the first row, sample 1 the last, and the others are random.
static int sampled_index(int sample, rng *r, int count) {
    if (sample == 0) return 0;
    if (sample == 1) return count - 1;
    return random_int(r, 0, count - 1);
}

static double sampled_error(const ak_attention_args *args) {
    double worst = 0;
#pragma omp parallel for reduction(max : worst)
    for (int n = 0; n < CHECKED_ROWS; n++) {
        rng r = {(uint64_t)n};
        sequence s = sequence_at(args, sampled_index(n, &r, sequence_count(args)));
        int i = sampled_index(n, &r, s.q_rows);
        int head = sampled_index(n, &r, head_count(&args->q));
        worst = fmax(worst, row_error(args, s, i, head));
        if (!args->gradients) continue;
        int j = random_int(&r, 0, s.kv_rows - 1);
        worst = fmax(worst, query_gradient_error(args, s, i, head));
        worst = fmax(worst, key_gradient_error(args, s, j, kv_head_of(args, head)));
    }
    return worst;
}

static void run(const ak_context *context, const void *given, void *stream) {
    ak_attention_args args = *(const ak_attention_args *)given;
    args.stream = stream;
    must(args.gradients ? ak_attention_backward(context, &args) : ak_flash_attention(context, &args));
}

// Shifts the lists, which all heads share, around their sequences. Otherwise each copy of the cache would only ever be
// read at the same few keys, which the CPU's caches could hold.
static void list_other_keys(const void *given) {
    const ak_attention_args *args = given;
    const ak_tensor *lists = &args->key_indices;
    for (int b = 0; b < sequence_count(args); b++) {
        sequence s = sequence_at(args, b);
        int shift = (int)(s.kv_length * 0.618); // the golden ratio, whose multiples stay furthest apart
        for (int i = 0; i < s.q_length; i++) {
            char *list = query_row(args, lists, s, i, 0);
            for (int n = 0; n < row_size(lists); n++) {
                int32_t *key = (int32_t *)(list + n * lists->stride[lists->rank - 1]);
                if (*key >= 0) *key = (*key + shift) % s.kv_length;
            }
        }
    }
}

static timed_call prepare(const void *given, arena *memory, result *r) {
    scenario s = *(const scenario *)given;
    s.features |= WORKSPACE;
    ak_attention_args args = make_call(memory, s, 1);
    ak_attention_args *device_args = arena_struct(memory, sizeof *device_args);
    *device_args = on_device(memory, args);
    must(ak_attention_query(memory->context, device_args, &r->workspace_bytes, &r->kernel));
    must(s.backward ? arena_both_passes(memory, &args) : arena_attention(memory, &args));
    r->error = sampled_error(&args);

    timed_call call = {.run = run, .args = device_args};
    if (is_decode(&s)) {
        call.cold[0] = &device_args->k;
        call.cold[1] = &device_args->v;
        if (s.listed_keys) call.move_on = list_other_keys;
    }
    return call;
}

bench_case attention_case(const scenario *given) {
    scenario s = with_defaults(*given);
    bench_case c = {
        .name = s.name,
        .operation = "attention",
        .scenario = given,
        .flops = count_flops(&s),
        .bytes = count_bytes(&s),
        .is_memory_bound = is_decode(&s),
        .compute_type = s.compute_type ? s.compute_type : s.type,
        .print_json = print_json,
        .prepare = prepare,
    };
    snprintf(c.shape, sizeof c.shape, "%s B%d S%d/%d H%d/%d D%d%s", type_name(s.type), s.batch, s.q_length, s.kv_length,
             s.q_heads, s.kv_heads, s.head_size, s.features & CAUSAL ? " causal" : "");
    return c;
}
