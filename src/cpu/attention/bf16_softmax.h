// The pieces of the bf16 prefill kernels' online softmax. They work on a sub-block of 32 keys: scores[32][lane].
//
// Beside bf16 GEMMs the softmax is a large share of the work, so it is kept to about ten instructions for each vector.
// Its exponential is only as accurate as bf16 needs, and it rescales lazily.
#pragma once

#include "cpu/attention/prefill_loop.h"
#include "cpu/simd/math.h"

enum {
    SUB_BLOCK_KEYS = 32,
    SUB_BLOCK_PAIRS = SUB_BLOCK_KEYS / 2, // its rows of P^T, in VNNI order
    MAX_EXPONENT_OFFSET = 512,            // is rounded to within 2^-15, which is below fast_exp2's error
};

// 2^x = 2^floor(x) * cubic(x - floor(x)). The cubic is the one of least relative error, 9e-5, that is exact at 0 and 1.
AK_INLINE vec fast_exp2(vec x) {
    vec f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    vec y = vec_fma(f, vec_splat(0.0770677332f), vec_splat(0.227644239f));
    y = vec_fma(f, y, vec_splat(0.695116956f));
    y = vec_fma(f, y, vec_splat(1));
    return _mm512_scalef_ps(y, x);
}

// A faster pack_vnni for probabilities. It rounds halves up, and may lose a NaN, which row_sum still has.
AK_INLINE vec pack_probabilities(vec even_row, vec odd_row) {
    const uint32_t half_of_last_place = 0x8000;
    const __mmask64 low_halves = 0x3333333333333333; // the two low bytes of each lane
    const __m512i from_high_halves = _mm512_set4_epi32(0x0f0e, 0x0b0a, 0x0706, 0x0302);
    __m512i even = (__m512i)((vec_bits)even_row + half_of_last_place);
    __m512i odd = (__m512i)((vec_bits)odd_row + half_of_last_place);
    return (vec)_mm512_mask_shuffle_epi8(odd, low_halves, even, from_high_halves);
}

// Whether a scale may enter the exponent's FMA: it keeps the order of the scores, and is far from overflow.
AK_INLINE bool is_moderate_scale(float scale) { return scale > 1e-20f && scale < 1e20f; }

// Returns the offset in P = exp2(S * scale_log2 - offset), for vector v. That is row_max * scale_log2, unless it is so
// large that its rounding would show in P. Then row_max is subtracted from the scores here, and the offset is 0.
AK_INLINE vec exponent_offset(vec row_max, float scale_log2, panel_row *scores, int v) {
    vec offset = vec_select(row_max == -INFINITY, vec_splat(0), row_max * scale_log2);
    __mmask16 is_huge = _mm512_cmp_ps_mask(_mm512_abs_ps(offset), vec_splat(MAX_EXPONENT_OFFSET), _CMP_GT_OQ);
    if (is_huge) {
        for (int j = 0; j < SUB_BLOCK_KEYS; j++)
            scores[j][v] = _mm512_mask_sub_ps(scores[j][v], is_huge, scores[j][v], row_max);
    }
    return _mm512_mask_mov_ps(offset, is_huge, vec_splat(0));
}

// P = exp2(S * scale_log2 - offset), for the scores of two keys. Makes one row of P^T, and adds both to `sum`.
AK_INLINE void softmax_of_pair(panel_row probabilities, panel_row sum, panel_row *scores, float scale_log2,
                               const panel_row offset) {
    unrolled_for (int v = 0; v < NR_VECTORS; v++) {
        vec even = fast_exp2(vec_fma(scores[0][v], vec_splat(scale_log2), -offset[v]));
        vec odd = fast_exp2(vec_fma(scores[1][v], vec_splat(scale_log2), -offset[v]));
        sum[v] += even + odd;
        probabilities[v] = pack_probabilities(even, odd);
    }
}

// Finds new_max, and says whether any row's is so far above its row_max that the tile must be rescaled.
AK_INLINE bool needs_rescale(const query_tile *tile, panel_row *scores, float softmax_scale, vec *new_max) {
    const float threshold = 5.5f; // so P stays below e^5.5, which is about 2^8
    enum { CHAINS = 4 };          // independent maxima, which hide the instruction's latency
    __mmask16 exceeds = 0;
    unrolled_for (int v = 0; v < NR_VECTORS; v++) {
        vec old_max = tile->row_max[v];
        vec max[CHAINS] = {old_max, old_max, old_max, old_max};
        unrolled_for (int j = 0; j < SUB_BLOCK_KEYS; j++) max[j % CHAINS] = vec_max(max[j % CHAINS], scores[j][v]);
        new_max[v] = vec_max(vec_max(max[0], max[1]), vec_max(max[2], max[3]));
        exceeds |= _mm512_cmp_ps_mask((new_max[v] - old_max) * softmax_scale, vec_splat(threshold), _CMP_GT_OQ);
    }
    return exceeds;
}

// Moves row_max up to new_max, and multiplies row_sum and O by exp(row_max - new_max).
static void rescale_tile(query_tile *tile, const vec *new_max, float softmax_scale, int value_size) {
    for (int v = 0; v < NR_VECTORS; v++) {
        vec finite_max = vec_max(new_max[v], vec_splat(-FLT_MAX)); // a row with no key yet must not compute -inf + inf
        vec rescale = vec_exp((tile->row_max[v] - finite_max) * softmax_scale);
        tile->row_max[v] = new_max[v];
        tile->row_sum[v] *= rescale;
        if (!tile->is_started) continue;
        for (int d = 0; d < value_size; d++) tile->out[d][v] *= rescale;
    }
}
