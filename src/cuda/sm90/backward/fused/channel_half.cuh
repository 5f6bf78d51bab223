// The fused backward kernel's main loop for heads of 256 channels. A CTA keeps 64 keys. Each warpgroup makes P^T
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
    using Base::index, Base::params, Base::smem, Base::wait_for_step;

  public:
    using Base::Base;

    DEVICE void run() {
        this->start_loading();
        __syncthreads(); // for K's and V's zeros
        StepKind kind = wait_for_step(0);
        issue_s(0);
        issue_dp(0);
        wait_for_scores();
        for (uint32_t n = 0; warp_any(kind != kNoStep); n++) {
            int stage = n % kStages;
            softmax(n, kind);
            int tile = smem.tiles_of(n)[0].number;
            Float4 *dq_sums = params.dq.template of_slice<Config::kHeadSize, kDqFragments>(tile, index);
            fence_proxy_async();
            __syncthreads();

            this->issue_dq(dQ, dS_transposed(), this->uniform(index) * kHeadSlice);
            issue_slice(dV, P_transposed(), smem.dO[stage]);
            kind = wait_for_step(n + 1); // before the atomics, behind which a read of smem would queue
            wgmma_wait<1>(dQ);
            add_quarter(dq_sums, 0);
            issue_slice(dK, dS_transposed(), smem.Q[stage]);
            add_quarter(dq_sums, 1);
            issue_s(n + 1); // on stale smem after the last step
            add_quarter(dq_sums, 2);
            issue_dp(n + 1);
            add_quarter(dq_sums, 3);

            wgmma_wait<2>(dK);
            fence_accumulators(dV);
            __syncthreads(); // it frees the stage, P and dS
            this->look_ahead(n + kStages);
            wait_for_scores();
        }
        this->store_dk_dv(dK, dV);
    }

  private:
    using T = typename Config::T;
    static constexpr int kStages = Config::kStages;
    static constexpr int kHeadSlice = Config::kHeadSize / kWarpgroups;
    static constexpr int kValueSlice = Config::kValueSize / kWarpgroups;
    static constexpr int kDqFragments = kHeadSlice / 16;

    // Each warp holds 16 keys of all but dQ, of which it holds 16 queries.
    typename Config::Scores S, dP;
    AccFragment dK[kHeadSlice / 16] = {}, dV[kValueSlice / 16] = {};
    AccFragment dQ[kDqFragments];

    DEVICE int first_query() const { return index * Config::kScoreQueries; }
    DEVICE auto &P_transposed() const { return smem.scores[0]; }
    DEVICE auto &dS_transposed() const { return smem.scores[1]; }

    DEVICE void add_quarter(Float4 *dq_sums, int i) const {
        Sums::add_part(dq_sums, dQ, i * kDqFragments / 4, (i + 1) * kDqFragments / 4);
    }

    DEVICE void issue_s(uint32_t n) {
        this->issue_scores(S, smem.K, smem.Q[n % kStages], this->uniform(first_query()));
    }

    DEVICE void issue_dp(uint32_t n) {
        this->issue_scores(dP, smem.V, smem.dO[n % kStages], this->uniform(first_query()));
    }

    DEVICE void wait_for_scores() {
        wgmma_wait<0>(S);
        fence_accumulators(dP);
    }

    DEVICE void softmax(uint32_t n, StepKind kind) {
        if (warp_any(kind == kPlainStep))
            this->apply_plain_softmax(S, dP, n, 0, first_query());
        else
            this->apply_softmax(S, dP, n, 0, first_query());
        uint32_t thread = this->opaque_thread();
        unrolled_for (int j = 0; j < Base::kScoreFragments; j++) {
            this->store_scores(P_transposed(), first_query() + 16 * j, Mma<T>::to_a(S[j]), thread);
            this->store_scores(dS_transposed(), first_query() + 16 * j, Mma<T>::to_a(dP[j]), thread);
        }
    }

    // dV += P^T dO, or dK += dS^T Q
    template <int kFragments, typename Weights, typename Rows>
    DEVICE void issue_slice(AccFragment (&gradient)[kFragments], const Weights &weights, const Rows &rows) {
        constexpr bool kTransposed = true; // the sum runs over the rows of Q and dO
        int column = this->uniform(index) * 16 * kFragments;
        wgmma_fence();
        unrolled_for (int query = 0; query < kTileQueries; query += 16) {
            Wgmma<T, kFragments>::template issue<kTransposed>(gradient, weights.descriptor(0, query),
                                                              rows.descriptor(query, column), true);
        }
        wgmma_commit();
    }
};

} // namespace ak::sm90::fused
