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
    "For a ring, run attnkit-bench-ring with a shape under mpirun; --threads is then for each rank.\n\n"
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
    "  --cache-type T    of K and V: f16, bf16, fp8, q8_0 or q4_0 (default: as --type)\n"
    "  --compute-type T  f32, f16 or bf16 (default: as --type)\n"
    "  --page-size N     a paged cache\n"
    "  --window N        each query sees its last N keys; implies --causal\n"
    "  --splash-window N the same as a splash mask\n"
    "  --blocks PERCENT  a layout of so many 128 x 128 blocks, and the diagonal\n"
    "  --softcap X\n"
    "  --dropout P\n"
    "  --backward        time the backward pass\n"
    "  --causal  --causal-bias  --alibi  --head-major  --batch-invariant\n";

static _Noreturn void refuse(const char *flag, const char *expected) {
    fprintf(stderr, "attnkit-bench: --%s is \"%s\"; expected %s\n", flag, optarg, expected);
    exit(2);
}

static int number_between(const char *flag, int least, int most) {
    char *end, expected[64];
    long long n = strtoll(optarg, &end, 10);
    snprintf(expected, sizeof expected, "a whole number from %d to %d", least, most);
    if (end == optarg || *end || n < least || n > most) refuse(flag, expected);
    return (int)n;
}

static int whole_number(const char *flag, int least) { return number_between(flag, least, INT32_MAX); }

static double positive_number(const char *flag) {
    char *end;
    double x = strtod(optarg, &end);
    if (*end || !(x > 0 && x < 1e30)) refuse(flag, "a positive number");
    return x;
}

static ak_type type_between(const char *flag, ak_type first, ak_type last) {
    for (ak_type type = first; type <= last; type++)
        if (!strcasecmp(optarg, type_name(type))) return type;
    refuse(flag, first == AK_F32 ? "f32, f16 or bf16" : "f16, bf16, fp8, q8_0 or q4_0");
}

static int32_t choice_of(const char *flag, const char *const *names, int32_t last, const char *expected) {
    for (int32_t choice = 0; choice <= last; choice++)
        if (!strcasecmp(optarg, names[choice])) return choice;
    refuse(flag, expected);
}

// Capital letters describe a shape.
static const struct option flags[] = {
    {"backend", 1, NULL, 'b'},
    {"device", 1, NULL, 'd'},
    {"threads", 1, NULL, 't'},
    {"products", 1, NULL, 'p'},
    {"case", 1, NULL, 'c'},
    {"longer", 1, NULL, 'g'},
    {"seconds", 1, NULL, 's'},
    {"json", 0, NULL, 'j'},
    {"list-backends", 0, NULL, 'l'},
    {"list-cases", 0, NULL, 'k'},
    {"help", 0, NULL, 'h'},
    {"batch", 1, NULL, 'B'},
    {"seq", 1, NULL, 'S'},
    {"kv-seq", 1, NULL, 'K'},
    {"heads", 1, NULL, 'H'},
    {"kv-heads", 1, NULL, 'G'},
    {"head-size", 1, NULL, 'D'},
    {"value-size", 1, NULL, 'V'},
    {"type", 1, NULL, 'T'},
    {"cache-type", 1, NULL, 'Q'},
    {"compute-type", 1, NULL, 'U'},
    {"page-size", 1, NULL, 'P'},
    {"window", 1, NULL, 'W'},
    {"splash-window", 1, NULL, 'L'},
    {"blocks", 1, NULL, 'O'},
    {"softcap", 1, NULL, 'X'},
    {"dropout", 1, NULL, 'R'},
    {"backward", 0, NULL, 'F'},
    {"causal", 0, NULL, 'C'},
    {"causal-bias", 0, NULL, 'Z'},
    {"alibi", 0, NULL, 'A'},
    {"head-major", 0, NULL, 'M'},
    {"batch-invariant", 0, NULL, 'I'},
    {0},
};

static void apply(options *o, int letter, const char *flag) {
    scenario *s = &o->shape;
    if (letter >= 'A' && letter <= 'Z') s->name = "custom";
    switch (letter) {
    case 'b': o->context.backend = choice_of(flag, backend_names, AK_BACKEND_HIP, "auto, cpu, cuda or hip"); break;
    case 'd': o->context.device = whole_number(flag, 0); break;
    case 't': o->context.threads = whole_number(flag, 1); break;
    case 'p': o->context.products = choice_of(flag, products_names, AK_PRODUCTS_LIBXSMM, "auto, own or libxsmm"); break;
    case 'c': o->filter = optarg; break;
    case 'g': o->longer = number_between(flag, 1, 10); break;
    case 's': o->seconds = positive_number(flag); break;
    case 'j': o->json = true; break;
    case 'l': o->list_backends = true; break;
    case 'k': o->list_cases = true; break;
    case 'B': s->batch = whole_number(flag, 1); break;
    case 'S': s->q_length = whole_number(flag, 1); break;
    case 'K': s->kv_length = whole_number(flag, 1); break;
    case 'H': s->q_heads = whole_number(flag, 1); break;
    case 'G': s->kv_heads = whole_number(flag, 1); break;
    case 'D': s->head_size = whole_number(flag, 1); break;
    case 'V': s->value_size = whole_number(flag, 1); break;
    case 'T': s->type = type_between(flag, AK_F32, AK_BF16); break;
    case 'Q': s->k_type = type_between(flag, AK_F16, AK_Q4_0); break;
    case 'U': s->compute_type = type_between(flag, AK_F32, AK_BF16); break;
    case 'P': s->page_size = whole_number(flag, 1); break;
    case 'W': s->features |= CAUSAL | LEFT, s->window_left = whole_number(flag, 1) - 1; break;
    case 'L': s->splash_window = whole_number(flag, 1); break;
    case 'O':
        s->q_block = s->kv_block = 128, s->block_percent = whole_number(flag, 0);
        if (s->block_percent > 100) refuse(flag, "0 to 100");
        break;
    case 'X': s->softcap = (float)positive_number(flag); break;
    case 'R': s->dropout = (float)positive_number(flag); break;
    case 'F': s->backward = true; break;
    case 'C': s->features |= CAUSAL; break;
    case 'Z': s->features |= CAUSAL_BIAS; break;
    case 'A': s->features |= ALIBI; break;
    case 'M': s->features |= HEAD_MAJOR; break;
    case 'I': s->features |= INVARIANT; break;
    case 'h': fputs(help, stdout); exit(0);
    default: fputs("Try attnkit-bench --help.\n", stderr); exit(2);
    }
}

options parse_options(int argc, char **argv) {
    options o = {.context.struct_size = sizeof o.context,
                 .longer = 1,
                 .shape = {.batch = 1, .q_length = 2048, .q_heads = 32, .head_size = 128}};
    for (int letter, index = 0; (letter = getopt_long(argc, argv, "h", flags, &index)) != -1;)
        apply(&o, letter, flags[index].name);
    if (optind < argc) {
        fprintf(stderr, "attnkit-bench: \"%s\" is no option. Try attnkit-bench --help.\n", argv[optind]);
        exit(2);
    }
    if ((o.filter || o.longer > 1) && o.shape.name) {
        fputs("attnkit-bench: --case and --longer are for the suite, so they do not go with a shape's flags.\n",
              stderr);
        exit(2);
    }
    return o;
}
