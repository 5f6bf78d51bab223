// A consumer warpgroup whose two GEMMs take e4m3 operands. Its steps are those of consumer.cuh, with two differences:
//
// - e4m3 has a narrow range. So row_max is put just where the largest P is 48, and moves when a P reaches 448.
// - The tensor cores' fp8 sums have only about 14 bits. So O stays in their accumulators for only one run of kRunSteps,
//   and is then merged into f32 totals in smem. Each run has a softmax of its own, as a split of the keys has.
//
// The GEMMs take half as long as the softmax, so the warpgroups need not take turns at them.
#pragma once

#include "cuda/sm90/prefill/config.cuh"
#include "cuda/sm90/prefill/params.cuh"
#include "cuda/sm90/prefill/plain_epilogue.cuh"

namespace ak::sm90 {

template <typename Config> class Fp8Consumer {
  public:
    // `warp` counts from the first consumer warp.
    DEVICE Fp8Consumer(const PrefillParams &params, typename Config::Smem &smem, int warp)
        : params(params), smem(smem), warpgroup(warp / kWarpsPerWarpgroup) {}

    DEVICE void run() {
        // K(n) follows step n, so waiting for it is enough. The K loader ends with an empty item.
        smem.k_pipeline.consumer_wait(0);
        uint32_t flags = smem.step(0).flags;
        if (flags & kNoMoreSteps) return;
        smem.q_pipeline.consumer_wait(0);
        uint32_t n = 0;
        while (true) {
            // S(n) = Q K^T, and O += P(n-1) V. What need not come before them is done while they run.
            wgmma_fence();
            issue_qk(n);
            issue_pv(n - 1); // in step 0 on stale smem, so that every step has the same two groups
            smem.v_pipeline.consumer_wait_with(n, smem.k_pipeline, n + 1);
            uint32_t next_flags = smem.step(n + 1).flags;

            wgmma_wait<1>(scores); // P V runs on
            smem.k_pipeline.consumer_release(n);
            bool starts_run = flags & kFirstStep || run_steps == kRunSteps;
            run_steps = starts_run ? 1 : run_steps + 1;

            // P(n) = exp(S(n) - row_max). Either path waits for P V.
            bool is_prepared = !(flags & (kFirstStep | kPositionMask)) && scale > kMinDeferredScale;
            if (!is_prepared || starts_run || !try_softmax_without_max()) {
                if (!is_prepared) prepare_scores(n, flags);
                softmax_with_max(n, flags, starts_run);
            }
            smem.v_pipeline.consumer_release_if(n > 0, n - 1);
            smem.step_pipeline.consumer_release_if(n > 0, n - 1); // only now, since the epilogue reads its work tile

            n++;
            flags = next_flags;
            if (flags & (kFirstStep | kNoMoreSteps)) {
                smem.q_pipeline.consumer_release(q_item);
                if (flags & kNoMoreSteps) break;
                q_item++;
                smem.q_pipeline.consumer_wait(q_item);
            }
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

    const PrefillParams &params;
    typename Config::Smem &smem;
    int warpgroup;       // among the consumers
    uint32_t q_item = 0; // how many work tiles this CTA took before the current one
    int run_steps = 0;   // so far
    bool has_totals = false;
    float scale = 1;              // of the work tile's scores
    float factor = 1;             // what is left of it for the exponent
    float factor_log2 = AK_LOG2E; // kept apart, it stays in a uniform register

    using Probabilities = OperandFragment[kKeyFragments / 2]; // of 32 keys each
    Probabilities probabilities = {};                         // P
    AccFragment scores[kKeyFragments];                        // S
    AccFragment out[kValueFragments] = {};                    // O, of the current run
    OnlineSoftmax softmax;
    OnlineSoftmax total_softmax; // that of the runs before

    static DEVICE int first_row() { return 16 * (warp_id() - kWarpsPerWarpgroup); }

    // ---- GEMMs. A tile's columns are 16 bits wide, so 16 of them are one wgmma's k ----

    DEVICE void issue_qk(uint32_t n) {
        constexpr bool kTransposed = false;
        const auto &k = smem.k[smem.k_pipeline.stage(n)];
        const auto &q = smem.q[smem.q_pipeline.stage(q_item)];
        unrolled_for (int d = 0; d < Config::kHeadColumns; d += 16) {
            Wgmma<e4m3, kKeyFragments>::template issue<kTransposed>(scores, q.descriptor(warpgroup * kWgmmaRows, d),
                                                                    k.descriptor(0, d), d > 0);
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
        factor_log2 = shfl(factor * AK_LOG2E, 0);
        ScoreMod<kKeyFragments> score_mod(params, step.work, first_row(), step.key);
        score_mod.template apply<false>(scores, flags & kPositionMask, [] {});
    }

    // It bets that no P reaches 448, and skips the maximum. A lost bet returns false, with S still in its registers.
    DEVICE bool try_softmax_without_max() {
        Probabilities rounded;
        TileExp exp = softmax.tile_exp({factor});
        exp.scale_log2 = factor_log2;
        round_probabilities(rounded, exp);
        if (warp_any(has_saturated(rounded))) return false;
        softmax.add(exp);
        wgmma_wait<0>(out); // P V reads `probabilities`
        unrolled_for (int j = 0; j < kKeyFragments / 2; j++) probabilities[j] = rounded[j];
        return true;
    }

    // P is not negative, and 448 is the byte 0x7e. Adding 2 takes only that and NaN to the sign bit.
    static DEVICE bool has_saturated(const Probabilities &rounded) {
        uint32_t signs = 0;
        unrolled_for (const OperandFragment &fragment : rounded) {
            unrolled_for (uint32_t four : fragment.pairs) signs |= four + 0x02020202;
        }
        return signs & 0x80808080;
    }

    // For any step. At the start of a run, O still belongs to the one before.
    DEVICE void softmax_with_max(uint32_t n, uint32_t flags, bool starts_run) {
        float wanted[kRows];
        find_lane_max(scores, wanted);
        unrolled_for (float &max : wanted) max = rounded_product(reduce_max(max), factor) - kLogTargetP;

        wgmma_wait<0>(out);
        if (starts_run) {
            if (n > 0) end_run(n - 1, flags & kFirstStep);
            softmax = {};
        }
        softmax.move_row_max(wanted, 0).apply(out);
        softmax.subtract_huge_row_max(scores, {factor});
        constexpr float kAlreadySubtracted = 0;
        TileExp exp = softmax.fused_exp({factor}, kAlreadySubtracted);
        round_probabilities(probabilities, exp);
        softmax.add(exp);
    }

    DEVICE void round_probabilities(Probabilities &rounded, TileExp &exp) const {
        unrolled_for (int j = 0; j < kKeyFragments; j++) {
            AccFragment fragment = exp(scores[j]);
            unrolled_for (int r = 0; r < kRows; r++)
                rounded[j / 2].pairs[j % 2 * 2 + r] =
                    pack_e4m3(fragment(r, 0), fragment(r, 1), fragment(r, 2), fragment(r, 3));
        }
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
        total_softmax = softmax;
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
        float of_run[kRows], of_totals[kRows];
        unrolled_for (int r = 0; r < kRows; r++) {
            float total_max = total_softmax.row_max[r];
            float max = fmaxf(softmax.row_max[r], total_max);
            of_run[r] = ak_rescale_factor(softmax.row_max[r], max);
            of_totals[r] = ak_rescale_factor(total_max, max);
            softmax.row_max[r] = max;
            softmax.row_sum[r] = softmax.row_sum[r] * of_run[r] + total_softmax.row_sum[r] * of_totals[r];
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
