// The fused backward kernel's main loop for heads of 192 channels and values of 128. A CTA keeps 128 keys, 64 in each
// warpgroup, since with fewer the atomics for dQ would be more than L2 can take.
//
// dK and dV then leave registers for only half of a step's scores. So a step has three parts in a row, and dQ's atomics
// run under the next step's first GEMMs:
//
//   | S dP softmax dV dK, of 32 queries | the same, of the other 32 | dQ, of half of the channels |
#pragma once

#include "cuda/sm90/backward/fused/warpgroup.cuh"

namespace ak::sm90::fused {

template <typename Config> class WideKeyHalf : public Warpgroup<Config> {
    using Base = Warpgroup<Config>;
    using Base::index, Base::params, Base::smem, Base::wait_for_step;

  public:
    using Base::Base;

    DEVICE void run() {
        this->start_loading();
        __syncthreads(); // for K's and V's zeros
        StepKind kind = wait_for_step(0);
        issue_s(0, 0);
        issue_dp(0, 0);
        wait_for_scores();

        // One loop takes both halves, so that the softmax is compiled once.
        for (uint32_t half = 0; warp_any(kind != kNoStep); half++) {
            uint32_t n = half / 2;
            int first_query = half % 2 * Config::kScoreQueries;
            issue_dk_dv(n, first_query, kind);
            if (first_query == 0) {
                // Under those two GEMMs, the stage of the step before is filled again.
                if (n > 0) this->look_ahead(n - 1 + kStages);
                issue_s(n, Config::kScoreQueries);
                issue_dp(n, Config::kScoreQueries);
                wait_for_scores();
            } else {
                kind = end_step(n);
            }
        }
        this->store_dk_dv(dK, dV);
    }

  private:
    using T = typename Config::T;
    static constexpr int kStages = Config::kStages;
    static constexpr int kFragments = Base::kScoreFragments;
    static constexpr int kBlockFragments = kSwizzleColumns / 16;
    static_assert(Config::kHeadSize == 3 * kSwizzleColumns, "dQ is shared out as three blocks");

    // Each warp holds 16 keys.
    typename Config::Scores S, dP;
    AccFragment dK[Config::kHeadSize / 16] = {}, dV[Config::kValueSize / 16] = {};

    DEVICE auto &dS_transposed(uint32_t n) const { return smem.scores[n % Config::kScoreTiles]; }

    DEVICE void issue_s(uint32_t n, int first_query) {
        this->issue_scores(S, smem.K, smem.Q[n % kStages], first_query);
    }

    DEVICE void issue_dp(uint32_t n, int first_query) {
        this->issue_scores(dP, smem.V, smem.dO[n % kStages], first_query);
    }

    DEVICE void wait_for_scores() {
        wgmma_wait<0>(S);
        fence_accumulators(dP);
        fence_accumulators(dK);
        fence_accumulators(dV);
    }

    // For half of the step's queries, whose dS it also stores.
    DEVICE void issue_dk_dv(uint32_t n, int first_query, StepKind kind) {
        if (warp_any(kind == kPlainStep)) {
            this->apply_plain_softmax(S, dP, n, 0, first_query);
        } else {
            Config::sync(); // the other half has read its masks
            this->apply_softmax(S, dP, n, 0, first_query);
        }
        OperandFragment P[kFragments], dS[kFragments];
        uint32_t thread = this->opaque_thread();
        unrolled_for (int j = 0; j < kFragments; j++) {
            P[j] = Mma<T>::to_a(S[j]);
            dS[j] = Mma<T>::to_a(dP[j]);
            fence_operand(P[j]);
            this->store_scores(dS_transposed(n), first_query + 16 * j, dS[j], thread);
        }
        this->issue_gradient(dV, P, smem.dO[n % kStages], first_query);
        this->issue_gradient(dK, dS, smem.Q[n % kStages], first_query);
    }

    // Adds the step's dQ, and makes the first S and dP of the next step, whose kind it returns.
    DEVICE StepKind end_step(uint32_t n) {
        fence_proxy_async();
        wgmma_wait<0>(dK);
        fence_accumulators(dV);
        __syncthreads(); // it completes dS, and frees the stage

        // A wgmma's columns may not cross from the middle of one block into the next. So each warpgroup takes one of
        // the first two blocks, and half of the third.
        AccFragment dQ_half_block[kBlockFragments / 2];
        AccFragment dQ_block[kBlockFragments];
        int half_block = 2 * kWarpgroups + index;
        this->issue_dq(dQ_half_block, dS_transposed(n), this->uniform(half_block) * kSwizzleColumns / 2);
        int tile = smem.tiles_of(n)[0].number;
        StepKind next = wait_for_step(n + 1);
        this->issue_dq(dQ_block, dS_transposed(n), this->uniform(index) * kSwizzleColumns);
        wgmma_wait<1>(dQ_half_block);
        params.dq.template add<Config::kHeadSize>(tile, half_block, dQ_half_block);

        Float4 *dq_sums = params.dq.template of_slice<Config::kHeadSize, kBlockFragments>(tile, index);
        wgmma_wait<0>(dQ_block);
        Sums::add_part(dq_sums, dQ_block, 0, 1);
        issue_s(n + 1, 0); // on stale smem after the last step
        Sums::add_part(dq_sums, dQ_block, 1, 3);
        issue_dp(n + 1, 0);
        Sums::add_part(dq_sums, dQ_block, 3, kBlockFragments);
        wait_for_scores();
        return next;
    }
};

} // namespace ak::sm90::fused
