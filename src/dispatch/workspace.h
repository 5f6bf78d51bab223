// The scratch of a call: the caller's own, or borrowed from the back end.
#pragma once

#include "dispatch/tensor.h"

typedef struct ak_workspace {
    void *given;
    uint64_t given_size;
    int64_t bytes;  // as the plan asks
    ak_tensor view; // for the operands
    void *borrowed;
} ak_workspace;

// With room to align whatever address the caller has.
static inline uint64_t ak_workspace_size(int64_t bytes) { return bytes ? (uint64_t)bytes + AK_WORKSPACE_ALIGNMENT : 0; }

// Checks the size, and lists the memory among the operands.
ak_status ak_list_workspace(ak_workspace *w, ak_operands *operands);
ak_status ak_open_workspace(ak_workspace *w, const ak_context *context, ak_call *call);
// Returns `status`.
ak_status ak_close_workspace(ak_workspace *w, const ak_context *context, const ak_call *call, ak_status status);

// Gives a plan to the caller of a query.
void ak_report_plan(ak_plan plan, uint64_t *workspace_size, const char **kernel);
