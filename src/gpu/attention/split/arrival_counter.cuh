// Counts the CTAs that have stored a split's partial results, so that the last one can combine them all.
#pragma once

#include "gpu/common/base.cuh"

namespace ak {

// It lies in a workspace, which may hold anything, and zeroing it would take a launch. So a counter in use carries a
// 48-bit tag, and a word without the tag counts as 0. The last CTA removes the tag: the memory may serve others until
// the next launch, and they might overwrite the count alone.
class ArrivalCounter {
  public:
    // To be passed to `arrive`. Reading it early hides the latency.
    DEVICE unsigned long long peek() const { return *static_cast<const volatile unsigned long long *>(&word); }

    // One thread calls it, after a barrier that follows the CTA's stores. True for the last of `expected` CTAs, which
    // sees the stores of them all after one more barrier.
    DEVICE bool arrive(unsigned long long peeked, int expected) {
        // A word without the tag changes only by gaining it. So if this fails, another CTA has done it.
        if (peeked >> kCountBits != kZero >> kCountBits) atomicCAS(&word, peeked, kZero);
        bool is_last = atomic_add_acq_rel(&word, 1) + 1 == kZero + expected;
        if (is_last) word = 0;
        return is_last;
    }

  private:
    static constexpr int kCountBits = 16;
    static constexpr unsigned long long kZero = 0xffa7c3e15b9d0000; // as floats, a NaN that no arithmetic gives

    unsigned long long word;
};

} // namespace ak
