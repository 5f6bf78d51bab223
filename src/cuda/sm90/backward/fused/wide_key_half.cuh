// The fused backward kernel's main loop for heads of 192 channels and values of 128. A CTA keeps 128 keys, 64 in each
// warpgroup, since with fewer the atomics for dQ would be more than L2 can take.
//
// dK and dV then leave registers for only half of a step's scores, or for dQ. So a step has three parts in a row:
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
        for (uint32_t n = 0; warp_any(kind != kNoStep); n++) {
            auto &dS_transposed = smem.scores[n % Config::kScoreTiles];
            rolled_for (int query = 0; query < kTileQueries; query += Config::kScoreQueries)
                add_dk_dv(n, query, kind, dS_transposed);
            fence_proxy_async();
            wgmma_wait<0>(dK);
            fence_accumulators(dV);
            __syncthreads(); // it completes dS, and frees the stage

            // A wgmma's columns may not cross from the middle of one block into the next. So each warpgroup takes one
            // of the first two blocks, and half of the third.
            AccFragment dQ_block[kSwizzleColumns / 16];
            AccFragment dQ_half_block[kSwizzleColumns / 32];
            int half_block = 2 * kWarpgroups + index;
            this->issue_dq(dQ_block, dS_transposed, this->uniform(index) * kSwizzleColumns);
            this->issue_dq(dQ_half_block, dS_transposed, this->uniform(half_block) * kSwizzleColumns / 2);
            int tile = smem.tiles_of(n)[0].number;
            kind = wait_for_step(n + 1);
            wgmma_wait<1>(dQ_block);
            params.dq.template add<Config::kHeadSize>(tile, index, dQ_block);
            wgmma_wait<0>(dQ_half_block);
            params.dq.template add<Config::kHeadSize>(tile, half_block, dQ_half_block);
        }
        this->store_dk_dv(dK, dV);
    }

  private:
    using T = typename Config::T;
    static constexpr int kStages = Config::kStages;
    static constexpr int kFragments = Base::kScoreFragments;
    static_assert(Config::kHeadSize == 3 * kSwizzleColumns, "dQ is shared out as three blocks");

    // Each warp holds 16 keys.
    AccFragment dK[Config::kHeadSize / 16] = {}, dV[Config::kValueSize / 16] = {};

    // For half of the step's queries. It stores their dS, and leaves its last two GEMMs running.
    template <typename Tile> DEVICE void add_dk_dv(uint32_t n, int first_query, StepKind kind, Tile &dS_transposed) {
        int stage = n % kStages;
        typename Config::Scores S, dP;
        this->issue_scores(S, smem.K, smem.Q[stage], first_query);
        this->issue_scores(dP, smem.V, smem.dO[stage], first_query);
        wgmma_wait<0>(S);
        fence_accumulators(dP);

        if (warp_any(kind == kPlainStep)) {
            this->apply_plain_softmax(S, dP, n, 0, first_query);
        } else {
            Config::sync(); // the other half has read its masks
            this->apply_softmax(S, dP, n, 0, first_query);
        }
        OperandFragment P[kFragments], dS[kFragments];
        int lane = opaque(lane_id());
        unrolled_for (int j = 0; j < kFragments; j++) {
            P[j] = Mma<T>::to_a(S[j]);
            dS[j] = Mma<T>::to_a(dP[j]);
            fence_operand(P[j]);
            this->store_scores(dS_transposed, first_query + 16 * j, dS[j], lane);
        }
        this->issue_gradient(dV, P, smem.dO[stage], first_query);
        this->issue_gradient(dK, dS, smem.Q[stage], first_query);
        // Under those two GEMMs, the stage of the step before is filled again.
        if (first_query == 0 && n > 0) this->look_ahead(n - 1 + kStages);
    }
};

} // namespace ak::sm90::fused
