// Converts rows of any float or cache type to floats, and floats back to rows.
#pragma once

#include "cpu/simd/row_functions.h"
#include "cpu/simd/vec.h"

#include <assert.h>

// ---- Whole rows. simd/rows.c compiles these once for each ISA ----

#define read_row AK_FOR_ISA(ak_read_row)
#define write_row AK_FOR_ISA(ak_write_row)
#define read_rows AK_FOR_ISA(ak_read_rows)
#define write_rows AK_FOR_ISA(ak_write_rows)
#define accumulate_row AK_FOR_ISA(ak_accumulate_row)

// to = row
void read_row(int32_t type, float *to, const char *row, int count);
// row = factor * from, for f32, f16 or bf16. A factor of 0 gives zeros even from NaN.
void write_row(int32_t type, char *restrict row, const float *restrict from, int count, float factor);
// The same for several short rows, in one call. The stride of the floats is in floats, and that of the rows in bytes.
void read_rows(int32_t type, float *to, int to_stride, const char *rows, int64_t row_stride, int row_count, int count);
void write_rows(int32_t type, char *rows, int64_t row_stride, const float *from, int from_stride, int row_count,
                int count);
// sums += factor * row
void accumulate_row(float *sums, float factor, int32_t type, const char *row, int count);

extern const ak_row_functions AK_FOR_ISA(ak_rows);

// ---- One vector of a row. `type` should be a constant, and `index` is a multiple of VEC_LANES ----

// 16 in the lanes of those values of a q5_0 or q5_1 block, from value i on, whose fifth bit is set.
AK_INLINE vec_ints load_fifth_bits(int32_t type, const char *block, unsigned i) {
    uint32_t bits;
    memcpy(&bits, block + ak_fifth_bits_offset(type), sizeof bits);
    vec_bits lane_bits;
    unrolled_for (unsigned lane = 0; lane < VEC_LANES; lane++) lane_bits[lane] = 1u << lane;
    return ((lane_bits & bits >> i) != 0) & 16;
}

// The multiples of a block's scale, from value i on. core/convert.h gives the layouts.
AK_INLINE vec_ints load_steps(int32_t type, const char *block, unsigned i) {
    const char *bytes = block + ak_codes_offset(type);
    if (type == AK_Q8_0) return vec_load_i8(bytes + i);
    int nibble_shift = i < AK_NIBBLE_BYTES ? 0 : 4;
    vec_ints codes = vec_load_i8(bytes + i % AK_NIBBLE_BYTES) >> nibble_shift & 15;
    if (type == AK_IQ4_NL) return vec_look_up_i8(ak_iq4_nl_levels(), codes);
    if (ak_has_fifth_bits(type)) codes |= load_fifth_bits(type, block, i);
    return ak_has_minimum(type) ? codes : codes - ak_zero_code(type);
}

AK_INLINE vec load_quantised(int32_t type, const char *row, unsigned index) {
    const char *block = row + (size_t)(index / AK_QUANT_BLOCK) * (size_t)ak_block_bytes(type);
    vec steps = __builtin_convertvector(load_steps(type, block, index % AK_QUANT_BLOCK), vec);
    vec scale = vec_splat_f16(block);
    return ak_has_minimum(type) ? vec_fma(steps, scale, vec_splat_f16(block + AK_QUANT_SCALE_BYTES)) : steps * scale;
}

// Values `index` onwards.
AK_INLINE vec load_values(int32_t type, const char *row, int index) {
    switch ((ak_type)type) {
    case AK_F32: return vec_load((const float *)row + index);
    case AK_F16: return vec_load_f16((const uint16_t *)row + index);
    case AK_BF16: return vec_load_bf16((const uint16_t *)row + index);
    case AK_FP8_E4M3: return vec_load_fp8(row + index);
    case AK_Q8_0:
    case AK_Q4_0:
    case AK_Q4_1:
    case AK_Q5_0:
    case AK_Q5_1:
    case AK_IQ4_NL: return load_quantised(type, row, (unsigned)index);
    case AK_NONE:
    case AK_I32:
    case AK_BOOL:
    case AK_INT8: break;
    }
    return vec_splat(NAN);
}

// The cases of a switch that call function(type, ...) for each type of ggml's blocks.
#define BLOCK_TYPE_CASES(function, ...)                                                                                \
    case AK_Q8_0: function(AK_Q8_0, __VA_ARGS__); break;                                                               \
    case AK_Q4_0: function(AK_Q4_0, __VA_ARGS__); break;                                                               \
    case AK_Q4_1: function(AK_Q4_1, __VA_ARGS__); break;                                                               \
    case AK_Q5_0: function(AK_Q5_0, __VA_ARGS__); break;                                                               \
    case AK_Q5_1: function(AK_Q5_1, __VA_ARGS__); break;                                                               \
    case AK_IQ4_NL: function(AK_IQ4_NL, __VA_ARGS__); break;

// Calls function(type, ...) with the type as a constant, so that each type gets a loop of its own.
// clang-format off
#define WITH_CONSTANT_TYPE(type, function, ...)                                                                        \
    switch ((ak_type)(type)) {                                                                                         \
    case AK_F32: function(AK_F32, __VA_ARGS__); break;                                                                 \
    case AK_F16: function(AK_F16, __VA_ARGS__); break;                                                                 \
    case AK_BF16: function(AK_BF16, __VA_ARGS__); break;                                                               \
    case AK_FP8_E4M3: function(AK_FP8_E4M3, __VA_ARGS__); break;                                                       \
    BLOCK_TYPE_CASES(function, __VA_ARGS__)                                                                            \
    case AK_INT8:                                                                                                      \
    case AK_NONE:                                                                                                      \
    case AK_I32:                                                                                                       \
    case AK_BOOL: __builtin_trap(); /* dispatch lets no such row through */                                            \
    }
// clang-format on
