// attnkit-bench: makes each case, checks it against float64, and times it.
#include "machine.h"
#include "ops/attention.h"
#include "options.h"
#include "pattern.h"
#include "report.h"

#include "harness/os.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct bench {
    options options;
    ak_context *context;
    machine machine;
    // The peaks are measured when a case first needs them, and are 0 until then.
    double peak_flops[AK_INT8 + 1]; // by compute type
    double peak_read_bytes;
} bench;

// A terminal shows one line of progress, which each step overwrites.
static void clear_progress(void) {
    if (stderr_is_terminal()) fputs("\r\033[K", stderr);
}

static void show_progress(const char *step, const bench_case *c) {
    clear_progress();
    fprintf(stderr, stderr_is_terminal() ? "%s %s..." : "%s %s\n", step, c->name);
}

// The peak that bounds a case, or 0 if it is unknown.
static double limit_for(bench *b, const bench_case *c, const char *kernel) {
    if (!b->machine.peak_flops) return 0;
    bool has_bf16_gemms = strstr(kernel, "amx") || (strstr(kernel, "prefill") && strstr(kernel, "_bf16"));
    bool multiplies_in_f32 = ak_context_backend(b->context) == AK_BACKEND_CPU && !has_bf16_gemms;
    ak_type type = multiplies_in_f32 ? AK_F32 : c->compute_type;
    double *peak = c->is_memory_bound ? &b->peak_read_bytes : &b->peak_flops[type];
    if (*peak == 0) {
        show_progress("measuring the machine's limit for", c);
        *peak = c->is_memory_bound ? b->machine.peak_read_bytes(b->context) : b->machine.peak_flops(b->context, type);
    }
    return *peak;
}

static result run_case(bench *b, const bench_case *c) {
    show_progress("checking", c);
    arena memory = {.context = b->context, .guard_front = true}; // so tensors begin on a page, and are aligned
    result r = {0};
    timed_call call = c->prepare(c->scenario, &memory, &r);
    if (r.error <= 1) {
        show_progress("timing", c);
        timings times = {.budget = b->options.seconds};
        b->machine.time(b->context, &call, &times);
        r.runs = times.runs;
        r.median_seconds = sort_and_get_median(&times);
        r.best_seconds = times.seconds[0];
        if (b->machine.time_enqueueing) r.host_seconds = b->machine.time_enqueueing(b->context, &call);
        r.limit = limit_for(b, c, r.kernel);
    }
    arena_free(&memory);
    clear_progress();
    return r;
}

// About what a scenario's tensors take, given dense views of them.
static double host_bytes(const scenario *s, const ak_attention_args *args) {
    double query_bytes = (double)(args->q.stride[0] + args->out.stride[0]);
    double key_bytes = (double)(args->k.stride[0] + args->v.stride[0]);
    if (s->page_size) {
        double pages = ceil((double)s->kv_length / s->page_size) + 1; // with a spare one
        key_bytes *= pages * s->page_size / s->kv_length;
    }
    double bytes = s->batch * (query_bytes + key_bytes);
    if (s->backward) bytes *= 2;
    if (s->features & CAUSAL_BIAS) bytes += (double)bytes_of(AK_F16, s->kv_length) * s->q_length;
    return bytes;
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
    double bytes = host_bytes(&s, &args);
    double installed = installed_memory_bytes();
    if (bytes > installed) {
        fprintf(stderr, "attnkit-bench: this shape needs %.1f GB of host memory, and there are %.1f\n", bytes / 1e9,
                installed / 1e9);
        exit(EXIT_USAGE);
    }
}

static int list_suite(ak_backend backend, int longer, bench_case *cases) {
#define LIST_SUITE(name) name,
    static suite_lister *const listers[] = {EACH_SUITE(LIST_SUITE)};
    int count = 0;
    for (size_t n = 0; n < COUNT(listers); n++) count += listers[n](backend, longer, cases + count);
    return count;
}

// Keeps the cases that match the pattern, and returns how many there are.
static int filter_cases(const char *pattern, bench_case *cases, int count) {
    int kept = 0;
    for (int n = 0; n < count; n++) {
        if (matches_pattern(pattern, cases[n].name)) cases[kept++] = cases[n];
    }
    return kept;
}

static int run_cases(bench *b, bench_case *cases, int count) {
    if (b->options.filter) count = filter_cases(b->options.filter, cases, count);
    if (!count) {
        fprintf(stderr, "attnkit-bench: --case is \"%s\", which matches nothing in --list-cases\n", b->options.filter);
        return EXIT_USAGE;
    }
    int status = EXIT_SUCCESS;
    begin_report(b->options.json, ak_context_description(b->context));
    for (const bench_case *c = cases; c < cases + count; c++) {
        if (b->options.list_cases) {
            report_case(c, NULL);
            continue;
        }
        result r = run_case(b, c);
        report_case(c, &r);
        if (r.error > 1) status = EXIT_FAILURE;
    }
    end_report();
    return status;
}

static machine machine_for(ak_backend backend, const options *o) {
    if (backend == AK_BACKEND_CPU) return cpu_machine(o->context.threads);
#ifdef HAS_CUDA
    if (backend == AK_BACKEND_CUDA && !o->list_cases) return cuda_machine(o->context.device);
#endif
    return plain_machine();
}

int main(int argc, char **argv) {
    use_binary_stdout();
    bench b = {.options = parse_options(argc, argv)};
    if (b.options.list_backends) {
        report_backends(b.options.json, b.options.context);
        return EXIT_SUCCESS;
    }
    must(ak_context_create(&b.options.context, &b.context));
    ak_backend backend = ak_context_backend(b.context);
    b.machine = machine_for(backend, &b.options);
    if (b.options.seconds == 0) b.options.seconds = backend == AK_BACKEND_CPU ? 1 : 0.2;

    bench_case cases[MAX_CASES];
    int count = 1;
    scenario *custom = &b.options.shape;
    if (custom->name) {
        if (!custom->type) custom->type = default_type(backend);
        check_shape(&b, with_defaults(*custom));
        cases[0] = attention_case(custom);
    } else {
        count = list_suite(backend, b.options.longer, cases);
    }
    int status = run_cases(&b, cases, count);
    ak_context_destroy(b.context);
    return status;
}
