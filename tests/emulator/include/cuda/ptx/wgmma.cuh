// Stands in for src/cuda/ptx/wgmma.cuh.
#pragma once

#include "cuda/mma.cuh"
#include "hopper/wgmma.h"

namespace ak::sm90 {

enum class e4m3 : uint8_t {};

template <typename T, int kFragments> struct Wgmma {
    static constexpr auto kOperandType = static_cast<ak_type>(sizeof(T) == 1 ? AK_FP8_E4M3 : kType<T>);

    template <bool kTransposeB, bool kTransposeA = false>
    static void issue(AccFragment *acc, uint64_t a, uint64_t b, bool accumulate) {
        emulator::wgmma_issue(
            {kOperandType, 16 * kFragments, acc->values, nullptr, a, b, kTransposeA, kTransposeB, accumulate});
    }

    template <bool kTransposeB>
    static void issue(AccFragment *acc, const OperandFragment &a, uint64_t b, bool accumulate) {
        emulator::wgmma_issue(
            {kOperandType, 16 * kFragments, acc->values, a.pairs, 0, b, false, kTransposeB, accumulate});
    }
};

using emulator::wgmma_commit;
template <int kPending, int kFragments> void wgmma_wait(AccFragment (&)[kFragments]) { emulator::wgmma_wait(kPending); }

inline char *constant_smem() { return dynamic_smem(); }
inline void check_constant_smem() {}

inline void wgmma_fence() {}
template <int kFragments> void fence_accumulators(AccFragment (&)[kFragments]) {}
inline void fence_operand(OperandFragment &) {}

} // namespace ak::sm90
