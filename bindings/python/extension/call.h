// One call of the library, as launch.c and plain.c both make it: fill the structs, ask for the workspace, and run.
#ifndef ATTNKIT_CALL_H
#define ATTNKIT_CALL_H

#include "values.h"

enum { MAX_STRUCT_BYTES = 8192 };

// The members of the classes in _launch.py.
enum { FIELD_PLACE, FIELD_TO_BYTES, FIELD_TYPE_OPTION };
enum { ENTRY_FIELDS, ENTRY_BLANK, ENTRY_FUNCTION, ENTRY_QUERY, ENTRY_WORKSPACE_OFFSET, ENTRY_NEW_WORKSPACE };

// Each file's own call begins with this.
typedef struct call_state {
    PyObject *entry;
    call_target target;
    _Alignas(uint64_t) char bytes[MAX_STRUCT_BYTES]; // the function's struct, and then those that it points to
} call_state;

// Makes a workspace, and sets its fields. False after an exception.
typedef bool workspace_maker(call_state *call, uint64_t bytes);

void begin_call(call_state *call, PyObject *entry, PyObject *target);

// A Field, or NULL for an argument that has none.
static inline PyObject *field_named(const call_state *call, PyObject *name) {
    return PyDict_GetItem(PyTuple_GetItem(call->entry, ENTRY_FIELDS), name);
}

static inline field_place place_of(PyObject *field) { return read_place(PyTuple_GetItem(field, FIELD_PLACE)); }

// AK_OUT_OF_MEMORY comes with an exception if `new_workspace` failed.
ak_status run_call(call_state *call, workspace_maker *new_workspace);

// Exports ak_python_NAME, which returns the C function NAME as a Python one. Python calls it through ctypes, since a
// module's definition would need the layout of PyObject.
#define EXPORT_FUNCTION(name)                                                                                          \
    AK_API PyObject *ak_python_##name(void) {                                                                          \
        static PyMethodDef method = {#name, (PyCFunction)(void (*)(void))(name), METH_FASTCALL, NULL};                 \
        return PyCMethod_New(&method, NULL, NULL, NULL);                                                               \
    }

#endif
