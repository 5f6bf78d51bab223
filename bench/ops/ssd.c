// The bench's cases of the SSD scan, its backward pass and the step, with Mamba-2's sizes.
#include "harness/ssd.h"
#include "case.h"

#include <stdio.h>

#define SIZED_CASE(title, t, b, tokens, h, g, more, n, state_t)                                                        \
    {.name = (title),                                                                                                  \
     .type = (t),                                                                                                      \
     .batch = (b),                                                                                                     \
     .length = (tokens),                                                                                               \
     .heads = (h),                                                                                                     \
     .groups = (g),                                                                                                    \
     .head_size = 64,                                                                                                  \
     .state_size = (n),                                                                                                \
     .state_type = (state_t),                                                                                          \
     .features = SKIP | SOFTPLUS | (more)}
#define CASE(...) SIZED_CASE(__VA_ARGS__, 128, AK_F32)

static const ssd_scenario cpu_suite[] = {
    // name, type, batch, tokens, heads, groups, more features
    CASE("ssd-2k", AK_F32, 1, 2048, 32, 1, 0),
    CASE("ssd-2k-bf16", AK_BF16, 1, 2048, 32, 1, 0),
    CASE("ssd-backward", AK_F32, 1, 2048, 32, 8, SSD_BACKWARD),
    CASE("ssd-step", AK_F32, 16, 1, 128, 8, STEP),
    CASE("ssd-step-4-tokens", AK_F32, 16, 4, 128, 8, STEP),
    CASE("ssd-step-two-pools", AK_F32, 1, 1, 48, 1, STEP | TWO_POOLS),
    {0},
};

static const ssd_scenario gpu_suite[] = {
    CASE("ssd-4k", AK_BF16, 4, 4096, 128, 8, 0),
    CASE("ssd-2k", AK_BF16, 1, 2048, 80, 1, 0),
    CASE("ssd-long", AK_BF16, 1, 65536, 8, 1, 0),
    CASE("ssd-gate", AK_BF16, 4, 4096, 128, 8, GATE),
    CASE("ssd-short", AK_BF16, 128, 128, 128, 8, 0),
    CASE("ssd-f32", AK_F32, 4, 4096, 128, 8, 0),
    CASE("ssd-backward", AK_BF16, 4, 4096, 128, 8, SSD_BACKWARD),
    CASE("ssd-step", AK_BF16, 128, 1, 128, 8, STEP),
    CASE("ssd-step-4-tokens", AK_BF16, 128, 4, 128, 8, STEP),
    // and then the state's size and type
    SIZED_CASE("ssd-n16", AK_BF16, 4, 4096, 128, 8, 0, 16, AK_F32),
    SIZED_CASE("ssd-step-bf16", AK_BF16, 128, 1, 128, 8, STEP, 128, AK_BF16),
    SIZED_CASE("ssd-step-n16", AK_BF16, 1024, 1, 128, 8, STEP, 16, AK_F32),
    {0},
};

static void print_json(const void *given) {
    const ssd_scenario *s = given;
    printf(", \"type\": \"%s\", \"batch\": %d, \"length\": %d, \"heads\": %d, \"groups\": %d, \"head_size\": %d, "
           "\"state_size\": %d",
           type_name(s->type), s->batch, s->length, s->heads, s->groups, s->head_size, s->state_size);
    printf(", \"state_type\": \"%s\", \"gate\": %s", type_name(s->state_type), json_flag(s->features & GATE));
    printf(", \"two_pools\": %s", json_flag(s->features & TWO_POOLS));
}

static void run_scan(const ak_context *context, const void *given, void *stream) {
    ak_ssd_args args = *(const ak_ssd_args *)given;
    args.stream = stream;
    must(ak_ssd_scan(context, &args));
}

static void run_step(const ak_context *context, const void *given, void *stream) {
    ak_ssd_args args = *(const ak_ssd_args *)given;
    args.stream = stream;
    must(ak_ssd_step(context, &args));
}

static void run_backward(const ak_context *context, const void *given, void *stream) {
    ak_ssd_args args = *(const ak_ssd_args *)given;
    args.stream = stream;
    must(ak_ssd_scan_backward(context, &args));
}

// It checks the first group. The workspace is borrowed, since the arena would keep a copy of it on the host.
static timed_call prepare_backward(const void *given, arena *memory, result *r) {
    const ssd_scenario *s = given;
    ak_ssd_args args = make_ssd_call(memory, *s, 1);
    add_ssd_gradients(memory, &args, 1);
    ak_ssd_args *device_args = arena_struct(memory, sizeof *device_args);
    *device_args = ssd_backward_on_device(memory, args);
    must(ak_ssd_scan_backward_query(memory->context, device_args, &r->workspace_bytes, &r->kernel));
    must(ON_DEVICE(memory, ak_ssd_scan_backward(memory->context, device_args)));
    r->error = ssd_gradient_error(memory, &args, s->groups);
    return (timed_call){.run = run_backward, .args = device_args};
}

// The check wipes the states that it compares, and the timed steps should not start from NaN.
static void refill_states(const ssd_scenario *s, const ak_tensor *states, int head_stride) {
    for (int64_t slot = 0; slot < states->shape[0]; slot++) {
        for (int head = 0; head < s->heads; head += head_stride) {
            fill_random(&(rng){1}, s->state_type, address_of(states, slot, head, 0, 0), s->head_size * s->state_size);
        }
    }
}

static timed_call prepare(const void *given, arena *memory, result *r) {
    const ssd_scenario *s = given;
    ak_ssd_args args = make_ssd_call(memory, *s, 1);
    ak_ssd_args *device_args = arena_struct(memory, sizeof *device_args);
    *device_args = ssd_on_device(memory, args);
    int head_stride = s->heads > 2 ? s->heads - 1 : 1; // so the first head and the last are checked
    bool is_step = s->features & STEP;
    ak_tensor before = ssd_states_before(memory, &args);
    must(ON_DEVICE(memory, (is_step ? ak_ssd_step : ak_ssd_scan)(memory->context, device_args)));
    r->error = ssd_result_error(memory, &args, is_step, before, head_stride);

    timed_call call = {.run = is_step ? run_step : run_scan, .args = device_args};
    if (is_step) {
        r->kernel = "step";
        if (s->features & TWO_POOLS) {
            call.cold[0] = &device_args->initial_states;
        } else {
            refill_states(s, &args.states, head_stride);
            call.cold[0] = &device_args->states;
        }
    } else {
        must(ak_ssd_query(memory->context, device_args, &r->workspace_bytes, &r->kernel));
    }
    return call;
}

static bench_case ssd_case(const ssd_scenario *s) {
    bool is_step = s->features & STEP;
    double state_values = (double)s->batch * s->heads * s->head_size * s->state_size;
    bench_case c = {
        .name = s->name,
        .operation = is_step ? "step" : "scan",
        .scenario = s,
        .flops = 4 * state_values * s->length, // a multiply-add to update each value, and one to read it out
        .bytes = 2 * (double)bytes_of(s->state_type, 1) * state_values, // a step reads and writes each
        .is_memory_bound = is_step,
        .compute_type = s->type,
        .print_json = print_json,
        .prepare = prepare,
    };
    if (s->features & SSD_BACKWARD) {
        c.operation = "scan-backward";
        c.flops *= 2; // each product has two gradients
        c.prepare = prepare_backward;
    }
    snprintf(c.shape, sizeof c.shape, "%s B%d T%d H%d/%d P%d N%d", type_name(s->type), s->batch, s->length, s->heads,
             s->groups, s->head_size, s->state_size);
    return c;
}

int list_ssd_suite(ak_backend backend, int longer, bench_case *cases) {
    static ssd_scenario scaled[MAX_CASES];
    int count = 0;
    for (const ssd_scenario *s = backend == AK_BACKEND_CPU ? cpu_suite : gpu_suite; s->name; s++) {
        scaled[count] = *s;
        if (s->features & STEP) {
            scaled[count].batch *= longer;
        } else {
            scaled[count].length *= longer;
        }
        cases[count] = ssd_case(&scaled[count]);
        count++;
    }
    return count;
}
