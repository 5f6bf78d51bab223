// Any CPU: the compiler maps vectors of 4 floats onto whatever the target has.
#pragma once

#include "cpu/simd/fp8.h"

#define AK_VECTOR_ISA portable

enum { VEC_LANES = 4, VEC_REGISTERS = 16 };
typedef float vec __attribute__((vector_size(16)));
typedef int32_t vec_ints __attribute__((vector_size(16)));

AK_INLINE vec vec_splat(float x) { return (vec){x, x, x, x}; }
AK_INLINE vec vec_fma(vec a, vec b, vec c) { return a * b + c; }

AK_INLINE vec vec_max(vec a, vec b) {
    for (int i = 0; i < VEC_LANES; i++) a[i] = a[i] > b[i] ? a[i] : b[i];
    return a;
}

AK_INLINE void vec_zip(vec a, vec b, vec *low, vec *high) {
    *low = (vec){a[0], b[0], a[1], b[1]};
    *high = (vec){a[2], b[2], a[3], b[3]};
}

AK_INLINE vec vec_add_pairs(vec a, vec b) { return (vec){a[0], a[2], b[0], b[2]} + (vec){a[1], a[3], b[1], b[3]}; }

AK_INLINE uint32_t vec_lane_bits(vec_ints mask) {
    vec_ints bits = mask & (vec_ints){1, 2, 4, 8};
    return (uint32_t)(bits[0] | bits[1] | bits[2] | bits[3]);
}

AK_INLINE vec_ints vec_load_i8(const void *from) {
    const int8_t *bytes = from;
    return (vec_ints){bytes[0], bytes[1], bytes[2], bytes[3]};
}

AK_INLINE vec_ints vec_look_up_i8(const void *table, vec_ints i) {
    const int8_t *bytes = table;
    return (vec_ints){bytes[i[0]], bytes[i[1]], bytes[i[2]], bytes[i[3]]};
}

AK_INLINE vec vec_load_as(int32_t type, const void *from) {
    return (vec){ak_read(type, from, 0), ak_read(type, from, 1), ak_read(type, from, 2), ak_read(type, from, 3)};
}

AK_INLINE vec vec_splat_f16(const void *from) { return vec_splat(ak_read(AK_F16, from, 0)); }
AK_INLINE vec vec_load_fp8(const void *from) { return vec_load_as(AK_FP8_E4M3, from); }
AK_INLINE vec vec_load_f16(const void *from) { return vec_load_as(AK_F16, from); }
AK_INLINE vec vec_load_bf16(const void *from) { return vec_load_as(AK_BF16, from); }

AK_INLINE void vec_load_fp8_pair(const void *from, vec pair[2]) {
    for (int i = 0; i < 2; i++) pair[i] = vec_load_fp8((const char *)from + i * VEC_LANES) / (float)FP8_RESCALE;
}

AK_INLINE void vec_store_f16(void *to, vec x) {
    for (int i = 0; i < VEC_LANES; i++) ak_write(AK_F16, to, i, x[i]);
}
