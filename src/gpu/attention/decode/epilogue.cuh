// Ends a head block's split, in up to three stages:
//
//   1. Each of the warps_kv warps of a query row has seen other keys. Their results are combined through smem.
//   2. That is the output if the split is the whole sequence. Otherwise it goes to the workspace.
//   3. The CTA that is last to store one of the sequence's splits combines them all, unless the combine kernel will.
#pragma once

#include "gpu/attention/decode/kv_reader.cuh"
#include "gpu/attention/softmax.cuh"

namespace ak::decode {

template <typename Config> class Epilogue {
  public:
    DEVICE Epilogue(const Params &params, const WorkTile &work, SplitPlace split, char *smem,
                    const WarpIndex<Config> &warp)
        : params(params), p(params.problem), work(work), split(split), smem(smem), warp(warp),
          rows(work.tokens * params.scheduler.heads.value), thread(warp.thread(params.warps)),
          head_block(ak_divide(work.head, params.scheduler.heads)) {}

    // While the first loads are in flight: brings the counter into L2, or lists the tile for the combine kernel.
    DEVICE void prepare() const {
        if (counts_arrival()) prefetch(params.counters + entry());
        if (params.split_tiles && split.index == 0 && thread == 0) params.split_tiles[entry()] = split_tile();
    }

    // All threads call it, once the pipeline's stages are free.
    DEVICE void run(const AccFragment (&o)[Config::kWarpFragments], const OnlineSoftmax &softmax) const {
        unsigned long long peeked = counts_arrival() ? params.counters[entry()].peek() : 0;
        store_warp_result(o, softmax);
        __syncthreads();

        SplitTile tile = split_tile();
        for_each_own_partial([&](int r, int channel) {
            Partial result = Partial::combine_few_rows(smem_row(0, r), rows * kSmemRowFloats,
                                                       params.warps.warps_kv.value, channel, Config::kValueWidth);
            if (channel >= p.value_size) return;
            if (split.count > 1)
                result.store(params.partials.row(tile, split.index, r), channel, p.value_size);
            else
                result.store_output(p, work, params.scheduler.row(work, r), channel);
        });
        __syncthreads(); // for the arrival, and before the next split overwrites smem
        if (!params.counters || split.count == 1) return;

        bool &is_last = SmemLayout::scratch().is_last_split[warp.head_block];
        if (thread == 0) is_last = params.counters[entry()].arrive(peeked, split.count);
        __syncthreads();
        if (!is_last) return;
        int pieces = rows * params.partials.row_warps.value;
        rolled_for (int n = warp.warp(params.warps); n < pieces; n += params.warps.per_head_block()) {
            RowPiece piece = params.partials.piece(n);
            Partial result = params.partials.combine_splits(tile, 0, 1, piece, p.value_size);
            result.store_output(p, work, params.scheduler.row(work, piece.row), piece.channel);
        }
    }

  private:
    static constexpr int kSmemRowFloats = ak_partial_floats(Config::kValueWidth);

    const Params &params;
    const ak_attention &p;
    const WorkTile &work;
    SplitPlace split;
    char *smem;
    const WarpIndex<Config> &warp;
    int rows;
    int thread;     // in the head block
    int head_block; // in the call

    DEVICE int entry() const { return split.combine_entry * params.scheduler.head_blocks.value + head_block; }
    DEVICE bool counts_arrival() const { return params.counters && split.count > 1 && thread == 0; }

    DEVICE SplitTile split_tile() const {
        int64_t first_partial = head_block * params.partial_count + split.first_partial;
        return {work, split.count, params.smem.block_rows, first_partial * params.smem.block_rows};
    }

    // Results are [head block][warps_kv][rows].
    DEVICE float *smem_row(int warp_kv, int r) const {
        void *results = __builtin_assume_aligned(smem + params.smem.pipeline_offset, sizeof(Float4));
        return static_cast<float *>(results) + ((warp.subtile - warp.kv + warp_kv) * rows + r) * kSmemRowFloats;
    }

    // Stores (O, m, l). All warps_d warps of a row have the same m and l.
    DEVICE void store_warp_result(const AccFragment (&o)[Config::kWarpFragments], const OnlineSoftmax &softmax) const {
        ak_softmax_state states[AccFragment::kRows];
        unrolled_for (int r = 0; r < AccFragment::kRows; r++) states[r] = {softmax.row_max[r], softmax.total_sum(r)};
        int columns[AccFragment::kColumns];
        with_reader<Config>(params.smem.v, [&](auto reader) {
            unrolled_for (int c = 0; c < AccFragment::kColumns; c++) columns[c] = reader.o_column(c);
        });

        unrolled_for (int r = 0; r < AccFragment::kRows; r++) {
            int row = warp.first_row() + AccFragment::row(r);
            if (row >= rows) break;
            float *to = smem_row(warp.kv, row);
            if (warp.d() == 0 && columns[0] == 0) *ak_partial_state(to, Config::kValueWidth) = states[r];
            to += warp.d() * Config::kWarpChannels;
            unrolled_for (int n = 0; n < Config::kWarpFragments; n++) {
                unrolled_for (int c = 0; c < AccFragment::kColumns; c++) to[kFragment * n + columns[c]] = o[n](r, c);
            }
        }
    }

    // The head block's threads share out its rows, four channels at a time. Calls visit(row, first channel).
    template <typename Visit> DEVICE void for_each_own_partial(Visit visit) const {
        constexpr uint32_t kRowThreads = Config::kValueWidth / Partial::kChannels;
        rolled_for (uint32_t n = thread; n < rows * kRowThreads; n += params.warps.per_head_block() * kWarpSize)
            visit(n / kRowThreads, n % kRowThreads * Partial::kChannels);
    }
};

} // namespace ak::decode
