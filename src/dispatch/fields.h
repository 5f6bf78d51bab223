// Shorthand for checking the fields of an argument struct.
#pragma once

#include "dispatch/status.h"
#include "dispatch/structs.h"
#include "dispatch/tensor.h"

// These expect `args` and `operands` in scope, and take the field's name for the message from its spelling.
#define CHECK(field, types, shape, flags) AK_TRY(ak_check_tensor(operands, #field, &args->field, types, shape, flags))
#define TABLE(view, field, type, shape, flags)                                                                         \
    do {                                                                                                               \
        CHECK(field, AK_ONLY(type), shape, flags);                                                                     \
        (view) = ak_table_of(&args->field);                                                                            \
    } while (0)

static inline ak_shape shape_1d(int64_t extent) { return (ak_shape){1, {extent}}; }

static inline ak_shape extended(ak_shape shape, int64_t extent) {
    shape.extent[shape.rank++] = extent;
    return shape;
}

static inline ak_shape any_tokens(bool packed) { return (ak_shape){packed ? 1 : 2, {AK_ANY, AK_ANY}}; }

static inline ak_shape leading_axes(const ak_tensor *rows) {
    return (ak_shape){rows->rank - 2, {rows->shape[0], rows->shape[1]}};
}

// Rows of any heads and size.
static inline ak_shape any_rows(bool packed) { return extended(extended(any_tokens(packed), AK_ANY), AK_ANY); }

static inline int32_t last_extent(const ak_tensor *t) { return (int32_t)t->shape[t->rank - 1]; }
static inline int32_t head_count(const ak_tensor *rows) { return (int32_t)rows->shape[rows->rank - 2]; }
static inline int32_t token_count(const ak_tensor *rows) { return (int32_t)rows->shape[rows->rank - 3]; }
static inline int32_t batch_count(const ak_tensor *rows) { return rows->rank == 3 ? 1 : (int32_t)rows->shape[0]; }
