// The steps that every call of the library shares.
#include "call.h"

void begin_call(call_state *call, PyObject *entry, PyObject *target) {
    call->entry = entry;
    call->target = read_target(target);
    PyObject *blank = PyTuple_GetItem(entry, ENTRY_BLANK);
    memcpy(call->bytes, PyBytes_AsString(blank), (size_t)PyBytes_Size(blank));
}

ak_status run_call(call_state *call, workspace_maker *new_workspace) {
    const ak_context *context = call->target.context;
    query_function *query = function_at(call->entry, ENTRY_QUERY).query;
    uint64_t workspace_bytes = 0;
    ak_status status = query ? query(context, call->bytes, &workspace_bytes, NULL) : AK_OK;
    if (status != AK_OK) return status;
    if (workspace_bytes && !new_workspace(call, workspace_bytes)) return AK_OUT_OF_MEMORY;

    entry_function *function = function_at(call->entry, ENTRY_FUNCTION).run;
    PyThreadState *thread = PyEval_SaveThread();
    status = function(context, call->bytes);
    PyEval_RestoreThread(thread);
    return status;
}
