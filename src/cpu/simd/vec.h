// The vector type and operations that the kernels are written in.
//
// A file that includes this is compiled once for each ISA, with AK_ISA and AK_ISA_NAME set to the ISA's name, and
// AK_ISA_HEADER to its header in this folder. That header defines:
//
//   vec, vec_ints              VEC_LANES floats or int32_ts, with C's arithmetic operators
//   AK_VECTOR_ISA              the ISA's name, or that of the vector ISA which it extends
//   VEC_REGISTERS              how many vector registers there are
//   vec_splat(x)               x in every lane
//   vec_fma(a, b, c)           a * b + c
//   vec_max(a, b)              the maximum, or b where either is NaN
//   vec_add_pairs(a, b)        a0 + a1, a2 + a3, ... b0 + b1, b2 + b3, ...
//   vec_zip(a, b, low, high)   a0, b0, a1, b1, ... in two vectors
//   vec_lane_bits(mask)        bit i for lane i of a comparison's result
//   vec_load_f16(from)         loads and widens to floats, as do vec_load_bf16 and vec_load_fp8
//   vec_load_fp8_pair(from, x) two vectors of fp8, divided by FP8_RESCALE, which is cheaper
//   vec_splat_f16(from)        one f16 in every lane
//   vec_load_i8(from)          loads signed bytes, and widens them to a vec_ints
//   vec_look_up_i8(table, i)   table[i] in each lane, for a table of 16 signed bytes
//   vec_store_f16(to, x)       rounds to nearest, and stores
#pragma once

#include "core/convert.h"

#include AK_ISA_HEADER

// name_<isa>
#define AK_FOR_ISA(name) AK_PASTE(name, AK_ISA)
#define AK_FOR_VECTOR_ISA(name) AK_PASTE(name, AK_VECTOR_ISA)
#define AK_PASTE(a, b) AK_PASTE_EXPANDED(a, b)
#define AK_PASTE_EXPANDED(a, b) a##_##b

typedef uint32_t vec_bits __attribute__((vector_size(sizeof(vec))));

// Loads and stores need no alignment.
AK_INLINE vec vec_load(const void *from) {
    vec x;
    memcpy(&x, from, sizeof x);
    return x;
}

AK_INLINE void vec_store(void *to, vec x) { memcpy(to, &x, sizeof x); }

AK_INLINE int round_up_to_lanes(int size) { return (int)ak_round_up(size, VEC_LANES); }

// `mask` is the result of a comparison, with all or none of each lane's bits set.
AK_INLINE vec vec_select(vec_ints mask, vec if_set, vec if_clear) {
    return (vec)((mask & (vec_ints)if_set) | (~mask & (vec_ints)if_clear));
}

AK_INLINE vec vec_abs(vec x) { return vec_max(x, -x); }

// NaN stays NaN.
AK_INLINE vec vec_clamp(vec x, float low, float high) {
    return -vec_max(vec_splat(-high), -vec_max(vec_splat(low), x));
}

// Lane i gets lane i ^ distance, for a constant distance.
AK_INLINE vec vec_swap_lanes(vec x, int distance) {
    vec swapped;
    unrolled_for (int i = 0; i < VEC_LANES; i++) swapped[i] = x[i ^ distance];
    return swapped;
}

// The maximum of the lanes, in every lane.
AK_INLINE vec vec_max_of_lanes(vec x) {
    unrolled_for (int distance = 1; distance < VEC_LANES; distance *= 2) x = vec_max(x, vec_swap_lanes(x, distance));
    return x;
}

// Adds each `count` neighbouring lanes of so many vectors, which it overwrites. Part i of the result has vector i's
// sums.
AK_INLINE vec vec_add_neighbours(vec *vectors, int count) {
    unrolled_for (int left = count / 2; left > 0; left /= 2) {
        unrolled_for (int i = 0; i < left; i++) vectors[i] = vec_add_pairs(vectors[2 * i], vectors[2 * i + 1]);
    }
    return vectors[0];
}

// The sum of the lanes.
AK_INLINE float vec_sum(vec x) {
    unrolled_for (int lanes = VEC_LANES; lanes > 1; lanes /= 2) x = vec_add_pairs(x, x);
    return x[0];
}
