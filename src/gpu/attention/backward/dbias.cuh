// The dbias kernel: dbias = bias_scale * dS, summed along the axes on which the bias is broadcast.
//
// A CTA takes one tile of dbias, and recomputes in order every tile of scores that shares its entries. So it needs no
// atomics, and its bits never vary. The grid is dbias's [batch][head][query tile][key tile].
#pragma once

#include "gpu/attention/backward/launch.cuh"
#include "gpu/attention/backward/mma_gemms.cuh"
#include "gpu/attention/backward/recompute.cuh"

namespace ak {

template <typename T> class Dbias {
  public:
    // Wider heads go in slices, which costs nothing here, since one CTA takes them all.
    using Config = BackwardConfig<MmaGemms<T>, kNarrowHead, Gradient::kDQ>;

    static int64_t ctas(const ak_backward &problem) {
        int64_t batch = problem.dbias.batch_stride ? problem.forward.batch : 1;
        return batch * heads(problem) * query_tiles(problem) * key_tiles(problem);
    }

    static DEVICE void run(const BackwardParams &params) {
        const ak_backward &problem = params.problem;
        int index = blockIdx.x;
        ScoreTile first = {};
        first.key = index % key_tiles(problem) * kKeys;
        index /= key_tiles(problem);
        first.query = index % query_tiles(problem) * kQueries;
        index /= query_tiles(problem);
        first.head = index % heads(problem);
        int first_b = index / heads(problem);

        Scores sums = {};
        for (int b = first_b; b < axis_end(problem.dbias.batch_stride, first_b, problem.forward.batch); b++)
            add_sequence(params, b, first, sums);
        store(problem, first_b, first, sums);
    }

  private:
    using Scores = typename Config::Scores;
    static constexpr int kQueries = Config::kQueries;
    static constexpr int kKeys = Config::kKeys;

    static HOST_DEVICE int heads(const ak_backward &problem) {
        return problem.dbias.head_stride ? problem.forward.q_heads : 1;
    }
    static HOST_DEVICE int query_tiles(const ak_backward &problem) {
        return static_cast<int>(ak_ceil_div(problem.dbias_queries, kQueries));
    }
    static HOST_DEVICE int key_tiles(const ak_backward &problem) {
        return static_cast<int>(ak_ceil_div(problem.dbias_keys, kKeys));
    }

    // Where a sum that starts at `first` ends: after that one index, or at `size` if the axis is broadcast.
    static DEVICE int axis_end(int64_t stride, int first, int size) { return stride ? ak_min(first + 1, size) : size; }

    static DEVICE int saturating_add(int token, int step) { return token + ak_min(step, INT32_MAX - token); }

    static DEVICE void add_sequence(const BackwardParams &params, int b, ScoreTile first, Scores &sums) {
        const ak_attention &p = params.problem.forward;
        const ak_score_table &dbias = params.problem.dbias;
        ak_sequence sequence = ak_sequence_at(&p, b);
        for (int head = first.head; head < axis_end(dbias.head_stride, first.head, p.q_heads); head++) {
            for (int i = first.query; i < axis_end(dbias.query_stride, first.query, sequence.q.length);
                 i = saturating_add(i, kQueries)) {
                for (int j = first.key; j < axis_end(dbias.key_stride, first.key, sequence.kv.length);
                     j = saturating_add(j, kKeys))
                    add_tile(params, sequence, {head, i, j}, sums);
            }
        }
    }

    static DEVICE void add_tile(const BackwardParams &params, const ak_sequence &sequence, ScoreTile tile,
                                Scores &sums) {
        constexpr int kFirstSlice = 0;
        constexpr int kStage = 0;
        const ak_attention &p = params.problem.forward;
        KeyRanges ranges = key_ranges(p, sequence, tile.query, Config::kQueries);
        tile.flags = classify_score_tile<Config>(params, sequence, tile, ranges);
        if (!(tile.flags & AK_TILE_VISIBLE)) return;

        Recompute<Config> recompute = {params, p, sequence, tile.head / p.group};
        Scores P, dS;
        recompute.load_tile(tile, kFirstSlice);
        recompute.template compute_p_and_ds<ScoreGradient::kAfterSoftcap>(P, dS, tile, kStage, [] {});

        float bias_scale = ak_head_value(&p.bias_scale, tile.head, 1);
        combine(sums, dS, [=](float sum, float ds) { return sum + bias_scale * ds; });
        __syncthreads();
    }

    // The sums go through smem, where a thread can add up the rows or columns of a broadcast axis.
    static DEVICE void store(const ak_backward &problem, int b, ScoreTile first, Scores &sums) {
        static_assert(sizeof(float[kQueries][kKeys]) <= sizeof(typename Config::Smem),
                      "the sums reuse the operands' smem");
        auto tile = reinterpret_cast<float(*)[kKeys]>(dynamic_smem());
        for_each_element(sums, [&](float &value, int r, int offset) {
            tile[16 * warp_id() + AccFragment::row(r)][AccFragment::first_column() + offset] = value;
        });
        __syncthreads();

        for (int n = threadIdx.x; n < kQueries * kKeys; n += kBackwardThreads) {
            int i = n / kKeys;
            int j = n % kKeys;
            if (i >= problem.dbias_queries - first.query || j >= problem.dbias_keys - first.key) continue;
            float *entry = ak_dbias_at(&problem, b, first.head, first.query + i, first.key + j);
            float sum = problem.adds_to_dbias ? *entry : 0;
            rolled_for (int row = i; row < axis_end(problem.dbias.query_stride, i, kQueries); row++) {
                rolled_for (int column = j; column < axis_end(problem.dbias.key_stride, j, kKeys); column++)
                    sum += tile[row][column];
            }
            *entry = sum;
        }
    }
};

template <typename T>
__global__ void MAX_REGISTERS(kMaxBackwardRegisters, kBackwardThreads)
    backward_dbias(GRID_CONSTANT BackwardParams params) {
    if constexpr (Mma<T>::kCompiled) Dbias<T>::run(params);
}

template <typename T> DbiasKernel dbias_kernel() {
    DbiasKernel kernel;
    kernel.function = backward_dbias<T>;
    kernel.ctas = Dbias<T>::ctas;
    kernel.smem_bytes = Dbias<T>::Config::smem_bytes(1);
    return kernel;
}

} // namespace ak
