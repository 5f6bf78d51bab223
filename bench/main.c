// attnkit-bench: makes each case, checks it against float64, and times it.
#include "machine.h"
#include "options.h"
#include "report.h"
#include "suite.h"

#include <fnmatch.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_RUNS = 500, EXIT_USAGE = 2 };

typedef struct bench {
    options options;
    ak_context *context;
    machine machine;
    double limits[AK_BF16 + 1]; // FLOP/s by compute type; bytes a second at AK_NONE
} bench;

static void show_progress(const char *step, const bench_case *s) {
    if (isatty(STDERR_FILENO))
        fprintf(stderr, *step ? "\r\033[K%s %s..." : "\r\033[K", step, s->name);
    else if (*step)
        fprintf(stderr, "%s %s\n", step, s->name);
}

static double limit_for(bench *b, const bench_case *s, const char *kernel) {
    bool cpu_vectors = ak_context_backend(b->context) == AK_BACKEND_CPU && !strstr(kernel, "amx");
    ak_type type = s->limited_by && cpu_vectors ? AK_F32 : s->limited_by;
    if (b->limits[type] == 0 && b->machine.peak_flops) {
        show_progress("measuring the machine's limit for", s);
        b->limits[type] = type ? b->machine.peak_flops(b->context, type) : b->machine.peak_read_bytes(b->context);
    }
    return b->limits[type];
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static result run_case(bench *b, const bench_case *s) {
    show_progress("checking", s);
    arena memory = {.context = b->context, .guard_front = true};
    result r = {0};
    job j = s->prepare(s->scenario, &memory, &r);
    if (r.error <= 1) {
        show_progress("timing", s);
        double seconds[MOST_RUNS];
        r.runs = b->machine.time(b->context, &j, b->options.seconds, seconds, MOST_RUNS);
        qsort(seconds, (size_t)r.runs, sizeof *seconds, ascending);
        r.best_seconds = seconds[0];
        r.median_seconds = seconds[r.runs / 2];
        if (b->machine.time_enqueueing) r.host_seconds = b->machine.time_enqueueing(b->context, &j);
        r.limit = limit_for(b, s, r.kernel);
    }
    arena_free(&memory);
    show_progress("", s);
    return r;
}

// Lets the library judge a shape, and the host its size, before any of it is allocated.
static void check_shape(const bench *b, scenario s) {
    static float nothing;
    ak_attention_args args = {
        .struct_size = sizeof args,
        .dropout = s.dropout,
        .q = ak_dense_tensor(&nothing, s.type, SHAPE(s.batch, s.q_length, s.q_heads, s.head_size)),
        .k = ak_dense_tensor(&nothing, s.k_type, SHAPE(s.batch, s.kv_length, s.kv_heads, s.head_size)),
        .v = ak_dense_tensor(&nothing, s.v_type, SHAPE(s.batch, s.kv_length, s.kv_heads, s.value_size)),
        .out = ak_dense_tensor(&nothing, s.type, SHAPE(s.batch, s.q_length, s.q_heads, s.value_size))};
    if (ak_attention_query(b->context, &args, NULL, NULL) != AK_OK) {
        fprintf(stderr, "attnkit-bench: %s\n", ak_last_error());
        exit(EXIT_USAGE);
    }
    double pages = s.page_size ? ceil((double)s.kv_length / s.page_size) * s.page_size / s.kv_length +
                                     1.0 * s.page_size / s.kv_length
                               : 1;
    double bytes =
        (s.backward ? 2.0 : 1) * s.batch *
            ((double)(args.q.stride[0] + args.out.stride[0]) + pages * (double)(args.k.stride[0] + args.v.stride[0])) +
        (s.features & CAUSAL_BIAS ? 2.0 * s.q_length * s.kv_length : 0);
    double installed = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    if (bytes > installed) {
        fprintf(stderr, "attnkit-bench: this shape needs %.1f GB of host memory, and there are %.1f\n", bytes / 1e9,
                installed / 1e9);
        exit(EXIT_USAGE);
    }
}

static bool is_chosen(const options *o, const bench_case *s) {
    return !o->filter || !fnmatch(o->filter, s->name, FNM_CASEFOLD | FNM_EXTMATCH);
}

static int run_cases(bench *b, const bench_case *cases, int count) {
    int chosen = 0, wrong = 0;
    for (const bench_case *s = cases; s < cases + count; s++) chosen += is_chosen(&b->options, s);
    if (!chosen) {
        fprintf(stderr, "attnkit-bench: --case is \"%s\", which matches nothing in --list-cases\n", b->options.filter);
        return EXIT_USAGE;
    }
    begin_report(b->options.json, ak_context_description(b->context));
    for (const bench_case *s = cases; s < cases + count; s++) {
        if (!is_chosen(&b->options, s)) continue;
        result r = b->options.list_cases ? (result){0} : run_case(b, s);
        report_case(s, b->options.list_cases ? NULL : &r);
        wrong += r.error > 1;
    }
    end_report();
    return wrong ? EXIT_FAILURE : EXIT_SUCCESS;
}

int main(int argc, char **argv) {
    bench b = {.options = parse_options(argc, argv)};
    if (b.options.list_backends) {
        report_backends(b.options.json, b.options.context);
        return EXIT_SUCCESS;
    }
    must(ak_context_create(&b.options.context, &b.context));
    ak_backend backend = ak_context_backend(b.context);
    b.machine = backend == AK_BACKEND_CPU ? cpu_machine(b.options.context.threads) : plain_machine();
#ifdef HAS_CUDA
    if (backend == AK_BACKEND_CUDA && !b.options.list_cases) b.machine = cuda_machine(b.options.context.device);
#endif
    if (b.options.seconds == 0) b.options.seconds = backend == AK_BACKEND_CPU ? 1 : 0.2;
    scenario *custom = &b.options.shape;
    if (!custom->type) custom->type = backend == AK_BACKEND_CPU ? AK_F32 : AK_BF16;
    if (custom->name) check_shape(&b, with_defaults(*custom));
    bench_case cases[MOST_CASES];
    if (custom->name) *cases = attention_case(custom);
    int status = run_cases(&b, cases, custom->name ? 1 : list_suite(backend, b.options.longer, cases));
    ak_context_destroy(b.context);
    return status;
}
