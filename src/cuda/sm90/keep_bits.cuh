// What dropout needs in both passes, to turn each word from Philox into the keep bits of two keys.
#pragma once

#include "core/attention/dropout.h"
#include "cuda/mma.cuh"
#include "cuda/ptx/mul_wide.cuh"

namespace ak::sm90 {

// As ak_philox, of whose 64-bit products nvcc makes half as many instructions again.
DEVICE ak_philox_words philox(ak_philox_words counter, uint64_t key) {
    unrolled_for (uint32_t round = 0; round < 10; round++) {
        uint32_t key_low = static_cast<uint32_t>(key) + round * 0x9e3779b9;
        uint32_t key_high = static_cast<uint32_t>(key >> 32) + round * 0xbb67ae85;
        Product of_x = mul_wide(counter.x, 0xd2511f53);
        Product of_z = mul_wide(counter.z, 0xcd9e8d57);
        counter = {of_z.high ^ counter.y ^ key_low, of_z.low, of_x.high ^ counter.w ^ key_high, of_x.low};
    }
    return counter;
}

constexpr uint32_t kTopBits = 0x80008000; // of the two halves of a word

// The top bit of each half says whether that half of `random` reaches the same half of `thresholds`.
DEVICE uint32_t compare_halves(uint32_t random, uint32_t thresholds) {
    uint32_t by_low_bits = (random | kTopBits) - (thresholds & ~kTopBits);
    return (random & ~thresholds) | (~(random ^ thresholds) & by_low_bits);
}

// Whether the threshold fits half a word, and a tile's keys are whole Philox calls.
inline bool has_regular_dropout(const ak_attention &p) { return p.dropout.threshold <= 0xffff && p.first_key % 8 == 0; }

} // namespace ak::sm90
