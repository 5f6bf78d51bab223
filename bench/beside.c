// attnkit-bench-beside: times one shape on a CUDA GPU, in turns alone and beside a kernel that waits on some SMs.
#include "ops/attention.h"
#include "options.h"
#include "waiting_kernel.h"

#include "harness/os.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { WAITING_BLOCKS = 8, ROUNDS = 7 };

// Short turns with pauses between them stay under the GPU's power limit, which would slow the later ones down.
static const double TURN_SECONDS = 0.01;
static const double PAUSE_SECONDS = 0.05;

// One way to make the call.
typedef struct setting {
    const char *label;
    const char *json_key;
    bool has_waiting_kernel;
    bool polls_host;
    int sm_margin;
    ak_context *context;
    arena memory;
    timed_call call;
    double slowdown; // in its worst round
} setting;

static _Noreturn void quit(int status, const char *message) {
    fprintf(stderr, "attnkit-bench-beside: %s\n", message);
    exit(status);
}

// Makes the setting's tensors, and checks a call on them in that setting.
static void prepare(setting *s, const options *o) {
    ak_context_args context_args = o->context;
    context_args.sm_margin = s->sm_margin;
    must(ak_context_create(&context_args, &s->context));
    s->memory = (arena){.context = s->context, .guard_front = true};

    bench_case c = attention_case(&o->shape);
    result r = {0};
    c.prepare(c.scenario, &s->memory, &r); // loading a kernel may wait for all others, so it first runs alone
    arena_free(&s->memory);
    if (s->has_waiting_kernel) start_waiting_kernel(WAITING_BLOCKS, s->polls_host);
    s->call = c.prepare(c.scenario, &s->memory, &r);
    if (s->has_waiting_kernel) stop_waiting_kernel();
    if (!(r.error <= 1)) quit(EXIT_FAILURE, "the result is wrong");
}

// Returns the median seconds of a call.
static double take_turn(const machine *gpu, const setting *s) {
    if (s->has_waiting_kernel) start_waiting_kernel(WAITING_BLOCKS, s->polls_host);
    double end_of_pause = seconds_now() + PAUSE_SECONDS;
    while (seconds_now() < end_of_pause) {
    }
    timings times = {.budget = TURN_SECONDS};
    gpu->time(s->context, &s->call, &times);
    if (s->has_waiting_kernel) stop_waiting_kernel();
    return sort_and_get_median(&times);
}

int main(int argc, char **argv) {
    options o = parse_options(argc, argv);
    if (!o.shape.name || o.shape.backward) quit(EXIT_USAGE, "give the shape of a forward call, as with --seq");
    if (!o.shape.type) o.shape.type = default_type(AK_BACKEND_CUDA);
    o.context.backend = AK_BACKEND_CUDA;

    setting alone = {0};
    setting beside[] = {
        {.label = "beside the waiting kernel", .json_key = "slowdown", .has_waiting_kernel = true},
        {.label = "with sm_margin",
         .json_key = "slowdown_with_margin",
         .has_waiting_kernel = true,
         .sm_margin = WAITING_BLOCKS},
        {.label = "with no margin, if it polls the host's memory",
         .json_key = "slowdown_polling_host",
         .has_waiting_kernel = true,
         .polls_host = true},
    };
    prepare(&alone, &o);
    machine gpu = cuda_machine(o.context.device);
    for (size_t n = 0; n < COUNT(beside); n++) prepare(&beside[n], &o);

    timings times_alone = {0};
    for (int round = 0; round < ROUNDS; round++) {
        double seconds_alone = take_turn(&gpu, &alone);
        record_run(&times_alone, seconds_alone);
        for (size_t n = 0; n < COUNT(beside); n++) {
            beside[n].slowdown = fmax(beside[n].slowdown, take_turn(&gpu, &beside[n]) / seconds_alone);
        }
    }

    printf(o.json ? "{\"alone_ms\": %.4g" : "alone %.4g ms", sort_and_get_median(&times_alone) * 1e3);
    for (size_t n = 0; n < COUNT(beside); n++) {
        const setting *s = &beside[n];
        printf(o.json ? ", \"%s\": %.3f" : "; %s %.3f times that", o.json ? s->json_key : s->label, s->slowdown);
    }
    puts(o.json ? "}" : "");
    return EXIT_SUCCESS;
}
