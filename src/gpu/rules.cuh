// Applies scale, cap, bias and visibility to a strip of scores: 16 query rows by kBlocks * 16 keys.
#pragma once

#include "gpu/walk.cuh"

namespace ak {

// Whether a call needs more than a positive scale, lengths and position rules.
inline bool needs_general_rules(const ak_attention &p) {
    return TileMap::needed(p) || p.softcap != 0 || p.alibi_slopes.data || p.k_scale.data || !(p.scale > 1e-30f);
}

// Calls visit(value, r, step) for each of a lane's elements; its column is Block::first_column() + step.
template <int kBlocks, typename Visit> DEVICE void for_each(Block (&strip)[kBlocks], Visit visit) {
    unrolled_for (int n = 0; n < kBlocks; n++)
        unrolled_for (int c = 0; c < Block::kColumns; c++)
            unrolled_for (int r = 0; r < Block::kRows; r++) visit(strip[n](r, c), r, 16 * n + Block::column_step(c));
}

// Scores are `unit` times the strip's values. Where they are `biased` they may be as large as a float gets.
struct Scaling {
    float unit;
    bool biased;
};

template <int kBlocks> class Rules {
  public:
    using Strip = Block[kBlocks];

    DEVICE Rules(const Job &job, const Work &work, int first_row, int key)
        : job(job), p(job.problem), work(work), first_row(first_row), key(key) {}

    template <bool kGeneral, bool kPrecise = false> DEVICE Scaling apply(Strip &scores, bool altered) const {
        if constexpr (kGeneral) {
            float scale = p.scale * ak_head_value(&p.k_scale, work.kv_head, 1);
            Scaling scaling = {scale, kPrecise || !(scale > 1e-30f) || p.alibi_slopes.data || (altered && p.bias.data)};
            if (p.softcap != 0) {
                float inner = scale / p.softcap;
                for_each(scores, [&](float &s, int, int) { s = kPrecise ? tanhf(s * inner) : fast_tanh(s * inner); });
                scaling.unit = p.softcap;
            }
            if (scaling.biased) {
                for_each(scores, [&](float &s, int, int) { s *= scaling.unit; });
                scaling.unit = 1;
            }
            if (p.alibi_slopes.data && !p.keys.positions.data) add_alibi(scores);
            if (altered && p.bias.type == AK_F32)
                add_bias(scores, AK_F32);
            else if (altered && p.bias.data)
                add_bias(scores, p.bias.type == AK_F16 ? AK_F16 : AK_BF16);
            if (altered && p.mask.data) apply_mask(scores);
            if (ak_has_token_rules(&p.keys) && (altered || (p.alibi_slopes.data && p.keys.positions.data)))
                apply_key_rules(scores);
            else if (altered)
                hide_out_of_range<true>(scores);
            return scaling;
        } else {
            if (altered) hide_out_of_range<false>(scores);
            return {p.scale, false};
        }
    }

  private:
    const Job &job;
    const ak_attention &p;
    const Work &work;
    int first_row, key;

    // Rows past the sequence's length come out as zeros anyway, so they borrow the rules of its last query.
    DEVICE Row row(int r) const {
        Row result = job.tiling.row(work, first_row + Block::row(r));
        result.token = ak_min(result.token, ak_max(work.sequence.q.length - 1, 0));
        return result;
    }

    template <bool kGeneral = true> DEVICE ak_query query(int r) const {
        const ak_sequence *s = &work.sequence;
        if constexpr (kGeneral) return ak_query_at(&p, s, row(r).token);
        return ak_query_from(&p, s, ak_default_position(&p, s, row(r).token));
    }

    DEVICE int lane_key() const { return key + Block::first_column(); }

    template <bool kGeneral> DEVICE void hide_out_of_range(Strip &scores) const {
        int begin[Block::kRows], end[Block::kRows];
        unrolled_for (int r = 0; r < Block::kRows; r++) {
            ak_query q = query<kGeneral>(r);
            ak_range range = ak_range_of(q.first, q.last, q.limit);
            begin[r] = range.begin - lane_key();
            end[r] = range.end - lane_key();
        }
        for_each(scores, [&](float &s, int r, int step) { s = step >= begin[r] && step < end[r] ? s : -INFINITY; });
    }

    DEVICE void add_alibi(Strip &scores) const {
        float slope[Block::kRows], offset[Block::kRows];
        unrolled_for (int r = 0; r < Block::kRows; r++) {
            slope[r] = ak_head_value(&p.alibi_slopes, row(r).head, 0);
            offset[r] = static_cast<float>(int64_t{query(r).position} - lane_key());
        }
        for_each(scores, [&](float &s, int r, int step) { s -= slope[r] * fabsf(offset[r] - step); });
    }

    // Calls visit(score, r, entry, exists); the entries of keys past the sequence may not be read.
    template <typename Visit> DEVICE void for_each_entry(Strip &scores, const ak_pairs &pairs, Visit visit) const {
        const char *entries[Block::kRows];
        unrolled_for (int r = 0; r < Block::kRows; r++)
            entries[r] = ak_pair_row(&pairs, work.sequence.index, row(r).head, row(r).token) + lane_key() * pairs.key;
        int end = work.sequence.kv.length - lane_key(), reached[Block::kRows] = {};
        for_each(scores, [&](float &s, int r, int step) {
            entries[r] += (step - reached[r]) * pairs.key; // offsets from the start would each claim two registers
            reached[r] = step;
            visit(s, r, entries[r], step < end);
        });
    }

    DEVICE void add_bias(Strip &scores, int32_t type) const {
        float scale[Block::kRows];
        unrolled_for (int r = 0; r < Block::kRows; r++) scale[r] = ak_head_value(&p.bias_scale, row(r).head, 1);
        for_each_entry(scores, p.bias, [&](float &s, int r, const char *entry, bool exists) {
            float bias = exists ? read_bias(type, entry) : 0;
            s = bias == -INFINITY ? bias : s + ak_scale_bias(bias, scale[r]); // a select keeps a hidden key's NaN out
        });
    }

    DEVICE void apply_mask(Strip &scores) const {
        for_each_entry(scores, p.mask, [](float &s, int, const char *entry, bool exists) {
            char visible = exists ? *entry : 0;
            s = visible ? s : -INFINITY;
        });
    }

    // Each lane reads a few keys' tensors, and the rest arrive by shuffle.
    DEVICE void apply_key_rules(Strip &scores) const {
        constexpr int kHeld = (16 * kBlocks + kLanes - 1) / kLanes;
        ak_key held[kHeld];
        unrolled_for (int n = 0; n < kHeld; n++) {
            int j = key + n * kLanes + lane_id();
            held[n] = j < work.sequence.kv.length ? ak_key_at(&p, &work.sequence, j) : ak_key{j, 0, -1};
        }
        ak_query queries[Block::kRows];
        float slope[Block::kRows];
        unrolled_for (int r = 0; r < Block::kRows; r++) {
            queries[r] = query(r);
            slope[r] = p.keys.positions.data ? ak_head_value(&p.alibi_slopes, row(r).head, 0) : 0;
        }
        ak_key k;
        for_each(scores, [&](float &s, int r, int step) {
            int lane = step % kLanes + Block::first_column();
            const ak_key &source = held[step / kLanes];
            if (r == 0) k = {lane_key() + step, from_lane(source.position, lane), from_lane(source.segment, lane)};
            s = ak_sees(queries[r], k) ? s - slope[r] * ak_distance(queries[r].position, k.position) : -INFINITY;
        });
    }
};

} // namespace ak
