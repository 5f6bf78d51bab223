// Views of DLPack tensors. It needs dlpack/dlpack.h, 0.6 or later, and nothing more to link.
// SPDX-License-Identifier: Apache-2.0
#ifndef ATTNKIT_DLPACK_H
#define ATTNKIT_DLPACK_H

#include <attnkit/attnkit.h>
#include <dlpack/dlpack.h>
#include <stddef.h>

// The back end whose contexts can address this device's memory, or AK_BACKEND_AUTO where there is none.
static inline ak_backend ak_backend_of_dlpack(DLDevice device) {
    switch (device.device_type) {
    case kDLCPU:
    case kDLCUDAHost:
    case kDLROCMHost: return AK_BACKEND_CPU;
    case kDLCUDA:
    case kDLCUDAManaged: return AK_BACKEND_CUDA;
    case kDLROCM: return AK_BACKEND_HIP;
    default: return AK_BACKEND_AUTO;
    }
}

// AK_NONE where there is none. uint8 counts as bool, which DLPack lacked before 0.8.
static inline ak_type ak_type_of_dlpack(DLDataType type) {
    enum { BOOL_CODE = 6, FLOAT8_E4M3FN_CODE = 10 }; // older headers have no names for them
    if (type.lanes != 1) return AK_NONE;
    if (type.code == kDLFloat) return type.bits == 32 ? AK_F32 : type.bits == 16 ? AK_F16 : AK_NONE;
    if (type.code == kDLBfloat && type.bits == 16) return AK_BF16;
    if (type.code == kDLInt && type.bits == 32) return AK_I32;
    if (type.code == FLOAT8_E4M3FN_CODE && type.bits == 8) return AK_FP8_E4M3;
    return (type.code == BOOL_CODE || type.code == kDLUInt) && type.bits == 8 ? AK_BOOL : AK_NONE;
}

// Makes a view of the same memory. The result is NULL or the reason for a failure.
static inline const char *ak_tensor_from_dlpack(const DLTensor *from, ak_tensor *to) {
    if (!from || !to) return from ? "to is NULL" : "from is NULL";
    ak_type type = ak_type_of_dlpack(from->dtype);
    if (type == AK_NONE) return "dtype is none of float32, float16, bfloat16, float8_e4m3fn, int32 and bool";
    if (ak_backend_of_dlpack(from->device) == AK_BACKEND_AUTO) return "device is none of the CPU, CUDA and ROCm";
    if (from->ndim < 1 || from->ndim > AK_MAX_RANK) return "ndim is not 1 to 4";
    if (!from->shape) return "shape is NULL";
    ak_tensor view =
        ak_dense_tensor(from->data ? (char *)from->data + from->byte_offset : NULL, type, from->ndim, from->shape);
    for (int axis = 0; from->strides && axis < from->ndim; axis++) {
        int64_t stride = from->shape[axis] > 1 ? from->strides[axis] : 0;
        if (stride < 0 || stride > INT64_MAX / 4) return "strides has one that is negative or too large";
        view.stride[axis] = stride * (from->dtype.bits / 8);
    }
    *to = view;
    return NULL;
}

#endif
