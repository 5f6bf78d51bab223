// A consumer warpgroup: the GEMMs and the online softmax of 64 query rows.
//
//   S [64][kTileN]     = Q K^T              both operands in smem
//   P [64][kTileN]     = exp(S - row_max)   rounded to T, in registers
//   O [64][kValueSize] += P V               P from registers, V in smem
//
// Step n issues its own Q K^T and the previous step's P V together. Its softmax starts when Q K^T ends, and runs under
// that P V (see kEarlyFragments) and then under the other warpgroups' GEMMs:
//
//   tensor cores    | QK(n) | PV(n-1) | other warpgroups' GEMMs | QK(n+1) | PV(n) |
//   this warpgroup          | softmax(n) ...................... |         | softmax(n+1) ...
//
// The steps of all of a CTA's work tiles form one stream, so the pipeline never drains. A tile's last P V is issued in
// the next tile's first step, and its epilogue runs there too.
#pragma once

#include "cuda/sm90/prefill/dropout.cuh"
#include "cuda/sm90/prefill/plain_epilogue.cuh"
#include "cuda/sm90/prefill/score_modifier.cuh"

namespace ak::sm90 {

struct Unmodified {
    DEVICE void operator()(float &, int, int) const {}
};

template <typename Config> class Consumer {
  public:
    // `warp` counts from the first consumer warp.
    DEVICE Consumer(const PrefillParams &params, typename Config::Smem &smem, int warp)
        : params(params), smem(smem), ping_pong{warp / kWarpsPerWarpgroup}, warp(warp), modifier(params, smem) {}

    DEVICE void run() {
        if (ping_pong.is_last()) ping_pong.pass_turn(); // warpgroup 0 goes first
        flags = smem.wait_for_step(0);
        while (true) {
            bool lost_bet = run_steps_without_max();

            // One step with the maximum, or else the last P V. Both may end a work tile.
            bool is_done = flags & kNoMoreSteps;
            OnlineSoftmax previous = softmax;
            Rescale rescale = {};
            if (is_done) {
                issue_last_pv();
            } else {
                if (!lost_bet) {
                    if (flags & kFirstStep) start_work_tile();
                    start_step();
                    modify_scores();
                }
                rescale = softmax_with_max(lost_bet);
            }
            wgmma_wait<0>(out); // ptxas serialises every wgmma unless this follows both branches
            if (flags & (kFirstStep | kNoMoreSteps) && n > 0) epilogue(previous, smem.step(n - 1).work);
            if (is_done) return;
            rescale.apply(out);
            end_step();
        }
    }

  private:
    using T = typename Config::T;
    static constexpr int kKeyFragments = Config::kTileN / 16;
    static constexpr int kValueFragments = Config::kValueSize / 16;
    static constexpr uint32_t kBiasReason = Config::kScoreMods ? kTensorMask : 0; // which the modifier deals with
    static constexpr uint32_t kMaskReasons = (Config::kServes ? kAllMaskReasons : kAnyMask) & ~kBiasReason;

    const PrefillParams &params;
    typename Config::Smem &smem;
    PingPong<Config::kConsumers> ping_pong;
    int warp;
    float scale = 1;       // of the scores that the modifier leaves
    uint32_t q_item = ~0u; // how many work tiles this CTA took before the current one; -1 before the first
    uint32_t n = 0;        // the current step
    uint32_t flags = 0;    // its StepFlags
    uint32_t previous_flags = 0;
    uint32_t next_flags = 0;

    // Each warp holds 16 of the warpgroup's rows.
    OperandFragment probabilities[kKeyFragments] = {}; // P
    AccFragment scores[kKeyFragments];                 // S
    AccFragment out[kValueFragments] = {};             // O
    OnlineSoftmax softmax;
    ScoreModifier<Config> modifier;

    // The warp's first row in the work tile. The plain kernels recompute `warp`, which frees its register.
    DEVICE int first_row() const { return 16 * (Config::kAllOptions ? warp : opaque(warp_id()) - kWarpsPerWarpgroup); }

    // ---- Steps ----

    // Runs steps for as long as they can bet on row_max, and win. Returns whether it stopped in a step that lost.
    // Most steps are these. Their loop is short, and so has no far jump for the instruction cache to miss.
    DEVICE bool run_steps_without_max() {
        while (can_bet()) {
            start_step();
            if (!modify_and_bet()) return true;
            end_step();
        }
        return false;
    }

    DEVICE bool can_bet() const {
        const ak_attention &p = params.problem;
        if (Config::kTakesOneStep) return false; // every step is a first one, so the loop need not be compiled
        if (flags & (kFirstStep | kNoMoreSteps | kMaskReasons)) return false;
        if (Config::kAllOptions) return !params.modifies_all_scores;
        return !(Config::kScoreMods && p.alibi_slopes.data && p.bias.data); // see speculates_on_alibi
    }

    DEVICE void start_work_tile() {
        q_item++;
        if constexpr (Config::kHasModifier) modifier.start_work_tile(smem.step(n).work);
        smem.q_pipeline.consumer_wait(q_item);
    }

    // S(n) = Q K^T, and O += P(n-1) V. It returns with S, while P V runs on.
    DEVICE void start_step() {
        smem.k_pipeline.consumer_wait(n);
        fence_gathered_tiles();

        ping_pong.wait_turn();
        issue_qk();
        issue_previous_pv();
        ping_pong.pass_turn();
        next_flags = smem.wait_for_step(n + 1);

        wgmma_wait<1>(scores);
        smem.k_pipeline.consumer_release(n);
        smem.q_pipeline.consumer_release_if(flags & kLastStep, q_item);
    }

    // After the softmax, which has waited for P V and released V(n-1).
    DEVICE void end_step() {
        if constexpr (Config::kScoreMods) {
            const Step &step = smem.step(n);
            modifier.release_bias(flags);
            if (params.problem.dropout.threshold)
                apply_dropout(probabilities, params, step.work, first_row(), step.key);
        }
        smem.step_pipeline.consumer_release_if(n > 0, n - 1); // only now, since the epilogue reads its work tile

        // Reading the flags from smem again frees two registers for ScoreMod.
        previous_flags = Config::kReadsTileFlags ? smem.step(n).flags : flags;
        flags = Config::kReadsTileFlags ? smem.step(n + 1).flags : next_flags;
        n++;
    }

    DEVICE void issue_last_pv() {
        fence_gathered_tiles();
        ping_pong.wait_turn();
        issue_previous_pv();
        if (!ping_pong.is_last()) ping_pong.pass_turn();
    }

    // ---- GEMMs ----

    // GatherLoader writes K(n) and V(n-1) as any thread does, and wgmma sees that only after a fence. It is slow, and
    // so comes before this warpgroup's turn.
    DEVICE void fence_gathered_tiles() {
        if (!Config::kHasGatherLoader || !(params.gathers_k || params.gathers_v)) return;
        if (n > 0) smem.v_pipeline.consumer_wait(n - 1);
        fence_proxy_async();
    }

    DEVICE void issue_qk() {
        constexpr bool kTransposed = false; // K is [key][channel]
        const auto &q = smem.q[smem.q_pipeline.stage(q_item)];
        const auto &k = smem.k[smem.k_pipeline.stage(n)];
        wgmma_fence();
        unrolled_for (int d = 0; d < Config::kHeadColumns; d += 16) {
            bool accumulates = d > 0;
            Wgmma<T, kKeyFragments>::template issue<kTransposed>(
                scores, q.descriptor(ping_pong.warpgroup * kWgmmaRows, d), k.descriptor(0, d), accumulates);
        }
        wgmma_commit();
    }

    // O += P V for step n - 1. A work tile's first step overwrites O instead, so O is never zeroed.
    // Step 0 issues a dummy P V on stale smem, so that every step has the same two wgmma groups. Step 1's overwrites
    // its result.
    DEVICE void issue_previous_pv() {
        constexpr bool kTransposed = true; // V is [key][channel], and the sum runs over keys
        constexpr int kFragmentsAtOnce = Config::kValueSize <= 160 ? kValueFragments : 8;
        const auto &v = smem.v[smem.v_pipeline.stage(n - 1)];
        if (n > 0) smem.v_pipeline.consumer_wait(n - 1);
        wgmma_fence();
        unrolled_for (int j = 0; j < kKeyFragments; j++) {
            bool accumulates = j > 0 || !(previous_flags & kFirstStep);
            unrolled_for (int d = 0; d < kValueFragments; d += kFragmentsAtOnce) {
                Wgmma<T, kFragmentsAtOnce>::template issue<kTransposed>(out + d, probabilities[j],
                                                                        v.descriptor(16 * j, 16 * d), accumulates);
            }
        }
        wgmma_commit();
    }

    // Waits for P V without letting ptxas hoist the wait. It lifts a wgmma wait to the top of its basic block, above
    // the softmax that was to run under the GEMM. Waiting once more for step n, which has long arrived, starts a new
    // block.
    DEVICE void wait_for_pv() {
        smem.step_pipeline.consumer_wait(n);
        wgmma_wait<0>(out);
    }

    // ---- Softmax ----

    // What comes before either softmax.
    DEVICE void modify_scores() {
        if constexpr (Config::kHasModifier) scale = modifier.apply(scores, n, flags);
        if constexpr (Config::kHasStepSegments) {
            if (flags & kSegmentMask) for_each_element(scores, smem.segments_of(n).mask(first_row()));
        }
    }

    // Returns whether the bet was won. Either way, S has been modified.
    DEVICE bool modify_and_bet() {
        if constexpr (Config::kHasModifier) {
            if (modifier.has_softcap_alone()) {
                scale = params.problem.softcap;
                return try_softmax_without_max(modifier.softcap());
            }
            if (modifier.has_alibi_alone()) {
                scale = modifier.score_scale();
                return try_softmax_without_max(modifier.alibi(scale, smem.step(n)));
            }
        }
        modify_scores();
        return try_softmax_without_max();
    }

    // For a tile after a work tile's first, with no mask but that of segments. Any row_max cancels in O / row_sum as
    // long as P stays below kMaxProbability, so this bets that none has to move, and skips the maximum and the
    // rescaling of O. A lost bet returns false, with S still in its registers. A row_max that is still -inf loses to
    // any visible key. On the way, `modify` changes each score in place, as for_each_element gives it.
    template <typename Modify = Unmodified> DEVICE bool try_softmax_without_max(Modify modify = {}) {
        constexpr int kEarly = Config::kEarlyFragments;
        constexpr bool kBiased = Config::kScoreMods || Config::kOnly == kAlibi;
        TileExp exp = softmax.tile_exp({scale, kBiased});
        if (!Config::kHasModifier) exp.scale_log2 = params.scale_log2;
        auto exp_of = [&](int j) {
            AccFragment modified[1] = {scores[j]};
            for_each_element(modified, [&](float &s, int r, int step) { modify(s, r, 16 * j + step); });
            scores[j] = modified[0];
            return exp(scores[j]);
        };
        AccFragment early[kEarly + 1]; // an array cannot be empty
        unrolled_for (int j = 0; j < kEarly; j++) early[j] = exp_of(j);

        // P V reads `probabilities`, so it must end before they are written.
        if (kEarly)
            wait_for_pv();
        else
            wgmma_wait<0>(out);
        smem.v_pipeline.consumer_release(n - 1);

        unrolled_for (int j = 0; j < kKeyFragments; j++)
            probabilities[j] = Mma<T>::to_a(j < kEarly ? early[j] : exp_of(j));
        if (!exp.within_limit(kBiased)) return false;
        softmax.add(exp);
        return true;
    }

    // For any step: masks S, updates row_max, and gives the rescaling of O. A lost bet has released V already.
    DEVICE Rescale softmax_with_max(bool lost_bet) {
        const Step &step = smem.step(n);
        if (flags & kFirstStep) softmax = {};

        // Masks from tensors need the registers of the previous P, which are free once P V has read them.
        auto wait_until_p_is_dead = [&] { wgmma_wait<0>(out); };
        ScoreMod<kKeyFragments> score_mod(params, step.work, first_row(), step.key, &smem.hidden_keys(n));
        int mask = flags & kMaskReasons;
        ScoreScale score_scale =
            Config::kHasStepSegments && params.has_only_segments
                ? score_mod.template apply<false>(scores, mask, wait_until_p_is_dead)
                : score_mod.template apply<Config::kAllOptions>(scores, mask, wait_until_p_is_dead);
        if (Config::kHasModifier) score_scale.factor = scale;
        Rescale rescale = softmax.update(scores, score_scale); // S becomes P, in place

        wait_for_pv();
        smem.v_pipeline.consumer_release_if(n > 0 && !lost_bet, n - 1);
        unrolled_for (int j = 0; j < kKeyFragments; j++) probabilities[j] = Mma<T>::to_a(scores[j]);
        return rescale;
    }

    DEVICE void epilogue(const OnlineSoftmax &finished, const SplitWork &work) {
        constexpr int kFirstChannel = 0;
        bool aligned = !Config::kReadsTileFlags || params.aligned_out;
        constexpr int kWhole = kNoPartialRow;
        // Dropout's scale comes last, since on P it could overflow f16.
        if (Config::kScoreMods && params.problem.dropout.threshold)
            for_each_element(out, [&](float &x, int, int) { x *= params.problem.dropout.keep_scale; });
        if constexpr (!Config::kScoreMods) { // which has no registers for it
            bool is_plain = params.has_plain_output && (!Config::kServes || work.partial_row == kWhole);
            if (warp_any(is_plain) && try_store_plain_output<T>(out, finished, params, work, first_row())) return;
        }
        store_output(out, finished, params, work, first_row(), kFirstChannel, aligned,
                     Config::kServes ? work.partial_row : kWhole);
    }
};

} // namespace ak::sm90
