// The attention entry points: check, plan, find a workspace, run.
#include "dispatch/attention_args.h"
#include "dispatch/indices.h"
#include "dispatch/status.h"

typedef struct request {
    const ak_context *context;
    ak_attention_args args;
    ak_operands operands;
    ak_attention problem;
    ak_plan plan;
} request;

static bool has_no_rows(const ak_attention *p) { return !p->batch || !p->q_heads || !p->queries.max_length; }

static ak_status prepare(request *r, const ak_context *context, const ak_attention_args *args) {
    AK_TRY(ak_resolve_context(&context));
    r->context = context;
    AK_TRY(ak_read_args(&r->args, sizeof r->args, args));
    AK_TRY(ak_make_attention(&r->args, &r->operands, &r->problem));
    r->plan =
        has_no_rows(&r->problem) ? (ak_plan){"none", 0} : context->table->plan_attention(&context->device, &r->problem);
    return AK_OK;
}

// With room to align whatever address the caller has.
static uint64_t workspace_needed(const request *r) {
    return r->plan.workspace_bytes ? (uint64_t)r->plan.workspace_bytes + AK_WORKSPACE_ALIGNMENT : 0;
}

static ak_status check_memory(request *r) {
    ak_tensor workspace = {.data = r->args.workspace};
    uint64_t needed = workspace_needed(r);
    if (workspace.data && needed) {
        AK_REQUIRE(r->args.workspace_size >= needed, "workspace_size is %" PRIu64 "; this call needs %" PRIu64,
                   r->args.workspace_size, needed);
        r->operands.list[r->operands.count++] =
            (struct ak_operand){"workspace", &workspace, (int64_t)needed, .output = true, .gapless = true};
    }
    AK_TRY(ak_check_memory(r->context, &r->operands));
    AK_CHECK_INDICES(r->context, &r->operands, r->args.stream, ak_check_attention_indices, r->problem);
    return AK_OK;
}

static ak_status run(const request *r) {
    const ak_backend_table *table = r->context->table;
    ak_call call = ak_call_on(r->context, r->args.stream);
    void *memory = r->args.workspace;
    bool borrows = !memory && r->plan.workspace_bytes;
    if (borrows) AK_TRY(table->allocate(&call, workspace_needed(r), true, &memory));
    if (memory) call.workspace = (char *)memory + -(uintptr_t)memory % AK_WORKSPACE_ALIGNMENT;
    ak_status status = table->attention(&call, &r->problem);
    if (borrows) table->release(&call, memory, true);
    return status;
}

ak_status ak_flash_attention(const ak_context *context, const ak_attention_args *args) {
    request r;
    AK_TRY(prepare(&r, context, args));
    AK_TRY(check_memory(&r));
    return has_no_rows(&r.problem) ? AK_OK : run(&r);
}

ak_status ak_attention_query(const ak_context *context, const ak_attention_args *args, uint64_t *workspace_size,
                             const char **kernel) {
    request r;
    AK_TRY(prepare(&r, context, args));
    if (workspace_size) *workspace_size = workspace_needed(&r);
    if (kernel) *kernel = r.plan.kernel;
    return AK_OK;
}
