// Stores a row of a warp's accumulators. The branch on the type is outside the loop, so that the stores overlap.
#pragma once

#include "gpu/common/fragments.cuh"

namespace ak {

// Stores up to `count` values of a lane's row r, at an address aligned to 16 bytes.
template <int32_t kOutType, int kFragments>
DEVICE void store_aligned_row(const AccFragment (&out)[kFragments], char *to, int r, int count) {
    unrolled_for (int n = 0; n < kFragments; n++)
        out[n].store_row(kOutType, to + 16 * n * ak_float_bytes(kOutType), r, count - 16 * n);
}

template <int kFragments>
DEVICE void store_aligned_row(int32_t type, const AccFragment (&out)[kFragments], char *to, int r, int count) {
    if (type == AK_F32)
        store_aligned_row<AK_F32>(out, to, r, count);
    else if (type == AK_F16)
        store_aligned_row<AK_F16>(out, to, r, count);
    else
        store_aligned_row<AK_BF16>(out, to, r, count);
}

} // namespace ak
