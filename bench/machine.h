// How one kind of device is timed, and what it can do at best.
#pragma once

#include <attnkit/attnkit.h>

typedef struct machine {
    // Fills `seconds` with the times of up to `most` calls, and returns how many it made within `budget` seconds.
    int (*time)(const ak_context *context, ak_attention_args args, double budget, double *seconds, int most);
    double (*peak_flops)(const ak_context *context, ak_type compute_type);
    double (*peak_read_bytes)(const ak_context *context);
} machine;

#ifdef __cplusplus
extern "C" {
#endif
machine cpu_machine(int threads);
machine cuda_machine(int device);
#ifdef __cplusplus
}
#endif
