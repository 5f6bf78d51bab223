// The part of Python's stable ABI, as of 3.10, that the extension uses. Declaring it here lets a machine without
// Python's headers build the extension. tests/python/test_header.py compiles it after Python.h, which must agree.
#ifndef ATTNKIT_STABLE_ABI_H
#define ATTNKIT_STABLE_ABI_H

#include <sys/types.h>

#ifndef Py_PYTHON_H
typedef struct PyObject PyObject;
typedef struct PyThreadState PyThreadState;
typedef struct PyTypeObject PyTypeObject;
typedef ssize_t Py_ssize_t;
typedef PyObject *(*PyCFunction)(PyObject *self, PyObject *arguments);
typedef struct PyMethodDef {
    const char *ml_name;
    PyCFunction ml_meth;
    int ml_flags;
    const char *ml_doc;
} PyMethodDef;
#endif

#define METH_FASTCALL 0x0080

PyObject *Py_BuildValue(const char *format, ...);
void Py_DecRef(PyObject *object);
void Py_IncRef(PyObject *object);
int(Py_IsFalse)(PyObject *object); // Python.h has macros of these two names too
int(Py_IsNone)(PyObject *object);
char *PyByteArray_AsString(PyObject *bytes);
PyObject *PyByteArray_FromStringAndSize(const char *content, Py_ssize_t size);
Py_ssize_t PyByteArray_Size(PyObject *bytes);
char *PyBytes_AsString(PyObject *bytes);
Py_ssize_t PyBytes_Size(PyObject *bytes);
PyObject *PyCMethod_New(PyMethodDef *method, PyObject *self, PyObject *module, PyTypeObject *owner);
PyObject *PyDict_GetItem(PyObject *dict, PyObject *key);
PyObject *PyDict_New(void);
int PyDict_Next(PyObject *dict, Py_ssize_t *position, PyObject **key, PyObject **value);
int PyDict_SetItem(PyObject *dict, PyObject *key, PyObject *value);
void PyErr_Clear(void);
PyObject *PyErr_Occurred(void);
void PyEval_RestoreThread(PyThreadState *state);
PyThreadState *PyEval_SaveThread(void);
double PyFloat_AsDouble(PyObject *number);
int PyList_Append(PyObject *list, PyObject *item);
PyObject *PyList_New(Py_ssize_t size);
long long PyLong_AsLongLong(PyObject *number);
void *PyLong_AsVoidPtr(PyObject *number);
PyObject *PyLong_FromLongLong(long long number);
PyObject *PyObject_CallFunctionObjArgs(PyObject *callable, ...);
PyObject *PyObject_GetAttr(PyObject *object, PyObject *name);
PyObject *PyObject_Type(PyObject *object);
PyObject *PyTuple_GetItem(PyObject *tuple, Py_ssize_t index);
PyObject *PyTuple_New(Py_ssize_t size);
PyObject *PyTuple_Pack(Py_ssize_t size, ...);
int PyTuple_SetItem(PyObject *tuple, Py_ssize_t index, PyObject *item);

#endif
