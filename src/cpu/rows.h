// Rows of any type, to and from floats.
#pragma once

#include "cpu/vec.h"

// Values `index` onwards of a row. With a constant type this is one or two instructions for the float types.
AK_INLINE vec load_values(int32_t type, const char *row, int index) {
    switch (type) {
    case AK_F32: return vec_load(row + 4 * index);
    case AK_F16: return vec_load_f16(row + 2 * index);
    case AK_BF16: return vec_load_bf16(row + 2 * index);
    default: {
        vec x;
        for (int i = 0; i < VEC_LANES; i++) x[i] = ak_read(type, row, index + i);
        return x;
    }
    }
}

AK_INLINE void read_row_as(int32_t type, float *to, const char *row, int count) {
    int i = 0;
    for (; i + VEC_LANES <= count; i += VEC_LANES) vec_store(to + i, load_values(type, row, i));
    for (; i < count; i++) to[i] = ak_read(type, row, i);
}

static inline void read_row(int32_t type, float *to, const char *row, int count) {
    switch (type) {
    case AK_F32: read_row_as(AK_F32, to, row, count); break;
    case AK_F16: read_row_as(AK_F16, to, row, count); break;
    case AK_BF16: read_row_as(AK_BF16, to, row, count); break;
    case AK_FP8_E4M3: read_row_as(AK_FP8_E4M3, to, row, count); break;
    case AK_Q8_0: read_row_as(AK_Q8_0, to, row, count); break;
    default: read_row_as(AK_Q4_0, to, row, count); break;
    }
}

// Stores factor * from. A factor of 0 gives zeros even from NaN.
static inline void write_row(int32_t type, char *restrict row, const float *restrict from, int count, float factor) {
    if (factor == 0) {
        memset(row, 0, (size_t)ak_row_bytes(type, count));
    } else if (type == AK_F32) {
        for (int i = 0; i < count; i++) ak_write(AK_F32, row, i, from[i] * factor);
    } else if (type == AK_BF16) {
        for (int i = 0; i < count; i++) ak_write(AK_BF16, row, i, from[i] * factor);
    } else {
        int i = 0;
        for (; i + VEC_LANES <= count; i += VEC_LANES) vec_store_f16(row + 2 * i, vec_load(from + i) * factor);
        for (; i < count; i++) ak_write(AK_F16, row, i, from[i] * factor);
    }
}
