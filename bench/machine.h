// How one kind of device is timed, and what it can do at best.
#pragma once

#include <attnkit/attnkit.h>

// A call to time. On a CPU, the calls rotate through copies of the tensors in `cold`.
typedef struct job {
    void (*run)(const ak_context *context, const struct job *job, void *stream);
    const void *args;
    ak_tensor *cold[2];
} job;

typedef struct machine {
    // Fills `seconds` with the times of up to `most` calls, and returns how many it made within `budget` seconds.
    int (*time)(const ak_context *context, job *j, double budget, double *seconds, int most);
    // What a call costs the host. NULL where the host does the work.
    double (*time_enqueueing)(const ak_context *context, const job *j);
    // NULL where they are unknown.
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
