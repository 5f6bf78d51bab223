// The bench's output, as a table or as JSON.
#pragma once

#include "harness/scenario.h"

typedef struct result {
    const char *kernel;
    double error; // as a share of what is allowed; above 1 the case is wrong, and is not timed
    int runs;
    double median_seconds, best_seconds;
    double host_seconds; // of a GPU call
    double limit;        // in FLOP/s, or in bytes a second for decode
    uint64_t workspace_bytes;
} result;

void begin_report(bool json, const char *device);
// Without a result, it lists the case alone.
void report_case(const scenario *s, const result *r);
void end_report(void);

void report_backends(bool json, ak_context_args args);
