// The scan's intra-chunk warps. They load a chunk, and compute all that does not depend on the state:
//
//   L[t]        = log2(e) A (dt[0] + ... + dt[t])                              [chunk]
//   scaled_x[t] = 2^(L[last] - L[t]) dt[t] x[t]                                [chunk][64]
//   M[t][s]     = 2^(L[t] - L[s]) dt[s] (C[t] . B[s]) for s <= t, or else 0    [chunk][chunk]
#pragma once

#include "gpu/common/f16_scale.cuh"
#include "gpu/common/f32_mma.cuh"
#include "gpu/common/float_bits.cuh"
#include "gpu/common/fragments.cuh"
#include "gpu/ssd/scan/config.cuh"
#include "gpu/ssd/scan/pipeline.cuh"

namespace ak {

template <typename Config> class IntraChunkWarp : public ChunkSteps {
    using T = typename Config::T;
    using Smem = typename Config::Smem;
    using Inputs = typename Config::Inputs;
    using Results = typename Config::IntraChunkResults;

  public:
    DEVICE IntraChunkWarp(const ScanParams &params, Smem &smem, int head)
        : params(params), p(params.problem), smem(smem), head(head) {}

    DEVICE void run(ChunkIterator chunks) { run_main_loop<Config>(p, chunks, *this); }

    DEVICE void start_load(Chunk chunk, int input_stage) {
        Inputs &inputs = smem.inputs[input_stage];
        auto load = [&](auto &tile, const ak_rows &rows, int head_or_group, RowSlice slice) {
            const char *first_row = ak_row(&rows, 0, chunk.first_token, head_or_group);
            load_strided_rows<kThreads>(tile, slice, first_row, rows.token_stride, chunk.tokens, thread);
        };
        int first_channel = blockIdx.y * kChannelTile;
        load_dt(chunk);
        load(inputs.x, p.x, head, {p.x.type, first_channel, p.head_size, params.direct_x});
        load(inputs.B, p.B, group, {p.B.type, 0, p.state_size, params.direct_bc});
        if (!params.states_only) load(inputs.C, p.C, group, {p.C.type, 0, p.state_size, params.direct_bc});
    }

    DEVICE void finish_load(Chunk chunk, int input_stage) const {
        if (chunk.valid && is_decay_warp) sum_log_decays(chunk, smem.inputs[input_stage]);
        cp_async_wait_all();
    }

    DEVICE void intra_chunk_step(int input_stage, int result_stage) const {
        Inputs &inputs = smem.inputs[input_stage];
        Results &results = smem.results[result_stage];
        scale_x(inputs, results);
        if (thread < kChunkSize) results.decay[thread] = fast_exp2(inputs.tokens[thread].log_decay);
        compute_m(inputs, results);
    }

  private:
    static constexpr int kChunkSize = Config::kChunkSize;
    static constexpr int kThreads = Config::kIntraChunkThreads;
    static constexpr int kThreadsPerToken = kChannelTile / 4;                          // of scaled_x
    static constexpr int kLanesPerToken = kThreadsPerToken / Config::kIntraChunkWarps; // where it is scaled for f16
    static constexpr int kTokensPerLane = (kChunkSize + kWarpSize - 1) / kWarpSize;

    const ScanParams &params;
    const ak_ssd &p;
    Smem &smem;
    int head;
    int group = head / p.group;
    int thread = threadIdx.x - kStateThreads;
    int warp = shfl(thread / kWarpSize, 0); // the shuffle tells the compiler that it is the same in all lanes
    // The last warp computes L, since it has no fragment of M.
    bool is_decay_warp = warp == Config::kIntraChunkWarps - 1;
    float A_log2 = ak_scalar_at(&p.A, 0, 0, head) * AK_LOG2E;
    float dt_bias = ak_scalar_at(&p.dt_bias, 0, 0, head);
    uint32_t dt_bits[kTokensPerLane]; // not yet converted, so that nothing waits for the load

    DEVICE void load_dt(Chunk chunk) {
        unrolled_for (int i = 0; i < kTokensPerLane; i++) {
            int t = lane_id() * kTokensPerLane + i;
            const char *entry = ak_row(&p.dt, 0, chunk.first_token + t, head);
            if (is_decay_warp) dt_bits[i] = load_float_bits(p.dt.type, entry, t < chunk.tokens);
        }
    }

    DEVICE void sum_log_decays(Chunk chunk, Inputs &inputs) const {
        float dt[kTokensPerLane];
        unrolled_for (int i = 0; i < kTokensPerLane; i++) {
            int t = lane_id() * kTokensPerLane + i;
            dt[i] = t < chunk.tokens ? ak_ssd_dt(&p, float_of(p.dt.type, dt_bits[i]) + dt_bias) : 0;
        }
        store_token_decays<kChunkSize>(inputs.tokens, dt, A_log2);
    }

    // A thread takes four channels of a few tokens. All its loads come before its stores, so that they overlap.
    DEVICE void scale_x(Inputs &inputs, Results &results) const {
        constexpr int kTokenStep = kThreads / kThreadsPerToken;
        constexpr int kTokensPerThread = kChunkSize / kTokenStep;
        constexpr bool kAligned = true;
        static_assert(kChunkSize % kTokenStep == 0, "every thread takes the same number of tokens");

        int first_token = static_cast<unsigned>(thread) / kThreadsPerToken;
        int channel = static_cast<unsigned>(thread) % kThreadsPerToken * 4;
        if constexpr (Config::kScalesOperands) {
            // One warp has all tokens of a channel, and so can find their largest value.
            first_token = lane_id() / kLanesPerToken;
            channel = (warp * kLanesPerToken + lane_id() % kLanesPerToken) * 4;
        }
        Float4 x[kTokensPerThread];
        unrolled_for (int n = 0; n < kTokensPerThread; n++) {
            int t = first_token + n * kTokenStep;
            auto token = inputs.tokens[t];
            float scale = token.dt * fast_exp2(inputs.chunk_log_decay() - token.log_decay);
            x[n] = read_float4(kType<T>, reinterpret_cast<const char *>(inputs.x.at(t, channel)), 0, 4, kAligned);
            unrolled_for (float &value : x[n].values) value *= scale;
        }
        if constexpr (Config::kScalesOperands) scale_channels_for_f16(x, results.x_inverse + channel);
        unrolled_for (int n = 0; n < kTokensPerThread; n++) {
            int t = first_token + n * kTokenStep;
            write_float4(kType<T>, reinterpret_cast<char *>(results.scaled_x.at(t, channel)), 0, 4, x[n], kAligned);
        }
    }

    template <int kTokens> static DEVICE void scale_channels_for_f16(Float4 (&x)[kTokens], float *inverses) {
        Float4 inverse;
        unrolled_for (int i = 0; i < 4; i++) {
            float largest = 0;
            unrolled_for (const Float4 &token : x) largest = fmaxf(largest, fabsf(token.values[i]));
            unrolled_for (int distance = kLanesPerToken; distance < kWarpSize; distance *= 2)
                largest = fmaxf(largest, shfl_xor(largest, distance));
            F16Scale scale = F16Scale::of(largest);
            unrolled_for (Float4 &token : x) token.values[i] *= scale.factor;
            inverse.values[i] = scale.inverse;
        }
        if (lane_id() < kLanesPerToken) *reinterpret_cast<Float4 *>(inverses) = inverse;
    }

    // The warp that computes each 16 x 16 fragment of M's lower triangle:
    //   0
    //   1 1
    //   2 2 3
    //   4 4 5 5
    DEVICE void compute_m(Inputs &inputs, Results &results) const {
        constexpr int kFragmentRows = kChunkSize / 16;
        static_assert(kFragmentRows <= 4, "the table above has four rows");
        static_assert(kFragmentRows <= 2 || Config::kIntraChunkWarps >= 6, "every fragment needs a warp");

        int row = warp < 2 ? warp : warp / 2 + 1;
        if (row >= kFragmentRows || params.states_only) return;
        int column = warp > 2 ? warp % 2 * 2 : 0;
        if constexpr (kFragmentRows > 1) {
            if (column < row) return compute_m_fragments<2>(inputs, results, 16 * row, 16 * column);
        }
        compute_m_fragments<1>(inputs, results, 16 * row, 16 * column);
    }

    // M[first_t : first_t + 16][first_s : first_s + 16 kFragments]
    template <int kFragments>
    DEVICE void compute_m_fragments(Inputs &inputs, Results &results, int first_t, int first_s) const {
        using Gemm = FastMma<T>;

        // M = C B^T
        AccFragment M[kFragments] = {};
#pragma unroll Gemm::kUnroll
        for (int k = 0; k < Config::kStateSize; k += 16) {
            auto C = Gemm::load_a(inputs.C.at(first_t, k), inputs.C.kStride);
            unrolled_for (int n = 0; n < kFragments; n++)
                Gemm::mma(M[n], C, Gemm::load_b(inputs.B.at(first_s + 16 * n, k), inputs.B.kStride));
        }

        // M[t][s] *= 2^(L[t] - L[s]) dt[s], under the causal mask
        int lane_s = first_s + AccFragment::first_column();
        for_each_element(M, [&](float &value, int r, int offset) {
            int t = first_t + AccFragment::row(r);
            auto source = inputs.tokens[lane_s + offset];
            value *= source.dt * fast_exp2(inputs.tokens[t].log_decay - source.log_decay);
            value = offset > t - lane_s ? 0 : value;
        });

        if constexpr (Config::kScalesOperands) {
            static_assert(16 * kFragments <= Config::kBlockColumns, "a warp's fragments lie in one block");
            float *inverses = results.M_inverse[first_s / Config::kBlockColumns] + first_t;
            F16Scale scales[AccFragment::kRows];
            unrolled_for (int r = 0; r < AccFragment::kRows; r++) {
                scales[r] = F16Scale::of_row(M, r);
                if (AccFragment::first_column() == 0) inverses[AccFragment::row(r)] = scales[r].inverse;
            }
            for_each_element(M, [&](float &value, int r, int) { value *= scales[r].factor; });
        }

        unrolled_for (int n = 0; n < kFragments; n++) {
            unrolled_for (int r = 0; r < AccFragment::kRows; r++) {
                T *row = results.M.at(first_t + AccFragment::row(r), first_s + 16 * n);
                M[n].store_row(kType<T>, reinterpret_cast<char *>(row), r, 16);
            }
        }
    }
};

} // namespace ak
