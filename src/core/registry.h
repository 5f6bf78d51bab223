// The kernel registry. On each back end an operator is one ordered list of kernels, and a call goes to the first that
// the device can run and that supports the problem. `problem` always points at the struct that operators.h names.
#pragma once

#include "core/device.h"

struct ak_kernel {
    const char *name;
    uint32_t features;  // the device needs all of them
    int32_t smem_bytes; // and at least this much smem
    const void *config; // for the functions below, which the instances of a template share

    // NULL if it supports the problem, or else why not, in words that follow "because". Optional.
    const char *(*why_not)(const ak_kernel *kernel, const ak_device *device, const void *problem);
    // What this very problem needs. Optional.
    int64_t (*workspace_bytes)(const ak_kernel *kernel, const ak_device *device, const void *problem);
    ak_status (*launch)(const ak_kernel *kernel, const ak_call *call, const void *problem);
};

// The kernels that one source file compiles, the preferred first.
typedef struct ak_kernel_family {
    const ak_kernel *kernels;
    int count;
} ak_kernel_family;

// Families, the preferred first, and then NULL.
typedef const ak_kernel_family *const *ak_kernel_list;

typedef struct ak_operator {
    ak_kernel_list kernels;
    // What a query reports: enough workspace for whichever kernel is chosen. It depends on no address, and never falls
    // as the batch or a length grows. NULL where no kernel needs any.
    int64_t (*workspace_bound)(const ak_device *device, const void *problem);
} ak_operator;

// Kernel n of the list, or NULL past the last.
static inline const ak_kernel *ak_kernel_at(ak_kernel_list list, int n) {
    for (; list && *list; list++) {
        if (n < (*list)->count) return &(*list)->kernels[n];
        n -= (*list)->count;
    }
    return NULL;
}

static inline bool ak_can_run(const ak_device *device, const ak_kernel *kernel) {
    return ak_has_features(device, kernel->features) && kernel->smem_bytes <= device->smem_bytes;
}

static inline const char *ak_why_not(const ak_kernel *kernel, const ak_device *device, const void *problem) {
    return kernel->why_not ? kernel->why_not(kernel, device, problem) : NULL;
}

static inline int64_t ak_workspace_bytes(const ak_kernel *kernel, const ak_device *device, const void *problem) {
    return kernel->workspace_bytes ? kernel->workspace_bytes(kernel, device, problem) : 0;
}

// The first kernel that the device can run and that supports the problem, or NULL.
static inline const ak_kernel *ak_first_kernel(ak_kernel_list list, const ak_device *device, const void *problem) {
    for (; *list; list++) {
        for (int n = 0; n < (*list)->count; n++) {
            const ak_kernel *kernel = &(*list)->kernels[n];
            if (ak_can_run(device, kernel) && !ak_why_not(kernel, device, problem)) return kernel;
        }
    }
    return NULL;
}

// The kernel that ATTNKIT_KERNEL forces, if it is one of this list, or else NULL.
static inline const ak_kernel *ak_forced_kernel(ak_kernel_list list, const ak_device *device) {
    if (!device->forced_kernel) return NULL;
    for (int n = 0; ak_kernel_at(list, n); n++) {
        if (ak_kernel_at(list, n) == device->forced_kernel) return device->forced_kernel;
    }
    return NULL;
}
