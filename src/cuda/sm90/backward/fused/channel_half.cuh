// The fused backward kernel's main loop for heads of over 128 channels. A CTA keeps 64 keys. Each warpgroup makes P^T
// and dS^T for half of a step's queries, and passes them through smem. It then has half of the channels of
//
//   dQ += dS K      dV += P^T dO      dK += dS^T Q
//
// Both go in step, and dQ's atomics run under the GEMMs that follow it:
//
//   | softmax(n) | dQ(n) dV(n) dK(n) S(n+1) dP(n+1) | softmax(n+1) |
#pragma once

#include "cuda/sm90/backward/fused/warpgroup.cuh"

namespace ak::sm90::fused {

template <typename Config> class ChannelHalf : public Warpgroup<Config> {
    using Base = Warpgroup<Config>;
    using Base::index, Base::params, Base::smem;

  public:
    using Base::Base;

    DEVICE void run() {
        this->start_loading();
        __syncthreads(); // for K's and V's zeros
        Path path = start_step(0);
        wait_for_scores();
        for (uint32_t n = 0; warp_any(path != kNoStep); n++) {
            int stage = n % kStages;
            softmax(stage, path);
            int tile = smem.tiles[stage][0].number;
            fence_proxy_async();
            __syncthreads();

            this->issue_dq(dQ, dS_transposed(), smem.K.column_of(this->uniform(index) * kHeadSlice));
            issue_gradient(dV, P_transposed(), smem.dO[stage]);
            issue_gradient(dK, dS_transposed(), smem.Q[stage]);
            wgmma_wait<2>(dQ);
            params.dq.template add<Config::kHeadSize>(tile, index, dQ);
            path = start_step(n + 1);

            wgmma_wait<2>(dK);
            fence_accumulators(dV);
            __syncthreads(); // it frees the stage, P and dS
            if (this->is_loader) this->loader.load_step(stage);
            sync_warp();
            wait_for_scores();
        }
        this->store_dk_dv(dK, dV);
    }

  private:
    using T = typename Config::T;
    static constexpr int kStages = Config::kStages;
    static constexpr int kHeadSlice = Config::kHeadSize / kWarpgroups;
    static constexpr int kValueSlice = Config::kValueSize / kWarpgroups;

    // Each warp holds 16 keys of all but dQ, of which it holds 16 queries.
    typename Config::Scores S, dP;
    AccFragment dK[kHeadSlice / 16] = {}, dV[kValueSlice / 16] = {};
    AccFragment dQ[kHeadSlice / 16];

    DEVICE auto &P_transposed() const { return smem.scores[0]; }
    DEVICE auto &dS_transposed() const { return smem.scores[1]; }

    // Waits for step n, and issues its S and dP. After the last step that is on stale smem.
    DEVICE Path start_step(uint32_t n) {
        int stage = n % kStages;
        smem.full[stage].wait(n / kStages % 2);
        Path path = this->path_of(stage, 0);
        if (warp_any(smem.tiles[stage][0].flags & kShortTile)) {
            if (index == 0) this->zero_missing_queries(stage, 0);
            __syncthreads();
        }
        this->issue_scores(S, smem.K, smem.Q[stage]);
        this->issue_scores(dP, smem.V, smem.dO[stage]);
        return path;
    }

    DEVICE void wait_for_scores() {
        wgmma_wait<0>(S);
        fence_accumulators(dP);
    }

    DEVICE void softmax(int stage, Path path) {
        this->apply_softmax(S, dP, stage, 0, path);
        int lane = opaque(lane_id());
        unrolled_for (int j = 0; j < Base::kScoreFragments; j++) {
            this->store_scores(P_transposed(), j, Mma<T>::to_a(S[j]), lane);
            this->store_scores(dS_transposed(), j, Mma<T>::to_a(dP[j]), lane);
        }
    }

    // dV += P^T dO, or dK += dS^T Q
    template <int kFragments, typename Weights, typename Rows>
    DEVICE void issue_gradient(AccFragment (&gradient)[kFragments], const Weights &weights, const Rows &rows) {
        constexpr bool kTransposed = true; // the sum runs over the rows of Q and dO
        int column = Rows::column_of(this->uniform(index) * 16 * kFragments);
        wgmma_fence();
        unrolled_for (int query = 0; query < kTileQueries; query += 16) {
            Wgmma<T, kFragments>::template issue<kTransposed>(gradient, weights.descriptor(0, query),
                                                              rows.descriptor(query, column), true);
        }
        wgmma_commit();
    }
};

} // namespace ak::sm90::fused
