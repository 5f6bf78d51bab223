// Dropout's keep bits for a warp's 16 keys of S^T.
//
// One Philox call decides eight keys of a query. The eight lanes with the same queries each hold one of those keys. So
// they share out the calls, reduce each to eight bits, and exchange those.
#pragma once

#include "cuda/sm90/backward/kernel.cuh"
#include "cuda/sm90/keep_bits.cuh"

namespace ak::sm90::fused {

template <int kFragments> class KeepBits {
  public:
    // The tile begins at the warp's first query and key.
    DEVICE KeepBits(const ak_attention &p, int sequence, ScoreTile tile) {
        int lane = opaque(lane_id());
        int key = lane / kQuad;
        uint32_t own = own_calls(p, sequence, tile, lane);
        int shift = key % 2 * 16 + key / 2 + 16 - kWords * kCalls;
        unrolled_for (int source = 0; source < kKeys; source++) {
            uint32_t of_key = shfl(own, kQuad * source + lane % kQuad) >> shift & kCallBits;
            bits |= of_key << position_of(source * kCalls);
        }
    }

    // Dropped values become zeros.
    DEVICE void apply(AccFragment (&scores)[kFragments]) const {
        unrolled_for (int n = 0; n < kKeys * kCalls; n++) {
            float &value = scores[n / 8].values[n % 8];
            value = bits >> position_of(n) & 1 ? value : 0;
        }
    }

  private:
    static constexpr int kQuad = 4;
    static constexpr int kKeys = 8;           // of a call
    static constexpr int kWords = 4;          // of a call
    static constexpr int kCalls = kFragments; // of a lane
    static constexpr uint32_t kCallBits = 0x1111 >> (16 - kWords * kCalls);
    static_assert(kCalls <= 4, "a lane's calls fill one register");

    uint32_t bits = 0;

    // The bit of the lane's value n, which is call n % kCalls of source n / kCalls.
    static DEVICE constexpr int position_of(int n) {
        int source = n / kCalls;
        return n % kCalls * kWords + source % kWords + source / kWords * 16;
    }

    // Even keys are in the low half and odd ones in the high half. The last word's bits lie at the top of each.
    static DEVICE uint32_t own_calls(const ak_attention &p, int sequence, ScoreTile tile, int lane) {
        uint64_t seed = ak_dropout_seed(&p.dropout);
        uint32_t thresholds = p.dropout.threshold * 0x10001;
        uint32_t own = 0;
        // Two calls at a time hide each other's latency. They are for neighbouring queries.
        rolled_for (int call = 0; call < kCalls; call += 2) {
            int n = lane / kQuad * kCalls + call;
            int query = tile.query + n / 4 * 8 + lane % kQuad * 2;
            uint32_t keys = (static_cast<uint32_t>(p.first_key) + tile.key) / kKeys + n / 2 % 2;
            unrolled_for (int i = 0; i < 2; i++) {
                ak_philox_words counter = ak_dropout_counter(&p.dropout, sequence, tile.head, query + i, keys);
                ak_philox_words random = philox(counter, seed);
                const uint32_t words[kWords] = {random.x, random.y, random.z, random.w};
                unrolled_for (uint32_t word : words) own = own >> 1 | (compare_halves(word, thresholds) & kTopBits);
            }
        }
        return own;
    }
};

} // namespace ak::sm90::fused
