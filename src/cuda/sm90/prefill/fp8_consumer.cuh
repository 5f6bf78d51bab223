// A consumer warpgroup whose two GEMMs take e4m3 operands. Its steps are those of consumer.cuh, with two differences:
//
// - e4m3 has a narrow range. So row_max is kept just where the largest P is 48, and moves before P passes 448,
// and every step finds its maximum.
// - The tensor cores' fp8 sums have only about 14 bits. So O stays in their accumulators for only one run of kRunSteps,
//   and is then merged into f32 totals in smem. Each run has a softmax of its own, as a split of the keys has.
//
// The GEMMs take half as long, so the warpgroups take turns at the exponentials instead.
#pragma once

#include "cuda/sm90/prefill/config.cuh"
#include "cuda/sm90/prefill/params.cuh"
#include "cuda/sm90/prefill/plain_epilogue.cuh"

namespace ak::sm90 {

template <typename Config> class Fp8Consumer {
  public:
    // `warp` counts from the first consumer warp.
    DEVICE Fp8Consumer(const PrefillParams &params, typename Config::Smem &smem, int warp)
        : params(params), smem(smem), ping_pong{warp / kWarpsPerWarpgroup} {}

    DEVICE void run() {
        // K(n) follows step n, so waiting for it is enough. The K loader ends with an empty item.
        smem.k_pipeline.consumer_wait(0);
        uint32_t flags = smem.step(0).flags;
        if (flags & kNoMoreSteps) return;
        smem.q_pipeline.consumer_wait(0);
        if (ping_pong.is_last()) ping_pong.pass_turn(); // warpgroup 0 goes first
        uint32_t n = 0;
        for (; !(flags & kNoMoreSteps); n++) {
            // S(n) = Q K^T, and O += P(n-1) V. What need not come before them is done while they run.
            wgmma_fence();
            issue_qk(n);
            issue_pv(n - 1); // in step 0 on stale smem, so that every step has the same two groups
            smem.v_pipeline.consumer_wait_with(n, smem.k_pipeline, n + 1);
            uint32_t next_flags = smem.step(n + 1).flags;

            wgmma_wait<1>(scores);
            smem.k_pipeline.consumer_release(n);
            bool starts_run = flags & kFirstStep || run_steps == kRunSteps;
            run_steps = starts_run ? 1 : run_steps + 1;
            if (flags & kPositionMask || !(scale > kMinDeferredScale) || starts_run) prepare_scores(n, flags);
            float lane_max[kRows];
            find_lane_max(scores, lane_max);
            if (must_move(lane_max) || starts_run) move_row_max(n, flags, lane_max, starts_run);
            wgmma_wait<0>(out); // P V reads `probabilities`
            smem.v_pipeline.consumer_release_if(n > 0, n - 1);
            ping_pong.wait_turn();
            round_probabilities();
            if (!ping_pong.is_last() || !(next_flags & kNoMoreSteps)) ping_pong.pass_turn();
            smem.step_pipeline.consumer_release_if(n > 0, n - 1); // only now, since the epilogue reads its work tile
            if (flags & kLastStep) {
                smem.q_pipeline.consumer_release(q_item++);
                if (next_flags & kFirstStep) smem.q_pipeline.consumer_wait(q_item);
            }
            flags = next_flags;
        }

        // The last P V, and the last work tile's epilogue.
        wgmma_fence();
        issue_pv(n - 1);
        wgmma_wait<0>(out);
        end_run(n - 1, true);
    }

  private:
    static constexpr int kRows = AccFragment::kRows;
    static constexpr int kKeyFragments = Config::kTileN / 16;
    static constexpr int kValueFragments = Config::kValueSize / 16;
    static constexpr int kRunSteps = 16;
    // The largest P after a move is 48, which e4m3 holds exactly. Rounding a huge row_max raises that to e^4 at most.
    static constexpr float kLogTargetP = 3.8712f;
    static constexpr float kLogMaxP = 6.1f; // just under ln(448)

    const PrefillParams &params;
    typename Config::Smem &smem;
    PingPong<Config::kConsumers> ping_pong;
    uint32_t q_item = 0; // how many work tiles this CTA took before the current one
    int run_steps = 0;   // so far
    bool has_totals = false;
    float scale = 1;  // of the work tile's scores
    float factor = 1; // what is left of it for the exponent

    OperandFragment probabilities[kKeyFragments / 2] = {}; // P, of 32 keys each
    AccFragment scores[kKeyFragments];                     // S
    AccFragment out[kValueFragments] = {};                 // O, of the current run
    OnlineSoftmax softmax;

    static DEVICE int first_row() { return 16 * (warp_id() - kWarpsPerWarpgroup); }

    // ---- GEMMs. A tile's columns are 16 bits wide, so 16 of them are one wgmma's k ----

    DEVICE void issue_qk(uint32_t n) {
        constexpr bool kTransposed = false;
        const auto &k = smem.k[smem.k_pipeline.stage(n)];
        const auto &q = smem.q[smem.q_pipeline.stage(q_item)];
        unrolled_for (int d = 0; d < Config::kHeadColumns; d += 16) {
            Wgmma<e4m3, kKeyFragments>::template issue<kTransposed>(
                scores, q.descriptor(ping_pong.warpgroup * kWgmmaRows, d), k.descriptor(0, d), d > 0);
        }
        wgmma_commit();
    }

    // O += P V for step n. A run's first step overwrites O instead.
    DEVICE void issue_pv(uint32_t n) {
        constexpr bool kTransposed = false;
        const auto &v = smem.v[smem.v_pipeline.stage(n)];
        unrolled_for (int j = 0; j < kKeyFragments / 2; j++) {
            Wgmma<e4m3, kValueFragments>::template issue<kTransposed>(out, probabilities[j], v.descriptor(0, 16 * j),
                                                                      j > 0 || run_steps > 1);
        }
        wgmma_commit();
    }

    // ---- Softmax ----

    // Masks S, and applies a scale that cannot be left to the exponent.
    DEVICE void prepare_scores(uint32_t n, uint32_t flags) {
        const Step &step = smem.step(n);
        if (flags & kFirstStep) scale = ak_score_scale(&params.problem, step.work.sequence.index, step.work.kv_head);
        factor = scale;
        if (!(scale > kMinDeferredScale)) {
            for_each_element(scores, [&](float &s, int, int) { s *= scale; });
            factor = 1;
        }
        ScoreMod<kKeyFragments> score_mod(params, step.work, first_row(), step.key);
        score_mod.template apply<false>(scores, flags & kPositionMask, [] {});
    }

    // Whether some P would pass e4m3's largest number. It may where row_max is huge or still -inf.
    DEVICE bool must_move(const float (&lane_max)[kRows]) const {
        bool fits = true;
        unrolled_for (int r = 0; r < kRows; r++) {
            float row_max = softmax.row_max[r];
            fits &= fmaf(lane_max[r], factor, -row_max) <= kLogMaxP && fabsf(row_max) <= kMaxFusedScore;
        }
        return warp_any(!fits);
    }

    // At the start of a run, O still belongs to the one before.
    DEVICE void move_row_max(uint32_t n, uint32_t flags, const float (&lane_max)[kRows], bool starts_run) {
        wgmma_wait<0>(out);
        if (starts_run) {
            if (n > 0) end_run(n - 1, flags & kFirstStep);
            softmax = {};
        }
        float wanted[kRows];
        unrolled_for (int r = 0; r < kRows; r++)
            wanted[r] = rounded_product(reduce_max(lane_max[r]), factor) - kLogTargetP;
        softmax.move_row_max(wanted, 0).apply(out);
        softmax.subtract_huge_row_max(scores, {factor});
    }

    DEVICE void round_probabilities() {
        TileExp exp = softmax.fused_exp({factor}, 0);
        unrolled_for (int j = 0; j < kKeyFragments; j++) {
            AccFragment fragment = exp(scores[j]);
            unrolled_for (int r = 0; r < kRows; r++)
                probabilities[j / 2].pairs[j % 2 * 2 + r] =
                    pack_e4m3(fragment(r, 0), fragment(r, 1), fragment(r, 2), fragment(r, 3));
        }
        softmax.add(exp);
    }

    // ---- The end of a run ----

    // The run's last step was n. If that ends its work tile, this is the epilogue.
    DEVICE void end_run(uint32_t n, bool ends_work_tile) {
        uint32_t thread = opaque(static_cast<int>(threadIdx.x)) - kWarpgroupThreads;
        if (has_totals) merge_totals(thread);
        has_totals = !ends_work_tile;
        if (ends_work_tile) {
            constexpr int kFirstChannel = 0;
            constexpr bool kAligned = true;
            constexpr int kWhole = kNoPartialRow;
            const WorkTile &work = smem.step(n).work;
            using T = typename Config::T;
            if (params.has_plain_output && try_store_plain_output<T>(out, softmax, params, work, first_row())) return;
            store_output(out, softmax, params, work, first_row(), kFirstChannel, kAligned, kWhole);
            return;
        }
        smem.total_states[thread] = {softmax.row_max[0], softmax.row_max[1], softmax.row_sum[0], softmax.row_sum[1]};
        unrolled_for (int d = 0; d < kValueFragments; d++) {
            const AccFragment &x = out[d];
            unrolled_for (int half = 0; half < 2; half++) {
                const float *four = x.values + 4 * half;
                smem.totals[2 * d + half][thread] = {four[0], four[1], four[2], four[3]};
            }
        }
    }

    // Adds the earlier runs to O and to the softmax.
    DEVICE void merge_totals(uint32_t thread) {
        float4 state = smem.total_states[thread];
        float of_run[kRows], of_totals[kRows];
        unrolled_for (int r = 0; r < kRows; r++) {
            float total_max = r ? state.y : state.x;
            float max = fmaxf(softmax.row_max[r], total_max);
            of_run[r] = ak_rescale_factor(softmax.row_max[r], max);
            of_totals[r] = ak_rescale_factor(total_max, max);
            softmax.row_max[r] = max;
            softmax.row_sum[r] = softmax.row_sum[r] * of_run[r] + (r ? state.w : state.z) * of_totals[r];
        }
        unrolled_for (int d = 0; d < kValueFragments; d++) {
            unrolled_for (int half = 0; half < 2; half++) {
                float4 total = smem.totals[2 * d + half][thread];
                const float totals[4] = {total.x, total.y, total.z, total.w};
                float *four = out[d].values + 4 * half;
                unrolled_for (int i = 0; i < 4; i++) four[i] = four[i] * of_run[i / 2] + totals[i] * of_totals[i / 2];
            }
        }
    }
};

} // namespace ak::sm90
