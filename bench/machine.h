// How one kind of device is timed, and what it can do at best.
#pragma once

#include <attnkit/attnkit.h>
#include <stdbool.h>
#include <stdlib.h>

enum { MIN_RUNS = 3, MAX_RUNS = 500, MAX_COLD_TENSORS = 2 };

typedef struct timed_call {
    void (*run)(const ak_context *context, const void *args, void *stream);
    const void *args;
    // Tensors of `args` that a real caller would not find in the CPU's caches, such as decode's K and V. NULL if
    // unused.
    ak_tensor *cold[MAX_COLD_TENSORS];
    // For a call that reads only part of those: makes the next one on the CPU read another part. Optional.
    void (*move_on)(const void *args);
} timed_call;

typedef struct timings {
    double budget; // in seconds
    double spent;
    int runs;
    double seconds[MAX_RUNS];
} timings;

static inline bool wants_another_run(const timings *t) {
    return t->runs < MAX_RUNS && (t->spent < t->budget || t->runs < MIN_RUNS);
}

static inline void record_run(timings *t, double seconds) {
    t->seconds[t->runs++] = seconds;
    t->spent += seconds;
}

static inline int ascending(const void *left, const void *right) {
    double x = *(const double *)left;
    double y = *(const double *)right;
    if (x == y) return 0;
    return x < y ? -1 : 1;
}

static inline double sort_and_get_median(timings *t) {
    qsort(t->seconds, (size_t)t->runs, sizeof *t->seconds, ascending);
    return t->seconds[t->runs / 2];
}

typedef struct machine {
    // Repeats the call for as long as `times` wants.
    void (*time)(const ak_context *context, const timed_call *call, timings *times);
    // What a call costs the host. NULL where the host does the work.
    double (*time_enqueueing)(const ak_context *context, const timed_call *call);
    // Both are NULL where the peaks are unknown.
    double (*peak_flops)(const ak_context *context, ak_type compute_type);
    double (*peak_read_bytes)(const ak_context *context);
} machine;

#ifdef __cplusplus
extern "C" {
#endif
machine cpu_machine(int threads);
machine cuda_machine(int device);
machine plain_machine(void);
#ifdef __cplusplus
}
#endif
