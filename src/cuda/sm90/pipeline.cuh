// How the specialised warps of a CTA hand work to each other.
#pragma once

#include "cuda/ptx/mbarrier.cuh"
#include "cuda/ptx/warpgroup.cuh"
#include "cuda/sm90/tile.cuh"

namespace ak::sm90 {

// The full and empty mbarriers of a ring of smem stages, between producer warps and consumer warps. Item n lies
// in stage n % kStages, and its phase is n / kStages. Each warp counts items for itself, and whole warps call these.
template <int kStages> struct Pipeline {
    Mbarrier full[kStages], empty[kStages];

    static DEVICE uint32_t stage(uint32_t n) { return n % kStages; }

    DEVICE void init(int consumer_warps, int producer_warps = 1) {
        unrolled_for (int i = 0; i < kStages; i++) {
            full[i].init(producer_warps);
            empty[i].init(consumer_warps);
        }
    }

    // Waits until all consumers have released item n - kStages. The first kStages items pass at once.
    DEVICE void producer_acquire(uint32_t n) { empty[stage(n)].wait(~(n / kStages) & 1); }

    // Comes before the copies: item n is full once TMA has copied `bytes` against the returned barrier.
    DEVICE Mbarrier &producer_commit(uint32_t n, int bytes) {
        if (lane_id() == 0) full[stage(n)].arrive_expect_tx(bytes);
        sync_warp();
        return full[stage(n)];
    }

    // Comes after plain writes to the stage.
    DEVICE void producer_commit_if(bool condition, uint32_t n) {
        sync_warp();
        if (condition && lane_id() == 0) full[stage(n)].arrive();
    }

    DEVICE bool is_full(uint32_t n) { return full[stage(n)].test(n / kStages & 1); }

    DEVICE void consumer_wait(uint32_t n) { full[stage(n)].wait(n / kStages & 1); }

    // Also waits for item m of another pipeline, in the time of one wait.
    DEVICE void consumer_wait_with(uint32_t n, Pipeline &other, uint32_t m) {
        full[stage(n)].wait_with(n / kStages & 1, other.full[stage(m)], m / kStages & 1);
    }

    DEVICE void consumer_release(uint32_t n) { consumer_release_if(true, n); }

    // Unlike a branch round consumer_release, it costs only a predicate.
    DEVICE void consumer_release_if(bool condition, uint32_t n) {
        sync_warp();
        if (condition && lane_id() == 0) empty[stage(n)].arrive();
    }
};

// Ping-pong scheduling: consumer warpgroups issue their GEMMs in turn, so that one's softmax runs under the others'
// GEMMs. Warpgroup w waits on named barrier 1 + w, at which the one before it arrives.
template <int kWarpgroups> struct PingPong {
    static constexpr int kBarrierThreads = 2 * kWarpgroupThreads;

    int warpgroup; // among the consumers

    DEVICE bool is_last() const { return warpgroup == kWarpgroups - 1; }
    DEVICE void wait_turn() const {
        if (kWarpgroups > 1) named_barrier_sync(1 + warpgroup, kBarrierThreads);
    }
    DEVICE void pass_turn() const {
        if (kWarpgroups > 1) named_barrier_arrive(is_last() ? 1 : 2 + warpgroup, kBarrierThreads);
    }
};

} // namespace ak::sm90
