// Makes PyTorch tensors for the library to write.
#ifndef ATTNKIT_NEW_TENSOR_H
#define ATTNKIT_NEW_TENSOR_H

#include "values.h"

// Views here are of a float type, or AK_BOOL for bytes.
void set_dense_strides(ak_tensor *view);
bool is_contiguous(const ak_tensor *view);

// A tensor of the view's type, shape and strides, or NULL after an exception. The view gets its address.
PyObject *new_tensor(const call_target *target, PyObject *allocator, ak_tensor *view);

#endif
