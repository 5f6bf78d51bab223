// Packs a dict of arguments into a struct, and calls the library with it.
//
// It knows no operator and no option. attnkit/_launch.py describes each struct. Numbers and ordinary PyTorch tensors
// are stored by values.c; any other value goes to its field's Python function, which returns the field's bytes or
// raises.
#include "call.h"

typedef struct general_call {
    call_state base;
    PyObject *arguments;
    PyObject *owners; // a list of what the struct points to, beyond the arguments; NULL while there is nothing
} general_call;

// Releases `result`, which is (bytes, the owner of what they point to), or NULL after an exception.
static bool take_bytes(general_call *call, PyObject *result, int64_t offset) {
    if (!result) return false;
    if (!call->owners) call->owners = PyList_New(0);
    bool is_kept = call->owners && PyList_Append(call->owners, result) == 0;
    PyObject *bytes = PyTuple_GetItem(result, 0);
    if (is_kept) memcpy(call->base.bytes + offset, PyBytes_AsString(bytes), (size_t)PyBytes_Size(bytes));
    Py_DecRef(result);
    return is_kept;
}

static bool store_field(general_call *call, PyObject *field, PyObject *value) {
    field_place place = place_of(field);
    bool has_stated_type = PyDict_GetItem(call->arguments, PyTuple_GetItem(field, FIELD_TYPE_OPTION)) != NULL;
    if (store_value(&call->base.target, call->base.bytes, &place, value) && !has_stated_type) return true;
    PyObject *to_bytes = PyTuple_GetItem(field, FIELD_TO_BYTES);
    return take_bytes(call, PyObject_CallFunctionObjArgs(to_bytes, call->arguments, NULL), place.offset);
}

static bool store_fields(general_call *call) {
    Py_ssize_t position = 0;
    PyObject *name;
    PyObject *value;
    while (PyDict_Next(call->arguments, &position, &name, &value)) {
        PyObject *field = field_named(&call->base, name);
        if (field && !store_field(call, field, value)) return false;
    }
    return true;
}

static bool new_workspace(call_state *base, uint64_t bytes) {
    general_call *call = (general_call *)base;
    PyObject *size = PyLong_FromLongLong((long long)bytes);
    if (!size) return false;
    PyObject *make = PyTuple_GetItem(base->entry, ENTRY_NEW_WORKSPACE);
    PyObject *workspace = PyObject_CallFunctionObjArgs(make, call->arguments, size, NULL);
    Py_DecRef(size);
    return take_bytes(call, workspace, integer_at(base->entry, ENTRY_WORKSPACE_OFFSET));
}

// launch(entry, target, arguments) returns the ak_status. After an exception, the entry's function was not called.
static PyObject *launch(PyObject *self, PyObject *const *parameters, Py_ssize_t count) {
    general_call call;
    begin_call(&call.base, parameters[0], parameters[1]);
    call.arguments = parameters[2];
    call.owners = NULL;
    ak_status status = store_fields(&call) ? run_call(&call.base, new_workspace) : AK_INVALID;
    Py_DecRef(call.owners);
    return PyErr_Occurred() ? NULL : PyLong_FromLongLong(status);
}

EXPORT_FUNCTION(launch)
