// Brings a head block's query rows into smem, with zeros for padding.
#pragma once

#include "gpu/attention/decode/params.cuh"
#include "gpu/common/f16_scale.cuh"
#include "gpu/common/rows.cuh"

namespace ak::decode {

// One row of Q on its way into smem.
struct QueryConversion {
    const char *from;
    int32_t from_type, size;
    char *to;
    int32_t terms, term_bytes;
    float *factor;
    int32_t key_type; // in smem
};

// One warp converts the row. Each term is what the ones before it have left over, rounded to the MMA's type.
//
// Against f16 or compressed keys the GEMM is in f16, whose range an f32 or bf16 query may exceed. The row is
// therefore scaled, and the inverse goes to `factor`, to be applied to S.
template <typename T, int kWidth, bool kIsQuantised> OUT_OF_LINE void convert_query(QueryConversion row) {
    constexpr int kChannelsPerPass = 4 * kWarpSize;
    constexpr int kPasses = (kWidth + kChannelsPerPass - 1) / kChannelsPerPass;

    bool has_compressed_keys = kIsQuantised && ak_is_compressed(row.key_type);
    int32_t type = kIsQuantised && row.key_type == AK_BF16 ? AK_BF16 : kType<T>;
    Float4 values[kPasses];
    float largest = 0;
    unrolled_for (int pass = 0; pass < kPasses; pass++) {
        values[pass] = read_float4(row.from_type, row.from, 4 * (pass * kWarpSize + lane_id()), row.size);
        unrolled_for (float x : values[pass].values) largest = fmaxf(largest, fabsf(x));
    }

    // Floats that are not negative compare as their bits do.
    F16Scale scale = {1, 1};
    if (type == AK_F16) scale = F16Scale::of(bit_cast<float>(warp_max(bit_cast<int>(largest))));
    if (lane_id() == 0) *row.factor = scale.inverse;

    rolled_for (int term = 0; term < row.terms; term++) {
        unrolled_for (int n = 0; n < 4 * kPasses; n++) {
            int channel = 4 * (n / 4 * kWarpSize + lane_id()) + n % 4;
            int column = has_compressed_keys ? dequantised_q_column(channel) : channel;
            float &left_over = values[n / 4].values[n % 4];
            if (term == 0) left_over *= scale.factor;
            if (column < kWidth) write_value(type, row.to + term * row.term_bytes, column, left_over);
            left_over -= unpack(type, pack(type, left_over, 0));
        }
    }
}

// All threads make both calls.
template <typename Config> class QLoader {
  public:
    DEVICE QLoader(const Params &params, const WorkTile &work, char *smem, const WarpIndex<Config> &warp)
        : params(params), p(params.problem), layout(params.smem), work(work), smem(smem), warp(warp),
          first_row(warp.head_block * layout.block_rows),
          real_rows(work.valid_tokens() * params.scheduler.heads.value) {}

    // Starts the copies of the rows, or prefetches those that are to be converted.
    DEVICE void start() const {
        int row_bytes = p.head_size * ak_float_bytes(p.q.type);
        for_each_chunk(0, real_rows, [&](int r, int byte) {
            if (is_copied())
                cp_async(place(r) + byte, source(r) + byte, byte < row_bytes);
            else
                prefetch(source(r) + ak_min(byte * ak_float_bytes(p.q.type) / sizeof(T), row_bytes - 1));
        });
    }

    // The rest, while the first loads of K and V are in flight.
    DEVICE void finish() const {
        bool is_last_block = warp.head_block == params.warps.head_blocks - 1;
        int rows = is_last_block ? layout.q_rows - first_row : layout.block_rows;
        float *factors = layout.q_factors(smem) + first_row;
        for_each_chunk(real_rows, rows, [&](int r, int byte) {
            rolled_for (int term = 0; term < (Config::kHasOptions ? layout.terms : 1); term++)
                *reinterpret_cast<uint4 *>(place(r) + term * layout.q_term_bytes + byte) = uint4{};
        });
        int first_unscaled = is_copied() ? 0 : real_rows;
        rolled_for (int r = first_unscaled + warp.thread(params.warps); r < rows; r += threads()) factors[r] = 1;
        if (is_copied()) return;

        rolled_for (int r = warp.warp(params.warps); r < real_rows; r += params.warps.per_head_block()) {
            convert_query<T, Config::kWidth, Config::kIsQuantised>({source(r), p.q.type, p.head_size, place(r),
                                                                    layout.terms, layout.q_term_bytes, factors + r,
                                                                    layout.k.type});
        }
    }

  private:
    using T = typename Config::T;

    const Params &params;
    const ak_attention &p;
    const SmemLayout &layout;
    const WorkTile &work;
    char *smem;
    const WarpIndex<Config> &warp;
    int first_row; // of the head block, in smem
    int real_rows;

    DEVICE bool is_copied() const { return params.q_is_copied; }
    DEVICE int threads() const { return params.warps.per_head_block() * kWarpSize; }

    // The head block's threads share out the 16-byte chunks of some rows in smem. Calls visit(row, first byte).
    template <typename Visit> DEVICE void for_each_chunk(int begin_row, int end_row, Visit visit) const {
        constexpr uint32_t kChunksPerRow = Config::kWidth * sizeof(T) / kCopyBytes;
        uint32_t first = begin_row * kChunksPerRow + warp.thread(params.warps);
        rolled_for (uint32_t chunk = first; chunk < end_row * kChunksPerRow; chunk += threads())
            visit(chunk / kChunksPerRow, chunk % kChunksPerRow * kCopyBytes);
    }

    DEVICE const char *source(int r) const {
        QueryRow row = params.scheduler.row(work, r);
        return ak_query_row(&p.q, &work.sequence, row.token, row.head);
    }

    DEVICE char *place(int r) const {
        return smem + SmemLayout::kQOffset + (first_row + r) * q_stride(kType<T>, Config::kWidth);
    }
};

} // namespace ak::decode
