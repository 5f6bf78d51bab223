// One row of the bench, of whatever operation.
#pragma once

#include "harness/scenario.h"
#include "harness/ssd.h"
#include "machine.h"

typedef struct result {
    const char *kernel;
    double error; // as a share of what is allowed; above 1 the case is wrong, and is not timed
    int runs;
    double median_seconds, best_seconds;
    double host_seconds; // of a GPU call
    double limit;        // in FLOP/s, or in bytes a second
    uint64_t workspace_bytes;
} result;

typedef struct bench_case {
    const char *name, *operation;
    const void *scenario;
    char shape[96];
    double flops, bytes;
    ak_type limited_by; // the products' type, or AK_NONE for memory
    // Prints the scenario as more members of a JSON object.
    void (*print_json)(const void *scenario);
    // Makes random tensors and checks a call on them. Fills in the result's kernel, error and workspace.
    job (*prepare)(const void *scenario, arena *memory, result *r);
} bench_case;

bench_case attention_case(const scenario *s);
bench_case ssd_case(const ssd_scenario *s);

static inline const char *json_flag(bool x) { return x ? "true" : "false"; }
