// Dropout on a warp's P, once that is rounded and packed in pairs.
//
// One Philox call decides eight keys of a row, and its word t decides the pair that lane t of the row's quad holds. So
// the lanes of a quad share out the calls, reduce each word to two keep bits, and exchange those.
#pragma once

#include "cuda/sm90/keep_bits.cuh"
#include "gpu/attention/params.cuh"

namespace ak::sm90 {

// `first_row` is the warp's first in the work tile, and `key` the KV tile's first.
template <int kFragments>
DEVICE void apply_dropout(OperandFragment (&probabilities)[kFragments], const AttentionParams &params,
                          const WorkTile &work, int first_row, int key) {
    constexpr int kQuad = 4;
    constexpr int kRounds = kFragments / 2; // in each, a quad decides 32 keys of both its rows
    static_assert(kFragments % 2 == 0 && 2 * kRounds <= 8, "a lane's keep bits for another fill a byte of each half");
    const ak_attention &p = params.problem;
    int lane = opaque(lane_id());
    uint64_t seed = ak_dropout_seed(&p.dropout);
    uint32_t thresholds = p.dropout.threshold * 0x10001;
    ak_philox_words counters[2];
    unrolled_for (int r = 0; r < 2; r++) {
        QueryRow row = params.scheduler.row(work, first_row + lane / kQuad + 8 * r);
        uint32_t group = (static_cast<uint32_t>(p.first_key) + key) / 8 + lane % kQuad;
        counters[r] = ak_dropout_counter(&p.dropout, work.sequence.index, row.head, row.token, group);
    }

    uint32_t for_lane[kQuad] = {}; // the last call's bits lie at the top of each half
    rolled_for (int round = 0; round < kRounds; round++) {
        unrolled_for (ak_philox_words &counter : counters) {
            ak_philox_words random = philox(counter, seed);
            counter.x += kQuad;
            const uint32_t words[kQuad] = {random.x, random.y, random.z, random.w};
            unrolled_for (int t = 0; t < kQuad; t++)
                for_lane[t] = for_lane[t] >> 1 | (compare_halves(words[t], thresholds) & kTopBits);
        }
    }

    uint32_t for_low_lanes = for_lane[0] | for_lane[1] >> 8;
    uint32_t for_high_lanes = for_lane[2] | for_lane[3] >> 8;
    unrolled_for (int source = 0; source < kQuad; source++) {
        uint32_t low = shfl(for_low_lanes, (lane & -kQuad) + source);
        uint32_t high = shfl(for_high_lanes, (lane & -kQuad) + source);
        uint32_t keep = (lane & 2 ? high : low) << lane % 2 * 8;
        unrolled_for (int call = 0; call < 2 * kRounds; call++) {
            int group = call / 2 * kQuad + source;
            int r = call % 2;
            probabilities[group / 2].pairs[group % 2 * 2 + r] &= spread_top_bits(keep << (2 * kRounds - 1 - call));
        }
    }
}

} // namespace ak::sm90
