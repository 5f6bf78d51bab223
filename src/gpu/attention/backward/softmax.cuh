// The softmax's backward pass on one tile in registers. It turns Q K^T and dO V^T into P and dS:
//
//   S = softcap * tanh(scale * Q K^T / softcap) + bias - alibi, or -inf where hidden
//   P = exp(S - lse)      dS = P * (dropout(dO V^T) - delta)
#pragma once

#include "core/attention/dropout.h"
#include "gpu/attention/backward/config.cuh"
#include "gpu/attention/backward/tile_iterator.cuh"
#include "gpu/common/fragments.cuh"

namespace ak {

// Which scores dS is the gradient of. dQ and dK need it before the softcap, and dbias after.
enum class ScoreGradient { kBeforeSoftcap, kAfterSoftcap };

// A bit for each of the 32 keys from j on that query i sees, under every rule but the bias.
DEVICE uint32_t visible_key_bits(const ak_attention &p, const ak_sequence &sequence, int head, int i, int j,
                                 ak_query_mask query) {
    ak_query_bounds bounds = ak_bounds_of_query(query);
    ak_range keys = ak_visible_keys(&p, &bounds);
    int begin = ak_max(keys.begin - j, 0);
    int end = ak_min(keys.end - j, 32);
    if (begin >= end) return 0;
    uint32_t bits = (~0u << begin) & (~0u >> (32 - end));
    if (ak_is_sparse(&p)) bits &= ak_sparse_bits(&p, sequence.index, head, i, j / kMaskTile) >> j % kMaskTile;
    if (!ak_has_token_tables(&p.kv_tables) && !p.mask.data) return bits;

    const char *mask = ak_score_row(&p.mask, sequence.index, head, i) + j * p.mask.key_stride;
    rolled_for (int n = begin; n < end; n++) {
        bool hidden = !ak_is_visible(query, ak_key_info_at(&p, &sequence, j + n)) ||
                      (p.mask.data && !mask[n * p.mask.key_stride]);
        if (hidden) bits &= ~(1u << n);
    }
    return bits;
}

// Whether only causality, a window and the lengths hide keys.
inline bool has_band_mask(const ak_attention &p) {
    return !has_tile_flags(p) && !p.chunk.value && !p.causal_block.value;
}

// The same but for a bias, which is of 16 bits, in dense rows and not scaled.
inline bool has_band_mask_and_bias(ak_attention p) {
    bool is_dense = p.bias.data && p.bias.type != AK_F32 && p.bias.key_stride == 2 && !p.bias_scale.data;
    p.bias = {};
    return is_dense && has_band_mask(p);
}

template <typename Config> struct SoftmaxBackward {
    using Scores = typename Config::Scores;

    const ak_attention &p;
    const ak_sequence &sequence;
    ScoreTile tile;
    TileMasks &masks;
    const LseDelta<Config::kQueries> &rows;
    int first_column = 0; // of the tile, that the Scores hold

    // In place: S becomes P, with zeros where dropout drops it, and dP becomes dS. All the tile's threads call it.
    template <ScoreGradient kGradient> DEVICE void apply(Scores &S, Scores &dP, float scale, float value_scale) const {
        // Huge scores too must be scaled before lse is subtracted (huge_score.cuh).
        bool modified = (tile.flags & AK_TILE_MASKED) || p.alibi_slopes.data || rows.has_huge_lse();
        if (modified || p.dropout.threshold) fill_masks();

        // dP = dropout(dP) - delta
        if (p.dropout.threshold) apply_mask(dP, masks.dropout_keep, 0);
        for_each_score(dP, [&](float &dp, int i, int, int) { dp = fmaf(dp, value_scale, -rows.delta[i]); });

        // S = tanh(scale * S / softcap), whose derivative is 1 - S^2
        if (p.softcap != 0) {
            float tanh_scale = scale / p.softcap;
            for_each_element(S, [&](float &s, int, int) { s = softcap_tanh(s * tanh_scale); });
            if constexpr (kGradient == ScoreGradient::kBeforeSoftcap)
                combine(dP, S, [](float dp, float s) { return dp * (1 - s * s); });
            scale = p.softcap;
        }

        // S = scale * S + bias - alibi, masked. A full tile leaves its scale to the next step.
        if (modified) {
            modify_scores(S, scale);
            scale = 1;
        }

        // P = exp(S - lse), by one FMA. Where that would round too much, lse is subtracted first.
        float lse_factor = -AK_LOG2E;
        if (modified || kType<typename Config::T> == AK_F32) {
            for_each_score(S, [&](float &s, int i, int, int) { s = fmaf(s, scale, -rows.lse[i]); });
            scale = 1;
            lse_factor = 0;
        }
        for_each_score(
            S, [&](float &s, int i, int, int) { s = fast_exp2(fmaf(s, scale * AK_LOG2E, rows.lse[i] * lse_factor)); });

        // dS = P * dP
        combine(dP, S, [](float dp, float probability) { return dp * probability; });
        if (p.dropout.threshold) apply_mask(S, masks.dropout_keep, 0);
    }

    // The same for 16-bit operands, without softcap, ALiBi or a huge lse. It leaves masks and dropout to its caller.
    DEVICE void apply_plain(Scores &S, Scores &dP, float scale, float value_scale) const {
        for_each_score(
            S, [&](float &s, int i, int, int) { s = fast_exp2(fmaf(s, scale * AK_LOG2E, rows.lse[i] * -AK_LOG2E)); });
        for_each_score(dP, [&](float &dp, int i, int, int) { dp = fmaf(dp, value_scale, -rows.delta[i]); });
        combine(dP, S, [](float dp, float probability) { return dp * probability; });
    }

    // Before apply_plain, for a call that has_band_mask_and_bias: S = scale * S + bias. The tile must lie within the
    // sequence's ends.
    DEVICE void add_dense_bias(Scores &S, float scale) const {
        static_assert(kTransposed, "the columns are queries");
        const char *first = ak_score_row(&p.bias, sequence.index, tile.head, tile.query) + int64_t{2} * tile.key;
        auto add = [&](int32_t type) {
            for_each_score(S, [&](float &s, int i, int j, int) {
                const auto *row = reinterpret_cast<const uint16_t *>(first + i * p.bias.query_stride);
                s = fmaf(s, scale, unpack(type, row[j]));
            });
        };
        // The branch is outside the loop, so that the loads go out together.
        if (p.bias.type == AK_F16)
            add(AK_F16);
        else
            add(AK_BF16);
    }

    // After apply_plain, where only positions and the lengths hide keys. Key j less query i then lies in one interval.
    DEVICE void mask_band(Scores &P, Scores &dS) const {
        ak_query_mask first_query = ak_position_mask(&p, &sequence, ak_default_position(&p, &sequence, tile.query));
        auto in_tile = [&](int key) {
            return static_cast<int>(ak_max64(ak_min64(int64_t{key} - tile.key, kMaskTile), -kMaskTile));
        };
        int least = in_tile(first_query.first);
        int most = in_tile(first_query.last);
        int keys = in_tile(sequence.kv.length);
        if (!warp_any(least > 1 - kMaskTile || most < kMaskTile - 1 || keys < kMaskTile)) return;
        // One unsigned comparison tests both ends of the interval. A key past the end starts outside it.
        uint32_t width = ak_max(most - least, 0);
        auto mask = [&](float &x, int i, int j, int) {
            int from_least = j < keys && least <= most ? j - least : -1;
            x = static_cast<uint32_t>(from_least - i) <= width ? x : 0;
        };
        for_each_score(P, mask);
        for_each_score(dS, mask);
    }

  private:
    static constexpr bool kTransposed = Config::kTransposed;
    static constexpr int kFragments = sizeof(Scores) / sizeof(AccFragment);

    static DEVICE float softcap_tanh(float x) { return kType<typename Config::T> == AK_F32 ? tanhf(x) : fast_tanh(x); }

    // Calls visit(value, i, j, offset) with the query and the key of each of the lane's values, counted within the
    // tile. `offset` is a constant: the value's column less the lane's first.
    template <typename Visit> DEVICE void for_each_score(Scores &scores, Visit visit) const {
        for_each_element(scores, [&](float &value, int r, int offset) {
            int row = 16 * Config::warp() + AccFragment::row(r);
            int column = first_column + AccFragment::first_column() + offset;
            visit(value, kTransposed ? column : row, kTransposed ? row : column, offset);
        });
    }

    DEVICE void apply_mask(Scores &scores, const TileMasks::Bits &bits, float masked_value) const {
        for_each_score(scores, [&](float &value, int i, int j, int offset) {
            // j / 32, in a form that shows the compiler which values share a word.
            int word = kTransposed ? Config::warp() / 2 : offset / 32;
            value = (bits[i][word] >> j % 32) & 1 ? value : masked_value;
        });
    }

    // A thread makes one word of each mask. So the rules, and Philox, are compiled once and not for every value.
    DEVICE void fill_masks() const {
        static_assert(kBackwardThreads >= kMaskTile * (Config::kKeys / 32), "every word needs a thread");
        int n = Config::thread() % kMaskTile;
        int word = Config::thread() / kMaskTile;
        // opaque() keeps what follows from these from being held in registers through the main loop.
        int i = opaque(tile.query) + n;
        int j = opaque(tile.key) + 32 * word;
        if (n < Config::kQueries && word < Config::kKeys / 32) {
            if (p.bias.data) prefetch(bias_at(i, j));
            ak_query_mask query = i < sequence.q.length ? ak_query_mask_at(&p, &sequence, i) : ak_query_mask{};
            masks.q_positions[n] = query.position;
            masks.visible[n][word] = visible_key_bits(p, sequence, tile.head, i, j, query);
            if (p.dropout.threshold) masks.dropout_keep[n][word] = ak_keep_mask32(&p, sequence.index, tile.head, i, j);
        }
        if (word == 0 && p.alibi_slopes.data) {
            int key = tile.key + ak_min(n, sequence.kv.length - 1 - tile.key);
            masks.kv_positions[n] = ak_key_info_at(&p, &sequence, key).position;
        }
        Config::sync();
    }

    DEVICE void modify_scores(Scores &S, float scale) const {
        for_each_element(S, [&](float &s, int, int) { s = rounded_product(s, scale); });
        if (p.alibi_slopes.data) {
            float slope = ak_head_value(&p.alibi_slopes, tile.head, 0);
            for_each_score(S, [&](float &s, int i, int j, int) {
                s -= slope * ak_distance(masks.q_positions[i], masks.kv_positions[j]);
            });
        }
        if (p.bias.data && p.bias.type == AK_F32)
            add_bias<float>(S, [](float entry) { return entry; });
        else if (p.bias.data)
            add_bias<uint16_t>(S, [&](uint16_t entry) { return unpack(p.bias.type, entry); });
        // Rounding may leave a huge score above its lse.
        for_each_score(S, [&](float &s, int i, int, int) { s = s > rows.lse[i] ? rows.lse[i] : s; });
        apply_mask(S, masks.visible, -INFINITY);
    }

    // Past the sequence's ends it is the last.
    DEVICE const char *bias_at(int i, int j) const {
        const char *of_head = ak_score_row(&p.bias, sequence.index, tile.head, 0);
        return of_head + ak_min(i, sequence.q.length - 1) * p.bias.query_stride +
               ak_min(j, sequence.kv.length - 1) * p.bias.key_stride;
    }

    // A fragment's loads are in flight together, which a branch on the type between them would prevent. The loop over
    // the fragments stays rolled, which saves code and registers.
    template <typename Entry, typename ToFloat> DEVICE void add_bias(Scores &S, ToFloat to_float) const {
        float bias_scale = ak_head_value(&p.bias_scale, tile.head, 1);
        rolled_for (int n = 0; n < kFragments; n++) {
            Entry entries[AccFragment::kRows][AccFragment::kColumns];
            unrolled_for (int r = 0; r < AccFragment::kRows; r++) {
                unrolled_for (int c = 0; c < AccFragment::kColumns; c++) {
                    int row = 16 * Config::warp() + AccFragment::row(r);
                    int column = first_column + 16 * n + AccFragment::first_column() + AccFragment::column_step(c);
                    const char *entry =
                        bias_at(tile.query + (kTransposed ? column : row), tile.key + (kTransposed ? row : column));
                    entries[r][c] = *reinterpret_cast<const Entry *>(entry);
                }
            }
            unrolled_for (int r = 0; r < AccFragment::kRows; r++) {
                unrolled_for (int c = 0; c < AccFragment::kColumns; c++) {
                    float bias = ak_scale_bias(to_float(entries[r][c]), bias_scale);
                    // S[n](r, c) += bias, but registers can be indexed only by constants.
                    unrolled_for (int fragment = 0; fragment < kFragments; fragment++) {
                        if (fragment == n) S[fragment](r, c) += bias;
                    }
                }
            }
        }
    }
};

} // namespace ak
