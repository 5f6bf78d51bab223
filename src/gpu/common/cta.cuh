// A prefix sum over the threads of a CTA.
#pragma once

namespace ak {

template <typename T> struct CtaSums {
    T before; // over the lower threads
    T total;
};

// All threads call it. `warp_sums` is smem, with room for a T from each warp.
template <typename T> DEVICE CtaSums<T> cta_sums(T x, T *warp_sums) {
    T through_lane = warp_prefix_sum(x);
    __syncthreads(); // an earlier call may still be reading
    if (lane_id() == kWarpSize - 1) warp_sums[warp_id()] = through_lane;
    __syncthreads();

    T of_warp = lane_id() < blockDim.x / kWarpSize ? warp_sums[lane_id()] : 0;
    T through_warp = warp_prefix_sum(of_warp);
    return {shfl(through_warp - of_warp, warp_id()) + through_lane - x, shfl(through_warp, kWarpSize - 1)};
}

} // namespace ak
