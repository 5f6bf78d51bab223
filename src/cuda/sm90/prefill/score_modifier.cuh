// The score modifications of the -scoremod, -softcap and -alibi kernels, on a warp's S in registers:
//
//   s = softcap * tanh(scale * s / softcap) + bias - slope * |q position - k position|
//
// ScoreMod does the same for the -options kernels, but reads its tensors from global memory in every step. This keeps
// what belongs to the work tile in registers, and finds the bias in smem.
#pragma once

#include "cuda/sm90/prefill/config.cuh"
#include "cuda/sm90/prefill/params.cuh"
#include "gpu/attention/score_mod.cuh"

namespace ak::sm90 {

constexpr float kMinFactor = 1e-10f; // of the scores. ALiBi is divided by it

template <typename Config> class ScoreModifier {
  public:
    static constexpr int kFragments = Config::kTileN / 16;
    using Scores = AccFragment[kFragments];

    DEVICE ScoreModifier(const PrefillParams &params, typename Config::Smem &smem)
        : params(params), p(params.problem), smem(smem) {}

    DEVICE void start_work_tile(const WorkTile &work) {
        scale = Config::kScoreMods ? ak_score_scale(&p, work.sequence.index, work.kv_head) : p.scale;
        unrolled_for (int r = 0; r < kRows; r++) {
            slope[r] = ak_head_value(&p.alibi_slopes, row(work, r).head, 0);
            if (kKeepsPositions) positions[r] = position_of(work, r);
        }
    }

    // For step n, whose flags are given. The true scores are the returned factor, a positive one, times those left.
    DEVICE float apply(Scores &scores, uint32_t n, uint32_t flags) {
        float factor = scale;
        if (has(kSoftcap, p.softcap != 0)) {
            for_each_element(scores, softcap());
            factor = p.softcap;
        }
        if constexpr (Config::kScoreMods) {
            if (has_bias_tile(params, flags)) {
                if (p.bias.type == AK_F16)
                    add_bias<AK_F16>(scores, factor);
                else
                    add_bias<AK_BF16>(scores, factor);
                factor = 1;
            }
        }
        if (Config::kScoreMods && !(factor > kMinFactor)) {
            for_each_element(scores, [&](float &s, int, int) { s *= factor; });
            factor = 1;
        }
        if (has(kAlibi, p.alibi_slopes.data)) for_each_element(scores, alibi(factor, smem.step(n)));
        return factor;
    }

    // After the step's softmax, when no load of the bias can still be in flight for TMA to overtake.
    DEVICE void release_bias(uint32_t flags) {
        if (has_bias_tile(params, flags)) smem.bias_pipeline.consumer_release(bias_item++);
    }

    // Where the call has only one modification, the softmax can apply it to each score on the way. That hides it under
    // the exponentials.

    DEVICE bool has_softcap_alone() const { return has(kSoftcap, params.only_modification == kSoftcap); }
    DEVICE bool has_alibi_alone() const {
        return has(kAlibi, params.only_modification == kAlibi && scale > kMinFactor);
    }
    DEVICE float score_scale() const { return scale; }

    // These two give a visitor for for_each_element. Softcap leaves a factor of p.softcap, and ALiBi keeps `factor`.

    DEVICE auto softcap() const {
        float inner = scale * params.inverse_softcap;
        return [=](float &s, int, int) { s = fast_tanh(s * inner); };
    }

    DEVICE auto alibi(float factor, const Step &tile) const {
        int key = tile.key + thread() % 4 * 2;
        float unscaled_slope[kRows];
        float distance[kRows]; // to the lane's first key
        unrolled_for (int r = 0; r < kRows; r++) {
            unscaled_slope[r] = slope[r] * fast_inverse(factor);
            int position = kKeepsPositions ? positions[r] : position_of(tile.work, r);
            distance[r] = static_cast<float>(int64_t{position} - key);
        }
        return [=](float &s, int r, int step) { s -= unscaled_slope[r] * fabsf(distance[r] - step); };
    }

  private:
    static constexpr int kRows = AccFragment::kRows;
    static constexpr bool kKeepsPositions = Config::kOnly == kAlibi; // a -scoremod kernel has no registers for them

    const PrefillParams &params;
    const ak_attention &p;
    typename Config::Smem &smem;
    float scale;
    float slope[kRows];
    int positions[kRows];
    uint32_t bias_item = 0; // the next of the bias pipeline

    // A kernel for only one modification need not ask the call.
    static DEVICE bool has(Modification modification, bool in_call) {
        return Config::kScoreMods ? in_call : Config::kOnly == modification;
    }

    // Of the lane's row r, in the numbering of the keys.
    DEVICE int position_of(const WorkTile &work, int r) const {
        return ak_local_position(&p, ak_default_position(&p, &work.sequence, row(work, r).token));
    }

    // What follows from the thread's number is computed anew each time, since it would not fit the registers.
    static DEVICE uint32_t thread() { return opaque(static_cast<int>(threadIdx.x)) - kWarpgroupThreads; }
    static DEVICE int tile_row(uint32_t thread, int r) {
        return thread / kWarpSize * 16 + thread % kWarpSize / 4 + 8 * r;
    }
    DEVICE QueryRow row(const WorkTile &work, int r) const { return params.scheduler.row(work, tile_row(thread(), r)); }

    // s = factor * s + bias. ldmatrix gives an A operand, whose pairs lie as an accumulator's values do.
    template <int32_t kBiasType> DEVICE void add_bias(Scores &scores, float factor) const {
        smem.bias_pipeline.consumer_wait(bias_item);
        const auto &tile = smem.bias[smem.bias_pipeline.stage(bias_item)];
        uint32_t at = thread();
        int row = params.bias.smem_row(params.scheduler, at / kWarpSize * 16 + at % 16);
        unrolled_for (int n = 0; n < kFragments; n++) {
            uint32_t pairs[4];
            ldmatrix_x4(pairs, tile.chunk(row, n / 4, n % 4 * 2 + at / 16 % 2));
            unrolled_for (int i = 0; i < 8; i++) {
                float &s = scores[n].values[i];
                s = fma_unless_hidden(s, factor, unpack(kBiasType, pairs[i / 2] >> i % 2 * 16));
            }
        }
    }
};

} // namespace ak::sm90
