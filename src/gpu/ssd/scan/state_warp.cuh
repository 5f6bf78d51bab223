// The scan's state warps. Each keeps 16 channels of the state S in registers, and does for every chunk:
//
//   y = 2^L (C S^T) + D x + M x        [chunk][16]
//   S = 2^L[last] S + scaled_x^T B     [16][N]
//
// intra_chunk_warp.cuh defines L, M and scaled_x.
#pragma once

#include "gpu/common/f16_scale.cuh"
#include "gpu/common/f32_mma.cuh"
#include "gpu/ssd/decay.cuh"
#include "gpu/ssd/scan/carried_state.cuh"
#include "gpu/ssd/scan/pipeline.cuh"

namespace ak {

// Gates and stores one value of any type. It is rarely used, and so is kept out of the main loop's code.
static OUT_OF_LINE void store_scan_output(const ak_ssd &p, int token, int head, int channel, float y) {
    if (p.z.data) y = silu_gate(y, ak_read(p.z.type, ak_row(&p.z, 0, token, head), channel));
    write_value(p.out.type, ak_row(&p.out, 0, token, head), channel, y);
}

template <typename Config> class StateWarp : public ChunkSteps {
    using T = typename Config::T;
    using Gemm = FastMma<T>;
    using Smem = typename Config::Smem;
    using Inputs = typename Config::Inputs;
    using Results = typename Config::IntraChunkResults;

  public:
    DEVICE StateWarp(const ScanParams &params, Smem &smem, int head)
        : params(params), p(params.problem), smem(smem), head(head) {}

    DEVICE void run(ChunkIterator chunks) {
        state.begin(chunks);
        run_main_loop<Config>(p, chunks, *this);
        state.end(chunks);
    }

    DEVICE void state_step(Chunk chunk, int input_stage, int result_stage) {
        Inputs &inputs = smem.inputs[input_stage];
        Results &results = smem.results[result_stage];
        if (!params.states_only) compute_output(chunk, inputs, results);
        update_state(inputs, results);
        state.end_chunk(chunk, inputs.chunk_log_decay());
    }

  private:
    static constexpr int kChunkSize = Config::kChunkSize;
    static constexpr int kTokenFragments = kChunkSize / 16;
    static constexpr int kStateFragments = Config::kStateSize / 16;

    using Output = AccFragment[kTokenFragments]; // [chunk][16]

    const ScanParams &params;
    const ak_ssd &p;
    Smem &smem;
    int head;
    CarriedState<Config> state{params, head};
    int tile_channel = 16 * warp_id();       // the warp's first, within the CTA's tile
    int first_channel = state.first_channel; // and within the head
    AccFragment D = load_d();                // in its first row

    // The channel of the lane's column c of y.
    DEVICE int channel_of(int c) const {
        return first_channel + AccFragment::first_column() + AccFragment::column_step(c);
    }

    DEVICE AccFragment load_d() const {
        AccFragment row;
        unrolled_for (int c = 0; c < AccFragment::kColumns; c++)
            row(0, c) = ak_scalar_at(&p.D, 0, ak_min(channel_of(c), p.head_size - 1), head);
        return row;
    }

    // Calls visit(fragment, r, t) for each token t of the chunk that the lane has values of, in fragment(r, c).
    template <typename Visit> static DEVICE void for_each_token(Output &y, Visit visit) {
        unrolled_for (int n = 0; n < kTokenFragments; n++) {
            unrolled_for (int r = 0; r < AccFragment::kRows; r++) visit(y[n], r, 16 * n + AccFragment::row(r));
        }
    }

    DEVICE void compute_output(Chunk chunk, Inputs &inputs, Results &results) {
        // y = C S^T
        Output y = {};
        if constexpr (Config::kScalesOperands)
            multiply_scaled_state(y, inputs);
        else
            multiply_state(y, inputs, [](const AccFragment &S) { return S; });

        // y = 2^L y + D x
        for_each_token(y, [&](AccFragment &fragment, int r, int t) {
            AccFragment x;
            x.load_row(kType<T>, reinterpret_cast<const char *>(inputs.x.at(t, tile_channel)), r, 16);
            unrolled_for (int c = 0; c < AccFragment::kColumns; c++)
                fragment(r, c) = fragment(r, c) * results.decay[t] + D(0, c) * x(r, c);
        });

        // y += M x, over M's lower triangle
        if constexpr (Config::kScalesOperands)
            multiply_scaled_m(y, inputs, results);
        else
            multiply_m(y, inputs, results);

        // out = y silu(z)
        if (!params.direct_out)
            store_output_by_value(chunk, y);
        else
            store_output_by_row(chunk, y);
    }

    // y += C prepare(S)^T, with S straight from its accumulators
    template <typename Prepare> DEVICE void multiply_state(Output &y, Inputs &inputs, Prepare prepare) const {
        unrolled_for (int n = 0; n < kStateFragments; n++) {
            auto S = Gemm::to_b(prepare(state.fragments[n]));
            unrolled_for (int t = 0; t < kTokenFragments; t++)
                Gemm::mma(y[t], Gemm::load_a(inputs.C.at(16 * t, 16 * n), inputs.C.kStride), S);
        }
    }

    DEVICE void multiply_scaled_state(Output &y, Inputs &inputs) const {
        float factors[AccFragment::kRows];
        AccFragment inverses; // by row
        unrolled_for (int r = 0; r < AccFragment::kRows; r++) {
            F16Scale scale = F16Scale::of_row(state.fragments, r);
            factors[r] = scale.factor;
            inverses(r, 0) = scale.inverse;
        }
        multiply_state(y, inputs, [&](AccFragment S) {
            unrolled_for (int r = 0; r < AccFragment::kRows; r++) {
                unrolled_for (int c = 0; c < AccFragment::kColumns; c++) S(r, c) *= factors[r];
            }
            return S;
        });
        // A channel is a row of S, but a column of y.
        unrolled_for (int c = 0; c < AccFragment::kColumns; c++) {
            float inverse = inverses.shfl_transposed_element(c, 0);
            for_each_token(y, [&](AccFragment &fragment, int r, int) { fragment(r, c) *= inverse; });
        }
    }

    static DEVICE auto load_m(Results &results, int t, int s) {
        return Gemm::load_a(results.M.at(16 * t, 16 * s), results.M.kStride);
    }

    DEVICE auto load_x(Inputs &inputs, int s) const {
        return Gemm::load_b_transposed(inputs.x.at(16 * s, tile_channel), inputs.x.kStride);
    }

    DEVICE void multiply_m(Output &y, Inputs &inputs, Results &results) const {
        unrolled_for (int s = 0; s < kTokenFragments; s++) {
            auto x = load_x(inputs, s);
            unrolled_for (int t = s; t < kTokenFragments; t++) Gemm::mma(y[t], load_m(results, t, s), x);
        }
    }

    DEVICE void multiply_scaled_m(Output &y, Inputs &inputs, Results &results) const {
        static_assert(Config::kBlockColumns == 2 * 16 && kTokenFragments % 2 == 0, "M is blocks of two fragments");
        unrolled_for (int s = 0; s < kTokenFragments; s += 2) {
            auto left_x = load_x(inputs, s);
            auto right_x = load_x(inputs, s + 1);
            unrolled_for (int t = s; t < kTokenFragments; t++) {
                AccFragment product = {};
                Gemm::mma(product, load_m(results, t, s), left_x);
                if (t > s) Gemm::mma(product, load_m(results, t, s + 1), right_x);
                unrolled_for (int r = 0; r < AccFragment::kRows; r++) {
                    float inverse = results.M_inverse[s / 2][16 * t + AccFragment::row(r)];
                    unrolled_for (int c = 0; c < AccFragment::kColumns; c++) y[t](r, c) += inverse * product(r, c);
                }
            }
        }
    }

    DEVICE void store_output_by_row(Chunk chunk, Output &y) const {
        auto channels_of = [&](int t) { return t < chunk.tokens ? p.head_size - first_channel : 0; };
        const char *z = ak_row(&p.z, 0, chunk.first_token, head) + first_channel * sizeof(T);
        char *out = ak_row(&p.out, 0, chunk.first_token, head) + first_channel * sizeof(T);
        if (p.z.data) {
            for_each_token(y, [&](AccFragment &fragment, int r, int t) {
                AccFragment gate;
                gate.load_row(kType<T>, z + t * p.z.token_stride, r, channels_of(t));
                unrolled_for (int c = 0; c < AccFragment::kColumns; c++)
                    fragment(r, c) = silu_gate(fragment(r, c), gate(r, c));
            });
        }
        for_each_token(y, [&](AccFragment &fragment, int r, int t) {
            fragment.store_row(kType<T>, out + t * p.out.token_stride, r, channels_of(t));
        });
    }

    DEVICE void store_output_by_value(Chunk chunk, Output &y) const {
        for_each_token(y, [&](AccFragment &fragment, int r, int t) {
            unrolled_for (int c = 0; c < AccFragment::kColumns; c++) {
                int channel = channel_of(c);
                if (t < chunk.tokens && channel < p.head_size)
                    store_scan_output(p, chunk.first_token + t, head, channel, fragment(r, c));
            }
        });
    }

    // S = 2^L[last] S + scaled_x^T B
    DEVICE void update_state(Inputs &inputs, Results &results) {
        float decay = results.decay[kChunkSize - 1];
        if constexpr (Config::kScalesOperands) {
            float inverses[AccFragment::kRows];
            unrolled_for (int r = 0; r < AccFragment::kRows; r++)
                inverses[r] = results.x_inverse[tile_channel + AccFragment::row(r)];
            // With opaque(), AMD's compiler updates S in its own register.
            update_by_fragment(inputs, results, [&](float S, float increment, int r) {
                return opaque(decay * S) + inverses[r] * increment;
            });
        } else if constexpr (kType<T> == AK_F32) {
            Decay precise = Decay::of(decay, inputs.chunk_log_decay() * (1 / AK_LOG2E));
            update_by_fragment(inputs, results,
                               [&](float S, float increment, int) { return precise.apply(S, increment); });
        } else {
            update_in_place(inputs, results, decay);
        }
    }

    // S = update(S, scaled_x^T B, r), for each element
    template <typename Update> DEVICE void update_by_fragment(Inputs &inputs, Results &results, Update update) {
        decltype(Gemm::load_a_transposed(nullptr, 0)) x[kTokenFragments];
        unrolled_for (int t = 0; t < kTokenFragments; t++)
            x[t] = Gemm::load_a_transposed(results.scaled_x.at(16 * t, tile_channel), results.scaled_x.kStride);
        unrolled_for (int n = 0; n < kStateFragments; n++) {
            AccFragment increment = {};
            unrolled_for (int t = 0; t < kTokenFragments; t++)
                Gemm::mma(increment, x[t], Gemm::load_b_transposed(inputs.B.at(16 * t, 16 * n), inputs.B.kStride));
            AccFragment &S = state.fragments[n];
            unrolled_for (int r = 0; r < AccFragment::kRows; r++) {
                unrolled_for (int c = 0; c < AccFragment::kColumns; c++) S(r, c) = update(S(r, c), increment(r, c), r);
            }
            sched_barrier(); // or AMD's compiler holds many increments at once, and spills
        }
    }

    // The MMAs add to the state itself, which takes the fewest instructions.
    DEVICE void update_in_place(Inputs &inputs, Results &results, float decay) {
        for_each_element(state.fragments, [&](float &value, int, int) { value *= decay; });
        unrolled_for (int t = 0; t < kChunkSize; t += 16) {
            auto x = Gemm::load_a_transposed(results.scaled_x.at(t, tile_channel), results.scaled_x.kStride);
            unrolled_for (int n = 0; n < kStateFragments; n++)
                Gemm::mma(state.fragments[n], x, Gemm::load_b_transposed(inputs.B.at(t, 16 * n), inputs.B.kStride));
        }
    }
};

} // namespace ak
