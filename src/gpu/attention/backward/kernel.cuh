// Attention's backward pass, as a dQ kernel and a dK/dV kernel. docs/kernels/backward.md has the design.
//
//   S = Q K^T      dP = dO V^T      P = exp(S - lse)      dS = P * (dP - delta)
//   dQ = dS K      dK = dS^T Q      dV = P^T dO
//
// A CTA of the dQ kernel takes 64 queries of one head, and loops over the keys. A CTA of the dK/dV kernel takes 64 keys
// of one KV head, and loops over the queries of all heads of its group. Both recompute S and dP, which makes seven
// GEMMs where five would do. In return no CTA adds to another's sums, so there are no atomics and the bits never vary.
//
// The grid is [work tile] by [slice of the head's channels].
#pragma once

#include "gpu/attention/backward/epilogue.cuh"
#include "gpu/attention/backward/launch.cuh"
#include "gpu/attention/backward/recompute.cuh"

namespace ak {

// Calls accumulate(P, dS, operands) for each of the CTA's tiles that is not empty, with the operands of its columns.
template <typename Config, typename Accumulate>
DEVICE void for_each_score_tile(const Recompute<Config> &recompute, int head, int token, Accumulate accumulate) {
    constexpr int kFirstSlice = 0;
    const BackwardParams &params = recompute.params;
    ScoreTileIterator<Config> tiles(params, recompute.sequence, head, Config::kTransposed ? recompute.p.group : 1,
                                    token);
    bool has_tile = tiles.advance(params, recompute.sequence);
    if (has_tile) recompute.load_tile(tiles.tile, kFirstSlice);

    int stage = 0;
    while (has_tile) {
        auto prefetch_next_tile = [&] {
            has_tile = tiles.advance(params, recompute.sequence);
            if (has_tile && params.double_buffered) recompute.load_columns(tiles.tile, kFirstSlice, stage ^ 1);
        };
        typename Config::Scores P, dS;
        recompute.template compute_p_and_ds<ScoreGradient::kBeforeSoftcap>(P, dS, tiles.tile, stage,
                                                                           prefetch_next_tile);
        accumulate(P, dS, recompute.smem().columns(stage));

        // With one stage, the next load must wait until all warps are done with this tile.
        if (!params.double_buffered && has_tile) {
            __syncthreads();
            if (recompute.slices() > 1) recompute.load_rows(tiles.tile, kFirstSlice);
            recompute.load_columns(tiles.tile, kFirstSlice, 0);
        }
        stage ^= params.double_buffered ? 1 : 0;
    }
}

template <typename Config>
DEVICE void compute_dq(const BackwardParams &params, const ak_sequence &sequence, int head, int first_query) {
    using Gemms = typename Config::Gemms;
    const ak_attention &p = params.problem.forward;
    Recompute<Config> recompute = {params, p, sequence, head / p.group};

    typename Config::Accumulator dQ = {};
    for_each_score_tile(recompute, head, first_query, [&](auto &, auto &dS, auto &keys) {
        // dQ += dS K
        Gemms::gemm_ab(dQ, dS, keys.K);
        Gemms::wait(dQ);
    });
    store_gradient<Config>(params, sequence, dQ, recompute.score_scale(), params.problem.dq, p.head_size, head,
                           first_query);
}

template <typename Config>
DEVICE void compute_dk_dv(const BackwardParams &params, const ak_sequence &sequence, int kv_head, int first_key) {
    using Gemms = typename Config::Gemms;
    const ak_attention &p = params.problem.forward;
    Recompute<Config> recompute = {params, p, sequence, kv_head};

    typename Config::Accumulator dK = {};
    typename Config::Accumulator dV = {};
    for_each_score_tile(recompute, kv_head, first_key, [&](auto &P_transposed, auto &dS_transposed, auto &queries) {
        // dV += P^T dO
        Gemms::gemm_ab(dV, P_transposed, queries.dO);
        // dK += dS^T Q
        Gemms::gemm_ab(dK, dS_transposed, queries.Q);
        Gemms::wait(dK, dV);
    });
    store_gradient<Config>(params, sequence, dK, recompute.score_scale(), params.problem.dk, p.head_size, kv_head,
                           first_key);
    store_gradient<Config>(params, sequence, dV, recompute.value_scale(), params.problem.dv, p.value_size, kv_head,
                           first_key);
}

template <typename Config>
__global__ void MAX_REGISTERS(kMaxBackwardRegisters, kBackwardThreads) backward(GRID_CONSTANT BackwardParams params) {
    if constexpr (Mma<typename Config::T>::kCompiled) {
        // Under a causal mask the last queries and the first keys have the most work, so they should start first. The
        // scheduler begins with the last tokens, and the dK/dV kernel reverses its order.
        int index = Config::kTransposed ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
        WorkTile work;
        if (!params.scheduler.locate(params.scheduled, index, work)) return;

        ak_sequence &sequence = Recompute<Config>::smem().sequence;
        if (threadIdx.x == 0) sequence = ak_sequence_at(&params.problem.forward, work.sequence.index);
        __syncthreads();

        if constexpr (Config::kTransposed)
            compute_dk_dv<Config>(params, sequence, work.head, work.token);
        else
            compute_dq<Config>(params, sequence, work.head, work.token);
    }
}

template <typename Gemms, int kWidth> constexpr int backward_smem_bytes(int stages) {
    return ak_max(BackwardConfig<Gemms, kWidth, Gradient::kDQ>::smem_bytes(stages),
                  BackwardConfig<Gemms, kWidth, Gradient::kDKDV>::smem_bytes(stages));
}

// A tile that is too wide for the vendor's GPUs is not compiled, and gets no name.
template <typename Gemms, int kWidth> BackwardKernel backward_kernel([[maybe_unused]] const char *name) {
    using T = typename Gemms::T;
    using DQ = BackwardConfig<Gemms, kWidth, Gradient::kDQ>;
    using DKDV = BackwardConfig<Gemms, kWidth, Gradient::kDKDV>;
    BackwardKernel kernel;
    if constexpr (kWidth <= Gemms::kMaxWidth) {
        kernel.name = name;
        kernel.features = mma_features(kType<T>);
        kernel.smem_bytes = backward_smem_bytes<Gemms, kWidth>(1);
        kernel.double_buffered_smem_bytes = backward_smem_bytes<Gemms, kWidth>(2);
        kernel.dq = backward<DQ>;
        kernel.dk_dv = backward<DKDV>;
        kernel.dbias = dbias_kernel<T>();
        kernel.type = kType<T>;
        kernel.width = kWidth;
        if (kWidth < Gemms::kMaxWidth) kernel.wider_smem_bytes = backward_smem_bytes<Gemms, Gemms::kMaxWidth>(1);
        kernel.converts = Gemms::kConverts;
    }
    return kernel;
}

} // namespace ak
