// Makes PyTorch tensors for the library to write.
#include "new_tensor.h"

enum { ALLOCATOR_EMPTY_STRIDED, ALLOCATOR_DTYPES }; // the members of the class in _plain.py

static int64_t value_bytes(const ak_tensor *view) {
    switch (view->type) {
    case AK_BOOL: return 1;
    case AK_F32: return 4;
    default: return 2;
    }
}

void set_dense_strides(ak_tensor *view) {
    uint64_t stride = (uint64_t)value_bytes(view); // if it wraps, PyTorch refuses the shape
    for (int axis = view->rank - 1; axis >= 0; axis--) {
        view->stride[axis] = (int64_t)stride;
        if (view->shape[axis]) stride *= (uint64_t)view->shape[axis];
    }
}

bool is_contiguous(const ak_tensor *view) {
    ak_tensor dense = *view;
    set_dense_strides(&dense);
    for (int axis = 0; axis < view->rank; axis++) {
        if (view->shape[axis] > 1 && view->stride[axis] != dense.stride[axis]) return false;
    }
    return true;
}

static PyObject *new_tuple(const int64_t *numbers, int count, int64_t unit) {
    PyObject *tuple = PyTuple_New(count);
    for (int n = 0; tuple && n < count; n++) {
        PyObject *number = PyLong_FromLongLong(numbers[n] / unit);
        if (!number) {
            Py_DecRef(tuple);
            return NULL;
        }
        PyTuple_SetItem(tuple, n, number);
    }
    return tuple;
}

PyObject *new_tensor(const call_target *target, PyObject *allocator, ak_tensor *view) {
    PyObject *shape = new_tuple(view->shape, view->rank, 1);
    PyObject *strides = shape ? new_tuple(view->stride, view->rank, value_bytes(view)) : NULL;
    PyObject *dtype = PyTuple_GetItem(PyTuple_GetItem(allocator, ALLOCATOR_DTYPES), view->type);
    PyObject *empty_strided = PyTuple_GetItem(allocator, ALLOCATOR_EMPTY_STRIDED);
    PyObject *tensor = strides ? PyObject_CallFunctionObjArgs(empty_strided, shape, strides, dtype, NULL) : NULL;
    Py_DecRef(shape);
    Py_DecRef(strides);
    dl_tensor description;
    if (!tensor || target->describe(tensor, &description) != 0) {
        Py_DecRef(tensor);
        return NULL;
    }
    view->data = description.data; // a new tensor has no byte_offset
    return tensor;
}
