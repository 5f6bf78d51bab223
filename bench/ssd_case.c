#include "case.h"

#include <stdio.h>

static void print_json(const void *given) {
    const ssd_scenario *s = given;
    printf(", \"type\": \"%s\", \"batch\": %d, \"length\": %d, \"heads\": %d, \"groups\": %d, \"head_size\": %d, "
           "\"state_size\": %d",
           type_name(s->type), s->batch, s->length, s->heads, s->groups, s->head_size, s->state_size);
}

static void run(const ak_context *context, const job *j, void *stream) {
    ak_ssd_args args = *(const ak_ssd_args *)j->args;
    args.stream = stream;
    must((args.states.data ? ak_ssd_step : ak_ssd_scan)(context, &args));
}

static job prepare(const void *given, arena *memory, result *r) {
    const ssd_scenario *s = given;
    ak_ssd_args args = make_ssd_call(memory, *s, 1), *twin = arena_struct(memory, sizeof *twin);
    *twin = ssd_on_device(memory, args);
    r->kernel = "step";
    if (!(s->features & STEP)) must(ak_ssd_query(memory->context, twin, &r->workspace_bytes, &r->kernel));
    r->error = ssd_error(memory, &args, s->heads > 2 ? s->heads - 1 : 1);
    if (s->features & STEP) // the check has wiped what it compared
        for (int64_t slot = 0; slot < args.states.shape[0]; slot++)
            for (int head = 0; head < s->heads; head += s->heads > 2 ? s->heads - 1 : 1)
                fill_random(&(rng){1}, AK_F32, address_of(&args.states, slot, head, 0, 0),
                            s->head_size * s->state_size);
    return (job){run, twin, {s->features & STEP ? &twin->states : NULL}};
}

bench_case ssd_case(const ssd_scenario *s) {
    bool step = s->features & STEP;
    double values = (double)s->batch * s->heads * s->head_size * s->state_size; // a step reads and writes each
    bench_case c = {s->name,    step ? "step" : "scan",   s,          "",     4 * values * s->length,
                    8 * values, step ? AK_NONE : s->type, print_json, prepare};
    snprintf(c.shape, sizeof c.shape, "%s B%d T%d H%d/%d P%d N%d", type_name(s->type), s->batch, s->length, s->heads,
             s->groups, s->head_size, s->state_size);
    return c;
}
