// Shuffles, votes and reductions among the lanes of a warp. All 32 lanes must make each call together.
#pragma once

#include "cuda/ptx/target.cuh"

namespace ak {

constexpr unsigned kAllLanes = ~0u;

// shfl.sync.idx: the x of another lane.
template <typename T> DEVICE T shfl(T x, int lane) { return __shfl_sync(kAllLanes, x, lane); }

// shfl.sync.bfly: the x of lane lane_id() ^ lane_mask.
template <typename T> DEVICE T shfl_xor(T x, int lane_mask) { return __shfl_xor_sync(kAllLanes, x, lane_mask); }

// vote.sync.any
DEVICE bool warp_any(bool x) { return __any_sync(kAllLanes, x); }

// vote.sync.ballot: bit n is lane n's x.
DEVICE uint64_t ballot(bool x) { return __ballot_sync(kAllLanes, x); }

// The lowest lane where x holds, or -1.
DEVICE int first_lane(bool x) { return __ffs(__ballot_sync(kAllLanes, x)) - 1; }

// bar.warp.sync, which also orders the lanes' accesses to memory.
DEVICE void sync_warp() { __syncwarp(); }

#if !AK_BEFORE_SM80
#define AK_HAS_REDUX 1
// redux.sync.min
DEVICE int redux_min(int x) { return __reduce_min_sync(kAllLanes, x); }
#endif

} // namespace ak
