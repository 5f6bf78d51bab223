#include "report.h"

#include "options.h"
#include "suite.h"

#include <math.h>
#include <stdio.h>

static bool as_json;
static int rows;

static void print_json_text(const char *text) {
    putchar('"');
    for (const unsigned char *c = (const unsigned char *)text; *c; c++)
        printf(*c < ' ' || *c == '"' || *c == '\\' ? "\\u%04x" : "%c", *c);
    putchar('"');
}

static const char *json_flag(bool x) { return x ? "true" : "false"; }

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

static double rate(const scenario *s, const result *r) {
    return (is_decode(s) ? count_bytes(s) : count_flops(s)) / r->median_seconds;
}

static void print_json_case(const scenario *s, const result *r) {
    printf("%s\n  {\"name\": \"%s\", \"type\": \"%s\", \"cache_type\": \"%s\", \"compute_type\": \"%s\"",
           rows ? "," : "", s->name, type_name(s->type), type_name(s->k_type),
           type_name(s->compute_type ? s->compute_type : s->type));
    printf(", \"batch\": %d, \"q_length\": %d, \"kv_length\": %d, \"q_heads\": %d, \"kv_heads\": %d, \"head_size\": %d"
           ", \"value_size\": %d, \"page_size\": %d, \"window\": %d, \"softcap\": %g",
           s->batch, s->q_length, s->kv_length, s->q_heads, s->kv_heads, s->head_size, s->value_size, s->page_size,
           window_of(s), s->softcap);
    printf(", \"splash\": %s, \"document\": %d, \"block_size\": %d, \"block_percent\": %d", json_flag(s->splash_window),
           s->document, s->q_block, s->block_percent);
    print_json_lengths("q_lengths", s->q_lengths, s->batch);
    print_json_lengths("kv_lengths", s->kv_lengths, s->batch);
    for (int i = 0; i < NAMED_FEATURES; i++)
        printf(", \"%s\": %s", feature_names[i].name, json_flag(s->features & feature_names[i].feature));
    printf(", \"decode\": %s, \"flops\": %.0f, \"bytes\": %.0f", json_flag(is_decode(s)), count_flops(s),
           count_bytes(s));
    if (r) printf(", \"kernel\": \"%s\", \"correct\": %s", r->kernel, json_flag(r->error <= 1));
    if (r && r->runs)
        printf(", \"runs\": %d, \"median_ms\": %.6g, \"best_ms\": %.6g, \"%s\": %.6g, \"share_of_limit\": %.4f"
               ", \"workspace_bytes\": %.0f",
               r->runs, r->median_seconds * 1e3, r->best_seconds * 1e3, is_decode(s) ? "gb_per_s" : "tflop_per_s",
               rate(s, r) / (is_decode(s) ? 1e9 : 1e12), rate(s, r) / r->limit, (double)r->workspace_bytes);
    if (r && r->host_seconds > 0) printf(", \"host_us\": %.3g", r->host_seconds * 1e6);
    putchar('}');
}

static void print_table_case(const scenario *s, const result *r) {
    char shape[128];
    int n = snprintf(shape, sizeof shape, "%s B%d S%d/%d H%d/%d D%d", type_name(s->type), s->batch, s->q_length,
                     s->kv_length, s->q_heads, s->kv_heads, s->head_size);
    snprintf(shape + n, sizeof shape - (size_t)n, "%s", s->features & CAUSAL ? " causal" : "");
    if (!rows && r)
        printf("%-23s %-41s %-29s %10s %10s %16s %8s\n", "case", "shape", "kernel", "median ms", "best ms", "speed",
               "of limit");
    printf("%-23s %-41s", s->name, shape);
    if (r && r->runs)
        printf(" %-29s %10.4f %10.4f %8.4g %-7s %7.0f%%", r->kernel, r->median_seconds * 1e3, r->best_seconds * 1e3,
               rate(s, r) / (is_decode(s) ? 1e9 : 1e12), is_decode(s) ? "GB/s" : "TFLOP/s",
               100 * rate(s, r) / r->limit);
    else if (r)
        printf(" %-29s WRONG: %.3g times the allowed error", r->kernel, r->error);
    if (r && r->host_seconds > 0) printf("  %.1f us on the host", r->host_seconds * 1e6);
    putchar('\n');
}

void begin_report(bool json, const char *device) {
    as_json = json;
    if (json) {
        printf("{\"version\": \"%s\", \"device\": ", ak_version());
        print_json_text(device);
        printf(", \"cases\": [");
    } else {
        printf("attnkit %s on %s\n", ak_version(), device);
    }
    fflush(stdout);
}

void report_case(const scenario *s, const result *r) {
    (as_json ? print_json_case : print_table_case)(s, r);
    fflush(stdout);
    rows++;
}

void end_report(void) {
    if (as_json) puts("\n]}");
}

void report_backends(bool json, ak_context_args args) {
    for (args.backend = AK_BACKEND_CPU; args.backend <= AK_BACKEND_HIP; args.backend++) {
        ak_context *context = NULL;
        bool available = ak_context_create(&args, &context) == AK_OK;
        const char *name = backend_names[args.backend],
                   *detail = available ? ak_context_description(context) : ak_last_error();
        if (json) {
            printf("%s\n  {\"name\": \"%s\", \"available\": %s, \"detail\": ",
                   args.backend == AK_BACKEND_CPU ? "[" : ",", name, json_flag(available));
            print_json_text(detail);
            printf(args.backend == AK_BACKEND_HIP ? "}\n]\n" : "}");
        } else {
            printf("%-5s %s%s\n", name, available ? "" : "unavailable: ", detail);
        }
        ak_context_destroy(context);
    }
}
