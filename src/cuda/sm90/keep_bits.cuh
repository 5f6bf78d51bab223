// What dropout needs in both passes, to turn each word from Philox into the keep bits of two keys.
#pragma once

#include "core/attention/dropout.h"
#include "cuda/mma.cuh"

namespace ak::sm90 {

constexpr uint32_t kTopBits = 0x80008000; // of the two halves of a word

// The top bit of each half says whether that half of `random` reaches the same half of `thresholds`.
DEVICE uint32_t compare_halves(uint32_t random, uint32_t thresholds) {
    uint32_t by_low_bits = (random | kTopBits) - (thresholds & ~kTopBits);
    return (random & ~thresholds) | (~(random ^ thresholds) & by_low_bits);
}

// Whether the threshold fits half a word, and a tile's keys are whole Philox calls.
inline bool has_regular_dropout(const ak_attention &p) { return p.dropout.threshold <= 0xffff && p.first_key % 8 == 0; }

} // namespace ak::sm90
