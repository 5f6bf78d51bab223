// Reductions and a prefix sum over the lanes of a warp, from the vendor's shuffles. All lanes must make each call.
#pragma once

namespace ak {

// A butterfly, which leaves the result in every lane.
template <typename T, typename Combine> DEVICE T warp_reduce(T x, Combine combine) {
    unrolled_for (int distance = 1; distance < kWarpSize; distance *= 2) x = combine(x, shfl_xor(x, distance));
    return x;
}

DEVICE int warp_min(int x) {
#if AK_HAS_REDUX
    return redux_min(x);
#else
    return warp_reduce(x, [](int a, int b) { return ak_min(a, b); });
#endif
}

// The complement reverses the order, and unlike negation cannot overflow.
DEVICE int warp_max(int x) { return ~warp_min(~x); }

DEVICE float warp_sum(float x) {
    return warp_reduce(x, [](float a, float b) { return a + b; });
}

// The sum over this lane and the lower ones.
template <typename T> DEVICE T warp_prefix_sum(T x) {
    int lane = opaque(lane_id()); // or a loop around the call would keep each distance's lane in a register
    unrolled_for (int distance = 1; distance < kWarpSize; distance *= 2) {
        T lower = shfl(x, (lane - distance) & (kWarpSize - 1));
        x += lane >= distance ? lower : 0;
    }
    return x;
}

} // namespace ak
