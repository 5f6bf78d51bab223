// The fused backward kernel's main loop for heads of up to 128 channels. A CTA keeps 128 keys, 64 in each warpgroup.
//
//   dV += P^T dO     dK += dS^T Q       both from registers
//   dQ += dS K       through smem, over both warpgroups' keys
//
// The warpgroups take turns at the tensor cores, so that one's softmax runs under the other's GEMMs:
//
//   warpgroup 0   | dQ(n-1) dV(n) dK(n) S(n+1) dP(n+1) | softmax(n+1) ................... |
//   warpgroup 1   | softmax(n) ....................... | dQ(n-1) dV(n) dK(n) S(n+1) dP(n+1) |
//
// Each has half of a step's dQ: one of two query tiles, or half of the channels of the only one.
#pragma once

#include "cuda/sm90/backward/fused/warpgroup.cuh"

namespace ak::sm90::fused {

template <typename Config> class KeyHalf : public Warpgroup<Config> {
    using Base = Warpgroup<Config>;
    using Base::index, Base::params, Base::smem;

  public:
    using Base::Base;

    DEVICE void run() {
        Step step = start();
        int previous_tile = kNoTile;
        for (; warp_any(step.paths[0] != kNoStep); n++) {
            int stage = n % kStages;
            int next_stage = (n + 1) % kStages;
            softmax(stage, step);

            ping_pong.wait_turn();
            issue_previous_dq();
            issue_dv_dk(stage);
            fence_proxy_async(); // for dS. It also waits for this thread's atomics, which here are a whole step old
            Step next = wait_for_step(next_stage, (n + 1) / kStages);
            wgmma_wait<1>(dQ);
            add_dq(previous_tile);
            this->issue_scores(S, smem.K, smem.Q[next_stage]); // on stale smem after the last step
            wgmma_wait<1>(dK);
            fence_accumulators(dV);
            this->issue_scores(dP, smem.V, smem.dO[next_stage]);
            ping_pong.pass_turn();

            Config::sync(); // in the second warpgroup, it frees the stage
            if (this->is_loader) this->loader.load_step(stage);
            sync_warp();
            wait_for_scores();
            previous_tile = step.dq_tile;
            step = next;
        }

        ping_pong.wait_turn();
        issue_previous_dq();
        if (!ping_pong.is_last()) ping_pong.pass_turn();
        wgmma_wait<0>(dQ);
        add_dq(previous_tile);
        this->store_dk_dv(dK, dV);
    }

  private:
    using T = typename Config::T;
    using Scores = typename Config::Scores;
    static constexpr int kWidth = Config::kHeadSize;
    static constexpr int kStages = Config::kStages;
    static constexpr int kStepTiles = Config::kStepTiles;
    static constexpr int kTileFragments = kTileQueries / 16;
    static constexpr int kStepFragments = kStepTiles * kTileFragments;
    static constexpr int kDqChannels = kWidth * kStepTiles / kWarpgroups;

    // What is kept in registers of a step.
    struct Step {
        Path paths[kStepTiles];
        int dq_tile;
    };

    PingPong<kWarpgroups> ping_pong = {index};
    uint32_t n = 0; // the step

    // Each warp holds 16 keys of all but dQ, of which it holds 16 queries.
    AccFragment S[kStepFragments], dP[kStepFragments];
    OperandFragment P[kStepFragments], dS[kStepFragments];
    AccFragment dK[kWidth / 16] = {}, dV[kWidth / 16] = {};
    AccFragment dQ[kDqChannels / 16];

    // Computes the first step's S and dP.
    DEVICE Step start() {
        if (ping_pong.is_last()) ping_pong.pass_turn(); // warpgroup 0 goes first
        this->start_loading();

        ping_pong.wait_turn();
        Step first = wait_for_step(0, 0);
        this->issue_scores(S, smem.K, smem.Q[0]);
        this->issue_scores(dP, smem.V, smem.dO[0]);
        ping_pong.pass_turn();
        wait_for_scores();
        return first;
    }

    DEVICE Step wait_for_step(int stage, uint32_t phase) {
        smem.full[stage].wait(phase % 2);
        Step step;
        step.dq_tile = smem.tiles[stage][index % kStepTiles].number;
        unrolled_for (int tile = 0; tile < kStepTiles; tile++) {
            step.paths[tile] = this->path_of(stage, tile);
            // The first warpgroup is the first to read them.
            if (!warp_any(index == 0 && smem.tiles[stage][tile].flags & kShortTile)) continue;
            this->zero_missing_queries(stage, tile);
            Config::sync();
        }
        return step;
    }

    DEVICE void wait_for_scores() {
        wgmma_wait<0>(S);
        fence_accumulators(dP);
    }

    DEVICE auto &dS_transposed(uint32_t step, int tile) const {
        return smem.scores[(step * kStepTiles + tile) % Config::kScoreTiles];
    }

    DEVICE void softmax(int stage, Step step) {
        unrolled_for (int tile = 0; tile < kStepTiles; tile++) {
            int first = tile * kTileFragments;
            this->apply_softmax(reinterpret_cast<Scores &>(S[first]), reinterpret_cast<Scores &>(dP[first]), stage,
                                tile, step.paths[tile]);
            int lane = opaque(lane_id());
            unrolled_for (int j = 0; j < kTileFragments; j++) {
                P[first + j] = Mma<T>::to_a(S[first + j]);
                dS[first + j] = Mma<T>::to_a(dP[first + j]);
                this->store_scores(dS_transposed(n, tile), j, dS[first + j], lane);
            }
        }
        unrolled_for (OperandFragment &fragment : P) fence_operand(fragment);
    }

    // Of the step before, whose dS both warpgroups have stored by now. Step 0 drops the result.
    DEVICE void issue_previous_dq() {
        int own = this->uniform(index);
        uint32_t previous = n + Config::kScoreTiles - 1;
        this->issue_dq(dQ, dS_transposed(previous, own % kStepTiles), own / kStepTiles * kDqChannels);
    }

    DEVICE void issue_dv_dk(int stage) {
        constexpr bool kTransposed = true; // the sum runs over the rows of Q and dO
        using Gemm = Wgmma<T, kWidth / 16>;
        wgmma_fence();
        unrolled_for (int j = 0; j < kStepFragments; j++)
            Gemm::template issue<kTransposed>(dV, P[j], smem.dO[stage].descriptor(16 * j, 0), true);
        unrolled_for (int j = 0; j < kStepFragments; j++)
            Gemm::template issue<kTransposed>(dK, dS[j], smem.Q[stage].descriptor(16 * j, 0), true);
        wgmma_commit();
    }

    DEVICE void add_dq(int tile) const {
        if (warp_any(tile != kNoTile)) params.dq.template add<kWidth>(tile, index / kStepTiles, dQ);
    }
};

} // namespace ak::sm90::fused
