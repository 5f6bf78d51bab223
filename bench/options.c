// Parses and checks the command line.
#include "options.h"

#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

const char *const backend_names[] = {"auto", "cpu", "cuda", "hip"};
static const char *const products_names[] = {"auto", "own", "libxsmm"};

static const char help[] =
    "Usage: attnkit-bench [options]\n"
    "Checks and times attention: the back end's suite, or one shape given by flags.\n"
    "For a ring, run attnkit-bench-ring with a shape under mpirun; --threads is then for each rank.\n"
    "attnkit-bench-beside times a shape on a CUDA GPU beside a kernel that waits, as a transport's does.\n\n"
    "  --backend NAME    auto (default), cpu, cuda or hip\n"
    "  --device N        the GPU's index\n"
    "  --threads N       CPU threads\n"
    "  --products NAME   of f32 matrices on the CPU: auto (default), own or libxsmm\n"
    "  --case PATTERN    only the suite's cases that match, such as 'prefill*' or '@(ssd*|blocks*)'\n"
    "  --longer N        the suite's even cases 1 to 10 times as long, to see how time and memory grow\n"
    "  --seconds S       time spent on each case (default 1 on the CPU, 0.2 on a GPU)\n"
    "  --json            results as JSON; progress still goes to stderr\n"
    "  --list-backends   which back ends work here, and why the others do not\n"
    "  --list-cases      the cases, without running them\n"
    "  --help\n\n"
    "One shape:\n"
    "  --batch N         sequences (default 1)\n"
    "  --seq N           query tokens (default 2048)\n"
    "  --kv-seq N        key tokens (default: as --seq)\n"
    "  --heads N         query heads (default 32)\n"
    "  --kv-heads N      (default: as --heads)\n"
    "  --head-size N     (default 128)\n"
    "  --value-size N    (default: as --head-size)\n"
    "  --type T          f32, f16 or bf16 (default f32 on the CPU, bf16 on a GPU)\n"
    "  --cache-type T    of K and V: f16, bf16, fp8, q8_0, q4_0, q4_1, q5_0, q5_1 or iq4_nl (default: as --type)\n"
    "  --compute-type T  f32, f16, bf16 or int8 (default: as --type)\n"
    "  --page-size N     a paged cache\n"
    "  --window N        each query sees its last N keys; implies --causal\n"
    "  --splash-window N the same as a splash mask\n"
    "  --blocks PERCENT  a layout of so many 128 x 128 blocks, and the diagonal\n"
    "  --listed-keys N   each query sees N random keys, by key_indices\n"
    "  --softcap X\n"
    "  --dropout P\n"
    "  --backward        time the backward pass\n"
    "  --reproducible    the same, with sums in a fixed order\n"
    "  --causal  --causal-bias  --alibi  --head-major  --batch-invariant\n";

static _Noreturn void refuse(const char *flag, const char *expected) {
    fprintf(stderr, "attnkit-bench: --%s is \"%s\"; expected %s\n", flag, optarg, expected);
    exit(EXIT_USAGE);
}

static int number_between(const char *flag, int low, int high) {
    char expected[64];
    char *end;
    long long n = strtoll(optarg, &end, 10);
    snprintf(expected, sizeof expected, "a whole number from %d to %d", low, high);
    if (end == optarg || *end || n < low || n > high) refuse(flag, expected);
    return (int)n;
}

static int whole_number(const char *flag, int low) { return number_between(flag, low, INT32_MAX); }

static double positive_number(const char *flag) {
    char *end;
    double x = strtod(optarg, &end);
    if (*end || !(x > 0 && x < 1e30)) refuse(flag, "a positive number");
    return x;
}

// `types` ends with AK_NONE.
static ak_type type_among(const char *flag, const ak_type *types, const char *expected) {
    for (; *types; types++) {
        if (!strcasecmp(optarg, type_name(*types))) return *types;
    }
    refuse(flag, expected);
}

static ak_type float_type(const char *flag) {
    return type_among(flag, (ak_type[]){AK_F32, AK_F16, AK_BF16, AK_NONE}, "f32, f16 or bf16");
}

static ak_type cache_type(const char *flag) {
    return type_among(flag, (ak_type[]){CACHE_TYPES, AK_NONE},
                      "f16, bf16, fp8, q8_0, q4_0, q4_1, q5_0, q5_1 or iq4_nl");
}

static ak_type compute_type(const char *flag) {
    return type_among(flag, (ak_type[]){AK_F32, AK_F16, AK_BF16, AK_INT8, AK_NONE}, "f32, f16, bf16 or int8");
}

static int32_t choice_of(const char *flag, const char *const *names, int32_t last, const char *expected) {
    for (int32_t choice = 0; choice <= last; choice++) {
        if (!strcasecmp(optarg, names[choice])) return choice;
    }
    refuse(flag, expected);
}

enum flag {
    FLAG_HELP = 'h',
    FLAG_BACKEND = 256, // past the short flags
    FLAG_DEVICE,
    FLAG_THREADS,
    FLAG_PRODUCTS,
    FLAG_CASE,
    FLAG_LONGER,
    FLAG_SECONDS,
    FLAG_JSON,
    FLAG_LIST_BACKENDS,
    FLAG_LIST_CASES,
    // The rest describe a shape.
    FLAG_BATCH,
    FLAG_SEQ,
    FLAG_KV_SEQ,
    FLAG_HEADS,
    FLAG_KV_HEADS,
    FLAG_HEAD_SIZE,
    FLAG_VALUE_SIZE,
    FLAG_TYPE,
    FLAG_CACHE_TYPE,
    FLAG_COMPUTE_TYPE,
    FLAG_PAGE_SIZE,
    FLAG_WINDOW,
    FLAG_SPLASH_WINDOW,
    FLAG_BLOCKS,
    FLAG_LISTED_KEYS,
    FLAG_SOFTCAP,
    FLAG_DROPOUT,
    FLAG_BACKWARD,
    FLAG_REPRODUCIBLE,
    FLAG_CAUSAL,
    FLAG_CAUSAL_BIAS,
    FLAG_ALIBI,
    FLAG_HEAD_MAJOR,
    FLAG_BATCH_INVARIANT,
};

#define WITH_VALUE(text, flag) {.name = (text), .has_arg = required_argument, .val = (flag)}
#define SWITCH(text, flag) {.name = (text), .has_arg = no_argument, .val = (flag)}

static const struct option flags[] = {
    WITH_VALUE("backend", FLAG_BACKEND),
    WITH_VALUE("device", FLAG_DEVICE),
    WITH_VALUE("threads", FLAG_THREADS),
    WITH_VALUE("products", FLAG_PRODUCTS),
    WITH_VALUE("case", FLAG_CASE),
    WITH_VALUE("longer", FLAG_LONGER),
    WITH_VALUE("seconds", FLAG_SECONDS),
    SWITCH("json", FLAG_JSON),
    SWITCH("list-backends", FLAG_LIST_BACKENDS),
    SWITCH("list-cases", FLAG_LIST_CASES),
    SWITCH("help", FLAG_HELP),
    WITH_VALUE("batch", FLAG_BATCH),
    WITH_VALUE("seq", FLAG_SEQ),
    WITH_VALUE("kv-seq", FLAG_KV_SEQ),
    WITH_VALUE("heads", FLAG_HEADS),
    WITH_VALUE("kv-heads", FLAG_KV_HEADS),
    WITH_VALUE("head-size", FLAG_HEAD_SIZE),
    WITH_VALUE("value-size", FLAG_VALUE_SIZE),
    WITH_VALUE("type", FLAG_TYPE),
    WITH_VALUE("cache-type", FLAG_CACHE_TYPE),
    WITH_VALUE("compute-type", FLAG_COMPUTE_TYPE),
    WITH_VALUE("page-size", FLAG_PAGE_SIZE),
    WITH_VALUE("window", FLAG_WINDOW),
    WITH_VALUE("splash-window", FLAG_SPLASH_WINDOW),
    WITH_VALUE("blocks", FLAG_BLOCKS),
    WITH_VALUE("listed-keys", FLAG_LISTED_KEYS),
    WITH_VALUE("softcap", FLAG_SOFTCAP),
    WITH_VALUE("dropout", FLAG_DROPOUT),
    SWITCH("backward", FLAG_BACKWARD),
    SWITCH("reproducible", FLAG_REPRODUCIBLE),
    SWITCH("causal", FLAG_CAUSAL),
    SWITCH("causal-bias", FLAG_CAUSAL_BIAS),
    SWITCH("alibi", FLAG_ALIBI),
    SWITCH("head-major", FLAG_HEAD_MAJOR),
    SWITCH("batch-invariant", FLAG_BATCH_INVARIANT),
    {0},
};

static void apply(options *o, int which, const char *flag) {
    scenario *s = &o->shape;
    if (which >= FLAG_BATCH) s->name = "custom";
    switch (which) {
    case FLAG_BACKEND:
        o->context.backend = choice_of(flag, backend_names, AK_BACKEND_HIP, "auto, cpu, cuda or hip");
        break;
    case FLAG_DEVICE: o->context.device = whole_number(flag, 0); break;
    case FLAG_THREADS: o->context.threads = whole_number(flag, 1); break;
    case FLAG_PRODUCTS:
        o->context.products = choice_of(flag, products_names, AK_PRODUCTS_LIBXSMM, "auto, own or libxsmm");
        break;
    case FLAG_CASE:
        if (o->filter) fputs("attnkit-bench: only the last --case counts; join patterns as '@(a|b)'.\n", stderr);
        o->filter = optarg;
        break;
    case FLAG_LONGER: o->longer = number_between(flag, 1, 10); break;
    case FLAG_SECONDS: o->seconds = positive_number(flag); break;
    case FLAG_JSON: o->json = true; break;
    case FLAG_LIST_BACKENDS: o->list_backends = true; break;
    case FLAG_LIST_CASES: o->list_cases = true; break;
    case FLAG_BATCH: s->batch = whole_number(flag, 1); break;
    case FLAG_SEQ: s->q_length = whole_number(flag, 1); break;
    case FLAG_KV_SEQ: s->kv_length = whole_number(flag, 1); break;
    case FLAG_HEADS: s->q_heads = whole_number(flag, 1); break;
    case FLAG_KV_HEADS: s->kv_heads = whole_number(flag, 1); break;
    case FLAG_HEAD_SIZE: s->head_size = whole_number(flag, 1); break;
    case FLAG_VALUE_SIZE: s->value_size = whole_number(flag, 1); break;
    case FLAG_TYPE: s->type = float_type(flag); break;
    case FLAG_CACHE_TYPE: s->k_type = cache_type(flag); break;
    case FLAG_COMPUTE_TYPE: s->compute_type = compute_type(flag); break;
    case FLAG_PAGE_SIZE: s->page_size = whole_number(flag, 1); break;
    case FLAG_WINDOW:
        s->features |= CAUSAL | LEFT;
        s->window_left = whole_number(flag, 1) - 1;
        break;
    case FLAG_SPLASH_WINDOW: s->splash_window = whole_number(flag, 1); break;
    case FLAG_BLOCKS:
        s->q_block = s->kv_block = 128;
        s->block_percent = whole_number(flag, 0);
        if (s->block_percent > 100) refuse(flag, "0 to 100");
        break;
    case FLAG_LISTED_KEYS:
        s->listed_keys = whole_number(flag, 1);
        s->key_lists = MODEL_LISTS;
        break;
    case FLAG_SOFTCAP: s->softcap = (float)positive_number(flag); break;
    case FLAG_DROPOUT: s->dropout = (float)positive_number(flag); break;
    case FLAG_BACKWARD: s->backward = true; break;
    case FLAG_REPRODUCIBLE:
        s->backward = true;
        s->reproducible = true;
        break;
    case FLAG_CAUSAL: s->features |= CAUSAL; break;
    case FLAG_CAUSAL_BIAS: s->features |= CAUSAL_BIAS; break;
    case FLAG_ALIBI: s->features |= ALIBI; break;
    case FLAG_HEAD_MAJOR: s->features |= HEAD_MAJOR; break;
    case FLAG_BATCH_INVARIANT: s->features |= INVARIANT; break;
    case FLAG_HELP: fputs(help, stdout); exit(EXIT_SUCCESS);
    default: fputs("Try attnkit-bench --help.\n", stderr); exit(EXIT_USAGE);
    }
}

options parse_options(int argc, char **argv) {
    options o = {.context.struct_size = sizeof o.context,
                 .longer = 1,
                 .shape = {.batch = 1, .q_length = 2048, .q_heads = 32, .head_size = 128}};
    while (true) {
        int index = 0;
        int which = getopt_long(argc, argv, "h", flags, &index);
        if (which == -1) break;
        apply(&o, which, flags[index].name);
    }
    if (optind < argc) {
        fprintf(stderr, "attnkit-bench: \"%s\" is no option. Try attnkit-bench --help.\n", argv[optind]);
        exit(EXIT_USAGE);
    }
    if ((o.filter || o.longer > 1) && o.shape.name) {
        fputs("attnkit-bench: --case and --longer are for the suite, so they do not go with a shape's flags.\n",
              stderr);
        exit(EXIT_USAGE);
    }
    return o;
}
