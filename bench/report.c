#include "report.h"

#include "options.h"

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

static double rate(const bench_case *s, const result *r) {
    return (s->limited_by ? s->flops : s->bytes) / r->median_seconds;
}

static void print_json_case(const bench_case *s, const result *r) {
    printf("%s\n  {\"name\": \"%s\", \"operation\": \"%s\", \"flops\": %.0f, \"bytes\": %.0f, \"memory_bound\": %s",
           rows ? "," : "", s->name, s->operation, s->flops, s->bytes, json_flag(!s->limited_by));
    s->print_json(s->scenario);
    if (r) printf(", \"kernel\": \"%s\", \"correct\": %s", r->kernel, json_flag(r->error <= 1));
    if (r && r->runs)
        printf(", \"runs\": %d, \"median_ms\": %.6g, \"best_ms\": %.6g, \"%s\": %.6g"
               ", \"workspace_bytes\": %.0f",
               r->runs, r->median_seconds * 1e3, r->best_seconds * 1e3, !s->limited_by ? "gb_per_s" : "tflop_per_s",
               rate(s, r) / (!s->limited_by ? 1e9 : 1e12), (double)r->workspace_bytes);
    if (r && r->limit > 0) printf(", \"share_of_limit\": %.4f", rate(s, r) / r->limit);
    if (r && r->host_seconds > 0) printf(", \"host_us\": %.3g", r->host_seconds * 1e6);
    putchar('}');
}

static void print_table_case(const bench_case *s, const result *r) {
    if (!rows && r)
        printf("%-23s %-41s %-29s %10s %10s %16s %8s\n", "case", "shape", "kernel", "median ms", "best ms", "speed",
               "of limit");
    printf("%-23s %-41s", s->name, s->shape);
    if (r && r->runs)
        printf(" %-29s %10.4f %10.4f %8.4g %-7s", r->kernel, r->median_seconds * 1e3, r->best_seconds * 1e3,
               rate(s, r) / (!s->limited_by ? 1e9 : 1e12), !s->limited_by ? "GB/s" : "TFLOP/s");
    else if (r)
        printf(" %-29s WRONG: %.3g times the allowed error", r->kernel, r->error);
    if (r && r->limit > 0) printf(" %7.0f%%", 100 * rate(s, r) / r->limit);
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

void report_case(const bench_case *s, const result *r) {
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
