// The online softmax of a warp's 16 query rows, with lazy rescaling:
//
//   P = exp(S - row_max)      row_sum += sum of P      O += P V
//
// Any row_max gives the right O / row_sum, as long as P does not overflow. So row_max trails the true maximum, and
// moves up to it, rescaling O and row_sum, only when P would otherwise pass about 1024, which f16 bears easily. Most
// tiles then need no rescaling, and can be tried without even finding their maximum.
#pragma once

#include "gpu/attention/score_mod.cuh"

namespace ak {

constexpr float kMaxProbability = 1024;
constexpr float kRescaleThreshold = 7; // just above ln(kMaxProbability)

// What O must be multiplied by, after a row_max has moved.
struct Rescale {
    float factor[AccFragment::kRows];
    bool needed; // by any row of the warp

    template <int kFragments> DEVICE void apply(AccFragment (&out)[kFragments]) const {
        if (needed) for_each_element(out, [&](float &x, int r, int) { x *= factor[r]; });
    }
};

// Turns one tile's scores into P = exp2(S * scale_log2 + offset), a fragment at a time, and sums each row.
struct TileExp {
    float scale_log2;
    float offset[AccFragment::kRows];
    float row_sum[AccFragment::kRows]; // of this lane's columns

    // It goes row by row, so that consecutive FMAs share an offset, and need not each read it from the register file.
    DEVICE AccFragment operator()(const AccFragment &scores) {
        AccFragment probabilities;
        unrolled_for (int r = 0; r < AccFragment::kRows; r++) {
            unrolled_for (int c = 0; c < AccFragment::kColumns; c++) {
                probabilities(r, c) = fast_exp2(fmaf(scores(r, c), scale_log2, offset[r]));
                row_sum[r] += probabilities(r, c);
            }
        }
        return probabilities;
    }

    // If so, no row_max would have moved, and P is just what OnlineSoftmax::update would have given. Biased scores
    // need a test for NaN too; see tile_exp.
    DEVICE bool within_limit(bool biased = false) const {
        float largest = 0;
        bool has_nan = false;
        unrolled_for (float sum : row_sum) {
            largest = fmaxf(largest, sum);
            has_nan |= biased && sum != sum;
        }
        return !warp_any(largest > kMaxProbability || has_nan);
    }
};

// The largest of this lane's scores in each row.
template <int kFragments>
DEVICE void find_lane_max(AccFragment (&scores)[kFragments], float (&max)[AccFragment::kRows]) {
    // Two chains of maxima for each row, since each fmaxf waits for the one before.
    AccFragment chains = scores[0];
    for_each_element(scores, [&](float &s, int r, int step) { chains(r, step % 2) = fmaxf(chains(r, step % 2), s); });
    unrolled_for (int r = 0; r < AccFragment::kRows; r++) max[r] = fmaxf(chains(r, 0), chains(r, 1));
}

// Over the lanes that share a row.
DEVICE float reduce_max(float lane_max) {
    return AccFragment::reduce_row(lane_max, [](float a, float b) { return fmaxf(a, b); });
}

struct OnlineSoftmax {
    float row_max[AccFragment::kRows]; // of the scaled scores; it may trail the true one by kRescaleThreshold
    float row_sum[AccFragment::kRows]; // of this lane's columns

    DEVICE OnlineSoftmax() {
        unrolled_for (int r = 0; r < AccFragment::kRows; r++) {
            row_max[r] = -INFINITY;
            row_sum[r] = 0;
        }
    }

    // The full step: moves row_max where it must, and turns the scores into P in place.
    template <int kFragments> DEVICE Rescale update(AccFragment (&scores)[kFragments], ScoreScale scale) {
        Rescale rescale = update_max(scores, scale);
        subtract_huge_row_max(scores, scale);
        constexpr float kAlreadySubtracted = 0;
        TileExp exp = fused_exp(scale, kAlreadySubtracted);
        unrolled_for (AccFragment &fragment : scores) fragment = exp(fragment);
        add(exp);
        return rescale;
    }

    // The speculative step is these two: exponentiate against the present row_max, and add the sums if the result was
    // within_limit(). A visible key always overflows where row_max is huge or still -inf. Biased scores may be negative
    // enough to cancel that overflow, so there such a row gives NaN instead.
    DEVICE TileExp tile_exp(ScoreScale scale) const {
        constexpr float kOverflows = FLT_MAX; // but finite, so that a hidden key gives 0 and not NaN
        return fused_exp(scale, scale.biased ? NAN : kOverflows);
    }

    DEVICE void add(const TileExp &exp) {
        unrolled_for (int r = 0; r < AccFragment::kRows; r++) row_sum[r] += exp.row_sum[r];
    }

    // Moves row_max where a tile's scaled scores lie more than `threshold` above it.
    DEVICE Rescale move_row_max(const float (&tile_max)[AccFragment::kRows], float threshold) {
        Rescale rescale = {};
        unrolled_for (int r = 0; r < AccFragment::kRows; r++) {
            bool moves = tile_max[r] > row_max[r] + threshold;
            rescale.factor[r] = moves ? fast_exp2((row_max[r] - tile_max[r]) * AK_LOG2E) : 1;
            rescale.needed |= moves && row_max[r] != -INFINITY; // before the first visible key, O is still zero
            row_max[r] = moves ? tile_max[r] : row_max[r];
            row_sum[r] *= rescale.factor[r];
        }
        rescale.needed = warp_any(rescale.needed);
        return rescale;
    }

    // Over all the lanes that share row r.
    DEVICE float total_sum(int r) const {
        return AccFragment::reduce_row(row_sum[r], [](float a, float b) { return a + b; });
    }

    // Rows whose row_max cannot go into the FMA get `other_offset`.
    DEVICE TileExp fused_exp(ScoreScale scale, float other_offset) const {
        TileExp exp = {scale.factor * AK_LOG2E};
        unrolled_for (int r = 0; r < AccFragment::kRows; r++) {
            bool is_fused = fabsf(row_max[r]) <= scale.max_fused_score;
            exp.offset[r] = is_fused ? row_max[r] * -AK_LOG2E : other_offset;
            exp.row_sum[r] = -0.0f; // the one value whose addition the compiler may drop
        }
        return exp;
    }

    // For the rows that fused_exp leaves out. The others keep their bits, whatever rows share their warp.
    template <int kFragments>
    DEVICE void subtract_huge_row_max(AccFragment (&scores)[kFragments], ScoreScale scale) const {
        bool any_is_huge = false;
        unrolled_for (float max : row_max) any_is_huge |= is_huge_score(max, scale.max_fused_score);
        if (!warp_any(any_is_huge)) return;

        float unscale = fast_inverse(scale.factor); // TileExp will scale them again
        for_each_element(scores, [&](float &s, int r, int) {
            if (is_huge_score(row_max[r], scale.max_fused_score))
                s = (rounded_product(s, scale.factor) - row_max[r]) * unscale;
        });
    }

  private:
    template <int kFragments> DEVICE Rescale update_max(AccFragment (&scores)[kFragments], ScoreScale scale) {
        float tile_max[AccFragment::kRows];
        find_lane_max(scores, tile_max);
        unrolled_for (float &max : tile_max) max = rounded_product(reduce_max(max), scale.factor);
        return move_row_max(tile_max, kRescaleThreshold);
    }
};

} // namespace ak
