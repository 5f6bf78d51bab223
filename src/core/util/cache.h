// Storing new keys and values in a KV cache: cache[slots[b, i]] = quantise(rows[b, i] / scale).
#pragma once

#include "core/views.h"

// K or V.
typedef struct ak_cache_tensor {
    ak_rows from, to;
    ak_table scale; // [batch][head]
    int32_t size;   // values in a row
} ak_cache_tensor;

typedef struct ak_cache_write {
    int32_t batch, tokens, heads;
    int32_t tensor_count; // 1 for K alone, 2 for K and V
    ak_table slots;       // [batch][token]
    int64_t slot_count;
    ak_divisor page_size;
    ak_cache_tensor tensors[2];
} ak_cache_write;

// One row to store. `to` is NULL where its slot is skipped.
typedef struct ak_cache_row {
    const char *from;
    char *to;
    float scale;
} ak_cache_row;

AK_INLINE ak_cache_row ak_cache_row_at(const ak_cache_write *p, const ak_cache_tensor *tensor, ak_row_index at) {
    int32_t slot = ak_int_at(&p->slots, at.batch, at.token, -1);
    ak_cache_row row = {ak_row_at(&tensor->from, at), NULL, ak_kv_scale(&tensor->scale, at.batch, at.head)};
    if (slot >= 0 && slot < p->slot_count)
        row.to = ak_row(&tensor->to, ak_divide(slot, p->page_size), ak_remainder(slot, p->page_size), at.head);
    return row;
}

AK_INLINE float ak_saturate(float x, float largest) { return ak_clamp_float(x, -largest, largest); }

// Stores value `index` of a row of a type that is not quantised. Values beyond its range saturate.
AK_INLINE void ak_store_saturated(int32_t type, char *row, int32_t index, float x) {
    switch ((ak_type)type) {
    case AK_F32: ak_write(AK_F32, row, index, x); break;
    case AK_F16: ak_write(AK_F16, row, index, ak_saturate(x, AK_F16_MAX)); break;
    case AK_BF16: ak_write(AK_BF16, row, index, ak_saturate(x, AK_BF16_MAX)); break;
    case AK_FP8_E4M3: ((uint8_t *)row)[index] = ak_to_fp8(x); break;
    case AK_Q8_0:
    case AK_Q4_0:
    case AK_Q4_1:
    case AK_Q5_0:
    case AK_Q5_1:
    case AK_IQ4_NL:
    case AK_NONE:
    case AK_I32:
    case AK_BOOL:
    case AK_INT8: break;
    }
}

// ---- Quantising a block to the bytes of ggml's reference code. core/convert.h has the layouts ----

// a * b, rounded even where a sum follows. Compilers would fuse the two on some back ends, and change the bytes.
AK_INLINE float ak_rounded_product(float a, float b) {
#if defined(FP_FAST_FMAF) || defined(__cplusplus)
    return fmaf(a, b, 0);
#else
    return a * b; // this CPU has no instruction to fuse them with
#endif
}

// NaN becomes `high`, so that the result always converts to an integer.
AK_INLINE float ak_clamp_steps(float steps, float low, float high) {
    steps = steps < high ? steps : high;
    return steps > low ? steps : low;
}

// As roundf, but without a call. With 0.5 itself, the sum would round up from the float below a half.
AK_INLINE int32_t ak_round_half_away(float x) { return (int32_t)(x + copysignf(0x1.fffffep-2f, x)); }

// A value is stored as a number of steps of `scale` from `minimum`, which is 0 in a type that has none.
typedef struct ak_quantiser {
    float scale, minimum;
} ak_quantiser;

AK_CONSTEXPR int32_t ak_largest_code(int32_t type) { return ak_has_fifth_bits(type) ? 31 : 15; }

// For a type with a minimum.
AK_INLINE ak_quantiser ak_quantiser_of_range(int32_t type, float least, float greatest) {
    float minimum = ak_saturate(least, AK_F16_MAX);
    ak_quantiser quantiser = {ak_saturate((greatest - minimum) / (float)ak_largest_code(type), AK_F16_MAX), minimum};
    return quantiser;
}

// For the other types. `extreme` is the block's first value of the greatest magnitude.
AK_INLINE ak_quantiser ak_quantiser_of_extreme(int32_t type, float extreme) {
    const float least_iq4_nl_extreme = 1e-15f;
    float scale;
    if (type == AK_Q8_0)
        scale = fabsf(extreme) / 127;
    else if (type == AK_IQ4_NL)
        scale = fabsf(extreme) < least_iq4_nl_extreme ? 0 : extreme / (float)ak_iq4_nl_levels()[0];
    else
        scale = extreme / (float)-ak_zero_code(type);
    ak_quantiser quantiser = {ak_saturate(scale, AK_F16_MAX), 0};
    return quantiser;
}

// The code of the nearest level, or of the upper one in a tie.
AK_INLINE int32_t ak_nearest_iq4_nl_code(float steps) {
    const int8_t *levels = ak_iq4_nl_levels();
    int32_t code = 0;
    unrolled_for (int i = 0; i < 15; i++) code += 2 * steps >= (float)(levels[i] + levels[i + 1]);
    return code;
}

// A byte of q8_0, or the 4 or 5 bits of another type.
AK_INLINE uint8_t ak_block_code(int32_t type, float x, ak_quantiser quantiser) {
    float inverse = quantiser.scale != 0 ? 1 / quantiser.scale : 0;
    float steps = ak_rounded_product(x - quantiser.minimum, inverse);
    if (type == AK_Q8_0) return (uint8_t)ak_round_half_away(ak_clamp_steps(steps, -127, 127));
    if (type == AK_IQ4_NL) return (uint8_t)ak_nearest_iq4_nl_code(steps);
    float offset = ak_has_minimum(type) ? 0.5f : (float)ak_zero_code(type) + 0.5f;
    return (uint8_t)ak_clamp_steps(steps + offset, 0, (float)ak_largest_code(type));
}

// Once iq4_nl has its codes, it fits the scale to them by least squares, with a weight of x^2 on each value. These
// are the two sums of that fit, or one value's terms. They must be added in the values' order.
typedef struct ak_scale_fit {
    float numerator, denominator;
} ak_scale_fit;

AK_INLINE ak_scale_fit ak_scale_fit_terms(float x, uint8_t code) {
    float level = ak_iq4_nl_levels()[code];
    float weighted_level = x * x * level;
    ak_scale_fit terms = {ak_rounded_product(weighted_level, x), ak_rounded_product(weighted_level, level)};
    return terms;
}

// The first scale stays for a block of zeros, and where the sums overflow.
AK_INLINE float ak_fitted_scale(ak_scale_fit sums, float first_scale) {
    float scale = first_scale != 0 ? sums.numerator / sums.denominator : 0;
    return fabsf(scale) < INFINITY ? ak_saturate(scale, AK_F16_MAX) : first_scale;
}

AK_INLINE void ak_store_quantiser(int32_t type, char *block, ak_quantiser quantiser) {
    ak_write(AK_F16, block, 0, quantiser.scale);
    if (ak_has_minimum(type)) ak_write(AK_F16, block, 1, quantiser.minimum);
}
