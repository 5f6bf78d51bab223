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
// Each has half of a step's dQ: one of two query tiles, or half of the channels of the only one. Its atomics go out
// between the GEMMs of the turn.
#pragma once

#include "cuda/sm90/backward/fused/warpgroup.cuh"

namespace ak::sm90::fused {

template <typename Config> class KeyHalf : public Warpgroup<Config> {
    using Base = Warpgroup<Config>;
    using Base::index, Base::params, Base::smem, Base::wait_for_step;

  public:
    using Base::Base;

    DEVICE void run() {
        StepKind kind = start();
        if (warp_any(kind == kNoStep)) return this->store_dk_dv(dK, dV);
        Float4 *dq_sums;
        while (true) {
            int stage = n % kStages;
            int next_stage = (n + 1) % kStages;
            softmax(kind);
            dq_sums = previous_sums();
            kind = wait_for_step(n + 1);

            ping_pong.wait_turn();
            issue_previous_dq();
            this->issue_gradient(dV, P, smem.dO[stage]);
            fence_proxy_async(); // for dS. It also waits for this thread's atomics, which here are a whole step old
            wgmma_wait<1>(dQ);
            Sums::add_part(dq_sums, dQ, 0, 1);
            this->issue_gradient(dK, dS, smem.Q[stage]);
            Sums::add_part(dq_sums, dQ, 1, 2);
            n++;
            if (warp_any(kind == kNoStep)) break;
            this->issue_scores(S, smem.K, smem.Q[next_stage]);
            Sums::add_part(dq_sums, dQ, 2, kDqFragments);
            wgmma_wait<1>(dK);
            fence_accumulators(dV);
            this->issue_scores(dP, smem.V, smem.dO[next_stage]);
            ping_pong.pass_turn();

            Config::sync(); // in the second warpgroup, it frees the stage
            this->look_ahead(n - 1 + kStages);
            wait_for_scores();
        }
        ping_pong.pass_turn();
        Sums::add_part(dq_sums, dQ, 2, kDqFragments);
        finish();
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
    static constexpr int kDqFragments = kDqChannels / 16;

    PingPong<kWarpgroups> ping_pong = {index};
    uint32_t n = 0; // the step

    // Each warp holds 16 keys of all but dQ, of which it holds 16 queries.
    AccFragment S[kStepFragments], dP[kStepFragments];
    OperandFragment P[kStepFragments], dS[kStepFragments];
    AccFragment dK[kWidth / 16] = {}, dV[kWidth / 16] = {};
    AccFragment dQ[kDqFragments];

    // Computes the first step's S and dP.
    DEVICE StepKind start() {
        this->start_loading();
        StepKind first = wait_for_step(0);
        if (warp_any(first == kNoStep)) return first;

        if (ping_pong.is_last()) ping_pong.pass_turn(); // warpgroup 0 goes first
        ping_pong.wait_turn();
        this->issue_scores(S, smem.K, smem.Q[0]);
        this->issue_scores(dP, smem.V, smem.dO[0]);
        ping_pong.pass_turn();
        wait_for_scores();
        return first;
    }

    // Stores dK and dV, and makes the last step's dQ.
    DEVICE void finish() {
        wgmma_wait<0>(dK);
        fence_accumulators(dV);
        this->store_dk_dv(dK, dV);
        ping_pong.wait_turn();
        issue_previous_dq();
        if (!ping_pong.is_last()) ping_pong.pass_turn();
        Float4 *dq_sums = previous_sums();
        wgmma_wait<0>(dQ);
        Sums::add_part(dq_sums, dQ, 0, kDqFragments);
    }

    DEVICE void wait_for_scores() {
        wgmma_wait<0>(S);
        fence_accumulators(dP);
    }

    DEVICE auto &dS_transposed(uint32_t step, int tile) const {
        return smem.scores[(step * kStepTiles + tile) % Config::kScoreTiles];
    }

    // A branch costs as much as some thirty instructions, so a plain step has just one.
    DEVICE void softmax(StepKind kind) {
        auto of_tile = [](AccFragment *step, int tile) -> Scores & {
            return reinterpret_cast<Scores &>(step[tile * kTileFragments]);
        };
        if (warp_any(kind == kPlainStep)) {
            unrolled_for (int tile = 0; tile < kStepTiles; tile++)
                this->apply_plain_softmax(of_tile(S, tile), of_tile(dP, tile), n, tile);
            round_scores(); // in the same block of code, it runs under the exponentials
        } else {
            unrolled_for (int tile = 0; tile < kStepTiles; tile++) {
                uint32_t step = tile ? this->uniform(n) : n; // or the first tile's addresses would be kept, and spill
                this->apply_softmax(of_tile(S, tile), of_tile(dP, tile), step, tile);
            }
            round_scores();
        }
        unrolled_for (OperandFragment &fragment : P) fence_operand(fragment);
    }

    // Makes operands of P and dS, and stores dS for dQ.
    DEVICE void round_scores() {
        uint32_t thread = this->opaque_thread();
        unrolled_for (int j = 0; j < kStepFragments; j++) {
            P[j] = Mma<T>::to_a(S[j]);
            dS[j] = Mma<T>::to_a(dP[j]);
            this->store_scores(dS_transposed(n, j / kTileFragments), j % kTileFragments * 16, dS[j], thread);
        }
    }

    // Of the step before, whose dS both warpgroups have stored by now. Step 0 drops the result.
    DEVICE void issue_previous_dq() {
        int own = this->uniform(index);
        uint32_t previous = n + Config::kScoreTiles - 1;
        this->issue_dq(dQ, dS_transposed(previous, own % kStepTiles), own / kStepTiles * kDqChannels);
    }

    // Where the warp's part of issue_previous_dq goes, or null if it has no queries.
    DEVICE Float4 *previous_sums() const {
        if (n == 0) return nullptr;
        QueryTile tile = smem.tiles_of(n - 1)[index % kStepTiles];
        if (16 * (this->warp % kBackwardWarps) >= smem.origin.length - tile.query) return nullptr;
        return params.dq.template of_slice<kWidth, kDqFragments>(tile.number, index / kStepTiles);
    }
};

} // namespace ak::sm90::fused
