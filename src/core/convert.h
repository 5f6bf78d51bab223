// Conversions between f32 and the stored types, one value at a time. Hot loops use their back end's vector ones.
#pragma once

#include "core/types.h"

#define AK_F32_MAGNITUDE 0x7fffffffu
#define AK_F32_INFINITY 0x7f800000u
#define AK_F16_MAX 65504.0f
#define AK_BF16_MAX 3.38953139e38f

enum { AK_F16_MANTISSA = 10, AK_F16_BIAS = 15, AK_FP8_MANTISSA = 3, AK_FP8_BIAS = 7 };

AK_INLINE float ak_float_of_bits(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

AK_INLINE uint32_t ak_bits_of_float(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

// The magnitude of a small float, given its bits without the sign. No step makes an f32 subnormal, which a host may
// flush to zero.
AK_INLINE float ak_widen(uint32_t code, int mantissa_bits, int bias) {
    float subnormal_step = ak_float_of_bits((uint32_t)(128 - bias - mantissa_bits) << 23);
    float normal = ak_float_of_bits((code << (23 - mantissa_bits)) + ((uint32_t)(127 - bias) << 23));
    return code >> mantissa_bits ? normal : (float)(int32_t)code * subnormal_step;
}

// The inverse, rounding to nearest even, for a magnitude within the small float's range.
AK_INLINE uint32_t ak_narrow(uint32_t bits, int mantissa_bits, int bias) {
    int dropped_bits = 23 - mantissa_bits;
    uint32_t least_normal = (uint32_t)(128 - bias) << 23;
    if (bits < least_normal) {
        // Adding a float whose last place is the subnormal step leaves the rounded code in its low bits.
        uint32_t magic = (uint32_t)(128 - bias + dropped_bits) << 23;
        return ak_bits_of_float(ak_float_of_bits(bits) + ak_float_of_bits(magic)) - magic;
    }
    uint32_t rebiased = bits - ((uint32_t)(127 - bias) << 23);
    uint32_t odd = bits >> dropped_bits & 1;
    return (rebiased + (1u << (dropped_bits - 1)) - 1 + odd) >> dropped_bits;
}

AK_INLINE float ak_from_f16(uint16_t half) {
    const uint32_t infinity = 0x7c00;
    uint32_t code = half & 0x7fffu;
    uint32_t bits = code >= infinity ? AK_F32_INFINITY | code << 13
                                     : ak_bits_of_float(ak_widen(code, AK_F16_MANTISSA, AK_F16_BIAS));
    return ak_float_of_bits(bits | (uint32_t)(half & 0x8000u) << 16);
}

AK_INLINE uint16_t ak_to_f16(float x) {
    const uint32_t overflow = 0x47800000; // 65536
    uint32_t bits = ak_bits_of_float(x);
    uint32_t magnitude = bits & AK_F32_MAGNITUDE;
    uint32_t code;
    if (magnitude > AK_F32_INFINITY)
        code = 0x7e00; // NaN
    else if (magnitude >= overflow)
        code = 0x7c00; // infinity
    else
        code = ak_narrow(magnitude, AK_F16_MANTISSA, AK_F16_BIAS);
    return (uint16_t)(code | (bits >> 16 & 0x8000));
}

AK_INLINE float ak_from_bf16(uint16_t half) { return ak_float_of_bits((uint32_t)half << 16); }

AK_INLINE uint16_t ak_to_bf16(float x) {
    uint32_t bits = ak_bits_of_float(x);
    bool is_nan = (bits & AK_F32_MAGNITUDE) > AK_F32_INFINITY;
    return (uint16_t)(is_nan ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

enum { AK_FP8_NAN = 0x7f };

AK_INLINE float ak_from_fp8(uint8_t byte) {
    uint32_t code = byte & 0x7fu;
    uint32_t bits = code == AK_FP8_NAN ? 0x7fc00000u : ak_bits_of_float(ak_widen(code, AK_FP8_MANTISSA, AK_FP8_BIAS));
    return ak_float_of_bits(bits | (uint32_t)(byte & 0x80u) << 24);
}

// It saturates, as e4m3 has no infinity.
AK_INLINE uint8_t ak_to_fp8(float x) {
    const uint32_t largest = 0x43e00000; // 448
    uint32_t bits = ak_bits_of_float(x);
    uint32_t magnitude = bits & AK_F32_MAGNITUDE;
    uint32_t saturated = magnitude < largest ? magnitude : largest;
    uint32_t code =
        magnitude > AK_F32_INFINITY ? (uint32_t)AK_FP8_NAN : ak_narrow(saturated, AK_FP8_MANTISSA, AK_FP8_BIAS);
    return (uint8_t)(code | (bits >> 24 & 0x80));
}

// ---- ggml's blocks of 32 values ----
//
//   q8_0     f16 scale, int8 codes[32]                              scale * code
//   q4_0     f16 scale, nibbles[16]                                 scale * (code - 8)
//   q4_1     f16 scale, f16 minimum, nibbles[16]                    scale * code + minimum
//   q5_0     f16 scale, fifth_bits[4], nibbles[16]                  scale * (code - 16)
//   q5_1     f16 scale, f16 minimum, fifth_bits[4], nibbles[16]     scale * code + minimum
//   iq4_nl   f16 scale, nibbles[16]                                 scale * levels[code]
//
// The low nibbles belong to values 0 to 15, and the high ones to values 16 to 31. Bit i of fifth_bits is value i's.

enum { AK_NIBBLE_BYTES = AK_QUANT_BLOCK / 2, AK_FIFTH_BITS_BYTES = AK_QUANT_BLOCK / 8 };

AK_CONSTEXPR bool ak_has_minimum(int32_t type) { return type == AK_Q4_1 || type == AK_Q5_1; }
AK_CONSTEXPR bool ak_has_fifth_bits(int32_t type) { return type == AK_Q5_0 || type == AK_Q5_1; }

// Where the parts of a block begin. The codes are q8_0's bytes, or the others' nibbles.
AK_CONSTEXPR int32_t ak_fifth_bits_offset(int32_t type) {
    return AK_QUANT_SCALE_BYTES * (ak_has_minimum(type) ? 2 : 1);
}
AK_CONSTEXPR int32_t ak_codes_offset(int32_t type) {
    return ak_fifth_bits_offset(type) + (ak_has_fifth_bits(type) ? AK_FIFTH_BITS_BYTES : 0);
}

// The code that stands for 0 in q4_0 or q5_0.
AK_CONSTEXPR int32_t ak_zero_code(int32_t type) { return ak_has_fifth_bits(type) ? 16 : 8; }

// What iq4_nl's 16 codes stand for.
AK_INLINE const int8_t *ak_iq4_nl_levels(void) {
    static const int8_t levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    return levels;
}

AK_INLINE float ak_read_q8_0(const char *row, int32_t index) {
    const char *block = row + (ptrdiff_t)((uint32_t)index / AK_QUANT_BLOCK) * ak_block_bytes(AK_Q8_0);
    int8_t code = ((const int8_t *)block)[AK_QUANT_SCALE_BYTES + (index & 31)];
    return ak_from_f16(*(const uint16_t *)block) * (float)code;
}

// For every quantised type but q8_0.
AK_INLINE float ak_read_nibbles(int32_t type, const char *row, int32_t index) {
    int32_t block_bytes = ak_codes_offset(type) + AK_NIBBLE_BYTES;
    const uint8_t *block = (const uint8_t *)row + (ptrdiff_t)((uint32_t)index / AK_QUANT_BLOCK) * block_bytes;
    int i = index & 31;
    int code = block[ak_codes_offset(type) + (i & 15)] >> (i >> 2 & 4) & 15;
    if (ak_has_fifth_bits(type)) code |= (block[ak_fifth_bits_offset(type) + (i >> 3)] >> (i & 7) & 1) << 4;

    float scale = ak_from_f16(*(const uint16_t *)block);
    if (ak_has_minimum(type)) return scale * (float)code + ak_from_f16(((const uint16_t *)block)[1]);
    return scale * (float)(type == AK_IQ4_NL ? ak_iq4_nl_levels()[code] : code - ak_zero_code(type));
}

// ---- Rows ----

// Value `index` of a dense row of f32, f16 or bf16.
AK_INLINE float ak_read_float(int32_t type, const char *row, int32_t index) {
    if (type == AK_F32) return ((const float *)row)[index];
    uint16_t half = ((const uint16_t *)row)[index];
    return type == AK_F16 ? ak_from_f16(half) : ak_from_bf16(half);
}

// Value `index` of a dense row of any float or cache type.
AK_INLINE float ak_read(int32_t type, const char *row, int32_t index) {
    switch ((ak_type)type) {
    case AK_F32:
    case AK_F16:
    case AK_BF16: return ak_read_float(type, row, index);
    case AK_FP8_E4M3: return ak_from_fp8(((const uint8_t *)row)[index]);
    case AK_Q8_0: return ak_read_q8_0(row, index);
    case AK_Q4_0:
    case AK_Q4_1:
    case AK_Q5_0:
    case AK_Q5_1:
    case AK_IQ4_NL: return ak_read_nibbles(type, row, index);
    case AK_NONE:
    case AK_I32:
    case AK_BOOL:
    case AK_INT8: break;
    }
    return NAN;
}

// Stores value `index` of a dense row of f32, f16 or bf16.
AK_INLINE void ak_write(int32_t type, char *row, int32_t index, float x) {
    if (type == AK_F32)
        ((float *)row)[index] = x;
    else
        ((uint16_t *)row)[index] = type == AK_F16 ? ak_to_f16(x) : ak_to_bf16(x);
}
