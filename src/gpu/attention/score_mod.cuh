// Score modification and masking, on a warp's scores in registers: 16 query rows by kFragments * 16 keys.
//
//   s = softcap * tanh(scale * s / softcap) + bias_scale * bias - slope * |q position - k position|
//
// and -inf where the key is hidden. A lane's elements are addressed by r, which of its rows, and by `step`, the
// distance of the element's key from the lane's first.
#pragma once

#include "core/attention/dropout.h"
#include "gpu/attention/huge_score.cuh"
#include "gpu/attention/kv_iterator.cuh"
#include "gpu/attention/segments.cuh"
#include "gpu/common/fragments.cuh"

namespace ak {

// A smaller scale, or a negative one, cannot be left for the softmax to apply: it would turn -inf into NaN or +inf.
constexpr float kMinDeferredScale = 1e-30f;

// Whether even a full tile's scores need more than the call's scale.
inline bool modifies_all_scores(const ak_attention &p) {
    bool has_scale_tables = p.q_scale.data || p.k_scale.data;
    return p.softcap != 0 || p.alibi_slopes.data || has_scale_tables || !(p.scale > kMinDeferredScale);
}

// A plain kernel knows a scale, the lengths, causality, windows and chunks. Other calls need one with kAllOptions.
inline bool needs_all_options(const ak_attention &p) { return has_tile_flags(p) || modifies_all_scores(p); }

// f32 kernels use the exact tanh, and scale their scores before the softmax subtracts the maximum.
template <typename T> constexpr bool kPrecise = kType<T> == AK_F32;

// The true scores are `factor` times those in the registers. The softmax folds it into its exponent for free.
struct ScoreScale {
    float factor;
    bool biased;                            // the scores may be as large as a float gets
    float max_fused_score = kMaxFusedScore; // 0 for f32, which is too precise for the fused exponent
};

template <int kFragments> class ScoreMod {
  public:
    using Scores = AccFragment[kFragments];
    using Hidden = HiddenKeys<16 * kFragments>;

    // `first_row` is the warp's first in the work tile, and `key` the tile's first. `hidden` is read under kPageMask.
    DEVICE ScoreMod(const AttentionParams &params, const WorkTile &work, int first_row, int key,
                    const Hidden *hidden = nullptr)
        : params(params), p(params.problem), work(work), first_row(first_row), key(key), hidden(hidden) {}

    // `mask` holds the tile's MaskReasons. It calls free_registers() before it reads any tensor, which takes many.
    template <bool kAllOptions, typename FreeRegisters>
    DEVICE ScoreScale apply(Scores &scores, int mask, FreeRegisters free_registers, bool is_precise = false) const {
        if constexpr (kAllOptions) {
            ScoreScale scale = scale_and_cap(scores, mask, is_precise);
            if (p.alibi_slopes.data && !p.kv_tables.positions.data) add_alibi(scores);
            free_registers(); // on every path, or ptxas counts those registers as still in use
            if (mask || (p.alibi_slopes.data && p.kv_tables.positions.data)) apply_masks(scores, mask);
            return scale;
        } else {
            if (mask) {
                if (mask & kPageMask) mask_hidden_pages(scores);
                mask_by_position<false>(scores);
            }
            return {p.scale, false};
        }
    }

    // The first step of `apply`, for a caller that masks for itself.
    DEVICE ScoreScale scale_and_cap(Scores &scores, int mask, bool is_precise) const {
        float scale = ak_score_scale(&p, work.sequence.index, work.kv_head);
        float factor = p.softcap != 0 ? p.softcap : scale;
        if (p.softcap != 0) {
            float inner = scale / p.softcap;
            for_each_element(scores,
                             [&](float &s, int, int) { s = is_precise ? tanhf(s * inner) : fast_tanh(s * inner); });
        }
        // The last factor can wait for the softmax unless something is to be added to the scores.
        bool adds_bias = p.alibi_slopes.data || (mask & kTensorMask && p.bias.data);
        if (!is_precise && factor > kMinDeferredScale && !adds_bias) return {factor, false};
        for_each_element(scores, [&](float &s, int, int) { s *= factor; });
        return {1, true, is_precise ? 0 : kMaxFusedScore};
    }

    // The same for a kernel that has the scales and softcap, but no option that varies from key to key. With key lists,
    // all that is hidden counts as a hidden page.
    DEVICE ScoreScale apply_without_tables(Scores &scores, int mask) const {
        ScoreScale scale = scale_and_cap(scores, 0, false);
        if (mask & kPageMask) mask_hidden_pages(scores);
        if (mask & kAnyMask) mask_by_position<false>(scores);
        return scale;
    }

    // Zeroes the probabilities that dropout does not keep. Each lane hashes 32 keys of one row, and shuffles spread
    // the bits.
    DEVICE void apply_dropout(Scores &probabilities) const {
        static_assert(kFragments == 4, "32 lanes hash 16 rows of 64 keys");
        QueryRow at = warp_row(lane_id() % 16);
        uint32_t hashed = ak_keep_mask32(&p, work.sequence.index, at.head, at.token, key + lane_id() / 16 % 2 * 32);
        uint32_t keep[kRows][2];
        unrolled_for (int r = 0; r < kRows; r++) {
            unrolled_for (int half = 0; half < 2; half++)
                keep[r][half] = shfl(hashed, AccFragment::row(r) + half * 16) >> AccFragment::first_column();
        }
        for_each_element(probabilities,
                         [&](float &x, int r, int step) { x = keep[r][step / 32] >> step % 32 & 1 ? x : 0; });
    }

  private:
    static constexpr int kRows = AccFragment::kRows;

    const AttentionParams &params;
    const ak_attention &p;
    const WorkTile &work;
    int first_row, key;
    const Hidden *hidden;

    // Rows past the sequence's length come out as zeros anyway, so they borrow the mask of its last query.
    DEVICE QueryRow warp_row(int row) const {
        QueryRow result = params.scheduler.row(work, first_row + row);
        result.token = ak_min(result.token, ak_max(work.sequence.q.length - 1, 0));
        return result;
    }

    DEVICE QueryRow row(int r) const { return warp_row(AccFragment::row(r)); }
    DEVICE int lane_key() const { return key + AccFragment::first_column(); }

    DEVICE ak_query_mask query_mask(int r) const { return ak_query_mask_at(&p, &work.sequence, row(r).token); }

    // The same where no table changes a query's interval.
    DEVICE ak_query_mask position_mask(int r) const {
        return ak_position_mask(&p, &work.sequence, ak_default_position(&p, &work.sequence, row(r).token));
    }

    DEVICE bool has_interval_tables() const { return p.q_tables.positions.data || p.key_limits.data; }

    // ---- ALiBi ----

    // Where a key's position is its index.
    DEVICE void add_alibi(Scores &scores) const {
        float slope[kRows];
        float distance[kRows]; // to the lane's first key
        unrolled_for (int r = 0; r < kRows; r++) {
            slope[r] = ak_head_value(&p.alibi_slopes, row(r).head, 0);
            distance[r] = static_cast<float>(int64_t{query_mask(r).position} - lane_key());
        }
        for_each_element(scores, [&](float &s, int r, int step) { s -= slope[r] * fabsf(distance[r] - step); });
    }

    // ---- Masks ----

    DEVICE void apply_masks(Scores &scores, int mask) const {
        if (mask & kPageMask) mask_hidden_pages(scores);
        if (mask & kTensorMask && ak_is_sparse(&p)) mask_sparse(scores);
        if (p.kv_tables.positions.data || (mask & kTensorMask && !has_dense_key_axis())) {
            apply_element_by_element(scores);
            return;
        }
        if (mask & kPositionMask || (mask & kTensorMask && has_interval_tables())) mask_by_position<true>(scores);
        if (!(mask & kTensorMask)) return;
        if (ak_has_token_tables(&p.kv_tables) || p.q_tables.valid.data) mask_other_segments(scores);
        if (ak_has_bias_or_mask(&p)) apply_bias_and_mask(scores);
    }

    // Hides the keys outside each row's interval.
    template <bool kAllOptions> DEVICE void mask_by_position(Scores &scores) const {
        int begin[kRows], end[kRows]; // in steps
        bool masks_left = false;
        unrolled_for (int r = 0; r < kRows; r++) {
            ak_query_mask query = kAllOptions && has_interval_tables() ? query_mask(r) : position_mask(r);
            ak_range range = ak_range_of(query.first, query.last, query.limit);
            begin[r] = range.begin - lane_key();
            end[r] = range.end - lane_key();
            masks_left |= begin[r] > 0;
        }
        for_each_element(scores, [&](float &s, int r, int step) { s = step < end[r] ? s : -INFINITY; });
        if (warp_any(masks_left))
            for_each_element(scores, [&](float &s, int r, int step) { s = step >= begin[r] ? s : -INFINITY; });
    }

    DEVICE void mask_hidden_pages(Scores &scores) const {
        for_each_element(scores, [&](float &s, int, int step) {
            s = hidden->words[step / 32] >> AccFragment::first_column() >> step % 32 & 1 ? -INFINITY : s;
        });
    }

    // Each lane looks up the 64 bits of one row of one mask tile, and shuffles spread them.
    DEVICE void mask_sparse(Scores &scores) const {
        constexpr int kMaskTiles = (16 * kFragments + kMaskTile - 1) / kMaskTile;
        static_assert(16 * kMaskTiles <= kWarpSize, "there is a lane for each row of each mask tile");
        const ak_sequence &sequence = work.sequence;
        QueryRow at = warp_row(lane_id() % 16);
        int key_tile = key / kMaskTile + lane_id() / 16 % kMaskTiles;
        bool exists = sequence.q.length && int64_t{key_tile} * kMaskTile < sequence.kv.length;
        unsigned long long bits = exists ? ak_sparse_bits(&p, sequence.index, at.head, at.token, key_tile) : 0;

        unsigned long long visible[kRows][kMaskTiles];
        unrolled_for (int r = 0; r < kRows; r++) {
            unrolled_for (int n = 0; n < kMaskTiles; n++)
                visible[r][n] = shfl(bits, AccFragment::row(r) + n * 16) >> lane_key() % kMaskTile;
        }
        for_each_element(scores, [&](float &s, int r, int step) {
            s = visible[r][step / kMaskTile] >> step % kMaskTile & 1 ? s : -INFINITY;
        });
    }

    // Each lane reads a few keys' segments, and gets the rest by shuffle.
    DEVICE void mask_other_segments(Scores &scores) const {
        const ak_sequence &sequence = work.sequence;
        if (!sequence.kv.length) return;
        int of_keys[(16 * kFragments + kWarpSize - 1) / kWarpSize];
        read_key_segments(of_keys, p, sequence, key);
        int of_rows[kRows];
        read_query_segments(of_rows, p, sequence, [&](int r) { return row(r).token; });

        int of_column;
        for_each_element(scores, [&](float &s, int r, int step) {
            if (r == 0) of_column = shfl(of_keys[step / kWarpSize], step % kWarpSize + AccFragment::first_column());
            s = of_column == of_rows[r] ? s : -INFINITY;
        });
    }

    // ---- The bias and the mask tensor ----

    DEVICE bool has_dense_key_axis() const {
        bool dense_bias = !p.bias.data || p.bias.key_stride == ak_float_bytes(p.bias.type);
        return dense_bias && (!p.mask.data || p.mask.key_stride == 1);
    }

    // The entry for row r and the lane's first key.
    DEVICE const char *first_entry(const ak_score_table &table, int r) const {
        return ak_score_row(&table, work.sequence.index, row(r).head, row(r).token) + lane_key() * table.key_stride;
    }

    // A select, where adding -inf would do, keeps a hidden key's NaN out.
    static DEVICE float add_bias(float score, float bias, float scale) {
        return bias == -INFINITY ? bias : score + ak_scale_bias(bias, scale);
    }

    // Calls visit(score, entry) along row r of a table whose key axis is dense.
    template <typename Entry, typename Visit>
    DEVICE void along_row(Scores &scores, const ak_score_table &table, int r, Visit visit) const {
        const Entry *entries = reinterpret_cast<const Entry *>(first_entry(table, r));
        int end = work.sequence.kv.length - lane_key();
        for_each_element(scores, [&](float &s, int row_of_s, int step) {
            if (step % 16 == 0) sched_barrier();
            if (row_of_s == r) visit(s, step < end ? entries[step] : Entry{});
        });
    }

    // An unscaled f16 bias over a whole tile, as llama.cpp gives, loads two entries at a time and checks no bounds.
    DEVICE bool is_plain_f16_bias() const {
        return AccFragment::column_step(1) == 1 && p.bias.type == AK_F16 && !p.mask.data && !p.bias_scale.data &&
               address_bits(p.bias) % 4 == 0 && key <= work.sequence.kv.length - 16 * kFragments;
    }

    DEVICE void add_plain_f16_bias(Scores &scores) const {
        const uint32_t *pairs[kRows];
        unrolled_for (int r = 0; r < kRows; r++) pairs[r] = reinterpret_cast<const uint32_t *>(first_entry(p.bias, r));
        for_each_element(scores, [&](float &s, int r, int step) {
            float bias = unpack(AK_F16, pairs[r][step / 2] >> step % 2 * 16);
            s = bias == -INFINITY ? bias : s + bias;
        });
    }

    DEVICE void apply_bias_and_mask(Scores &scores) const {
        if (is_plain_f16_bias()) {
            add_plain_f16_bias(scores);
            return;
        }
        unrolled_for (int r = 0; r < kRows; r++) {
            float scale = ak_head_value(&p.bias_scale, row(r).head, 1);
            if (p.bias.type == AK_F32) {
                along_row<float>(scores, p.bias, r, [&](float &s, float bias) { s = add_bias(s, bias, scale); });
            } else if (p.bias.data) {
                along_row<uint16_t>(scores, p.bias, r, [&](float &s, uint16_t bias) {
                    s = add_bias(s, unpack(p.bias.type, bias), scale);
                });
            }
            if (p.mask.data)
                along_row<char>(scores, p.mask, r, [](float &s, char visible) { s = visible ? s : -INFINITY; });
        }
    }

    // Everything but sparsity, for the rare calls with key positions or a strided key axis. A rolled loop over the
    // fragments keeps its code short and its registers few.
    DEVICE void apply_element_by_element(Scores &scores) const {
        unrolled_for (int r = 0; r < kRows; r++) {
            const char *bias_row = first_entry(p.bias, r);
            const char *mask_row = first_entry(p.mask, r);
            float scale = ak_head_value(&p.bias_scale, row(r).head, 1);
            float slope = p.kv_tables.positions.data ? ak_head_value(&p.alibi_slopes, row(r).head, 0) : 0;
            ak_query_mask query = query_mask(r);
            rolled_for (int n = 0; n < kFragments; n++) {
                unrolled_for (int c = 0; c < AccFragment::kColumns; c++) {
                    int step = 16 * n + AccFragment::column_step(c);
                    float term = -INFINITY;
                    if (step < query.limit - lane_key()) {
                        ak_key_info info = ak_key_info_at(&p, &work.sequence, lane_key() + step);
                        float bias = p.bias.data ? read_bias(p.bias.type, bias_row + step * p.bias.key_stride) : 0;
                        term = add_bias(-slope * ak_distance(query.position, info.position), bias, scale);
                        bool visible =
                            ak_is_visible(query, info) && (!p.mask.data || mask_row[step * p.mask.key_stride]);
                        term = visible ? term : -INFINITY;
                    }
                    // Registers cannot be indexed by n at run time.
                    unrolled_for (int m = 0; m < kFragments; m++) {
                        if (m == n) scores[m](r, c) = term == -INFINITY ? term : scores[m](r, c) + term;
                    }
                }
            }
        }
    }
};

} // namespace ak
