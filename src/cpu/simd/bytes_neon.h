// Integer dot products with Arm's dotprod extension. simd/bytes.h lists the operations.
#pragma once

#include "cpu/simd/vec.h"

// sdot multiplies signed bytes by signed ones.
enum { WIDE_ZERO_CODE = 0 };

typedef struct signed_block {
    int8_t codes[AK_QUANT_BLOCK];
} signed_block;

AK_INLINE signed_block signed_block_of(const int8_t *codes) {
    signed_block block;
    memcpy(block.codes, codes, sizeof block.codes);
    return block;
}

AK_INLINE vec_ints vec_round(vec x) { return vcvtnq_s32_f32(x); }
AK_INLINE vec_ints vec_max_ints(vec_ints a, vec_ints b) { return vmaxq_s32(a, b); }
AK_INLINE vec_ints vec_load_quads(const char *const *rows, int64_t offset) {
    return (vec_ints)vec_load(*rows + offset);
}

AK_INLINE vec_ints vec_look_up_bytes(const void *table, vec_ints indices) {
    return vreinterpretq_s32_s8(vqtbl1q_s8(vld1q_s8(table), vreinterpretq_u8_s32(indices)));
}

AK_INLINE void vec_transpose_quads(vec_ints rows[4]) {
    int32x4x2_t even = vzipq_s32(rows[0], rows[2]);
    int32x4x2_t odd = vzipq_s32(rows[1], rows[3]);
    unrolled_for (int half = 0; half < 2; half++) {
        rows[2 * half] = vzip1q_s32(even.val[half], odd.val[half]);
        rows[2 * half + 1] = vzip2q_s32(even.val[half], odd.val[half]);
    }
}

AK_INLINE vec_ints vec_dot_block(const vec_ints *words, bool are_wide, const signed_block *block, int32_t offset) {
    int32x4_t sums = vdupq_n_s32(offset);
    unrolled_for (int i = 0; i < BLOCK_WORDS; i += 4) {
        int8x16_t codes = vld1q_s8(block->codes + 4 * i);
        sums = vdotq_laneq_s32(sums, vreinterpretq_s8_s32(words[i]), codes, 0);
        sums = vdotq_laneq_s32(sums, vreinterpretq_s8_s32(words[i + 1]), codes, 1);
        sums = vdotq_laneq_s32(sums, vreinterpretq_s8_s32(words[i + 2]), codes, 2);
        sums = vdotq_laneq_s32(sums, vreinterpretq_s8_s32(words[i + 3]), codes, 3);
    }
    return sums;
}
