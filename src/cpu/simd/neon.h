// AArch64's NEON: 32 registers of 4 floats.
#pragma once

#include "cpu/simd/fp8.h"

#include <arm_neon.h>

#define AK_VECTOR_ISA neon

enum { VEC_LANES = 4, VEC_REGISTERS = 32 };
typedef float vec __attribute__((vector_size(16)));
typedef int32_t vec_ints __attribute__((vector_size(16)));

AK_INLINE vec vec_splat(float x) { return vdupq_n_f32(x); }
AK_INLINE vec vec_fma(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
// NEON's own maximum would give NaN, or drop it, whichever side it is on.
AK_INLINE vec vec_max(vec a, vec b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }

AK_INLINE void vec_zip(vec a, vec b, vec *low, vec *high) {
    *low = vzip1q_f32(a, b);
    *high = vzip2q_f32(a, b);
}

AK_INLINE vec vec_add_pairs(vec a, vec b) { return vpaddq_f32(a, b); }

AK_INLINE uint32_t vec_lane_bits(vec_ints mask) { return (uint32_t)vaddvq_s32(mask & (vec_ints){1, 2, 4, 8}); }

AK_INLINE int16x4_t widen_four_bytes(const void *from) {
    uint32_t bytes;
    memcpy(&bytes, from, sizeof bytes);
    return vget_low_s16(vmovl_s8(vreinterpret_s8_u32(vdup_n_u32(bytes))));
}

// The entry lands in a lane's top byte, from which a shift extends its sign.
AK_INLINE vec_ints vec_look_up_i8(const void *table, vec_ints i) {
    return vreinterpretq_s32_s8(vqtbl1q_s8(vld1q_s8(table), vreinterpretq_u8_s32(i << 24))) >> 24;
}

AK_INLINE vec_ints vec_load_i8(const void *from) { return vmovl_s16(widen_four_bytes(from)); }
AK_INLINE vec vec_splat_f16(const void *from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_dup_u16(from))); }
AK_INLINE vec vec_load_f16(const void *from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
AK_INLINE vec vec_load_bf16(const void *from) { return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(from), 16)); }
AK_INLINE void vec_store_f16(void *to, vec x) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(x))); }

// fp8.h explains it.
AK_INLINE vec vec_load_fp8(const void *from) {
    uint16x4_t shifted = vshl_n_u16(vreinterpret_u16_s16(widen_four_bytes(from)), FP8_SHIFT);
    uint16x4_t halves = shifted ^ ((shifted + vdup_n_u16(FP8_LAST_PLACE)) & vdup_n_u16(F16_EXPONENT_TOP));
    return (float)FP8_RESCALE * vcvt_f32_f16(vreinterpret_f16_u16(halves));
}

AK_INLINE void vec_load_fp8_pair(const void *from, vec pair[2]) {
    uint16x8_t shifted = vreinterpretq_u16_s16(vshll_n_s8(vld1_s8(from), FP8_SHIFT));
    uint16x8_t halves = shifted ^ ((shifted + vdupq_n_u16(FP8_LAST_PLACE)) & vdupq_n_u16(F16_EXPONENT_TOP));
    pair[0] = vcvt_f32_f16(vget_low_f16(vreinterpretq_f16_u16(halves)));
    pair[1] = vcvt_high_f32_f16(vreinterpretq_f16_u16(halves));
}
