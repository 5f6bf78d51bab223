// The attention of one query row over some of its keys, and how such results combine. It serves between the warps of a
// decode CTA, and between the splits of a work tile in decode and in prefill.
//
//   a partial result   O = sum_j exp(s_j - m) v_j      l = sum_j exp(s_j - m)      for an m near the largest score
//   several combined   m = max_i m_i      O = sum_i exp(m_i - m) O_i      and l likewise
//   the output         O / l      lse = m + ln(l)
#pragma once

#include "core/attention/softmax.h"
#include "gpu/attention/scheduler.cuh"
#include "gpu/common/rows.cuh"

namespace ak {

// One thread's share: four channels of O, and a copy of (m, l). It starts as the result over no keys.
struct Partial {
    static constexpr int kChannels = 4;

    Float4 o = {};
    ak_softmax_state state = {-INFINITY, 0};

    // A row in memory is `size` channels of O and then (m, l), all in f32.
    static DEVICE Partial load(float *row, int channel, int size) {
        return {*reinterpret_cast<const Float4 *>(row + channel),
                bit_cast<ak_softmax_state>(*reinterpret_cast<const float2 *>(ak_partial_state(row, size)))};
    }

    DEVICE void store(float *row, int channel, int size) const {
        *reinterpret_cast<Float4 *>(row + channel) = o;
        if (channel == 0) *ak_partial_state(row, size) = state;
    }

    // Combines 1 to kFew rows that lie `stride` floats apart.
    static constexpr int kFew = 4;
    static DEVICE Partial combine_few_rows(float *row, int stride, int count, int channel, int size) {
        Partial loaded[kFew];
        float row_max = -INFINITY;
        unrolled_for (int n = 0; n < kFew; n++) {
            if (n == 0 || n < count) loaded[n] = load(row + n * stride, channel, size);
            row_max = fmaxf(row_max, loaded[n].state.max);
        }
        Partial result = {{}, {row_max, 0}};
        unrolled_for (const Partial &other : loaded) {
            float factor = rescale_factor(other.state.max, row_max);
            result.add(other.o, factor);
            result.state.sum = fmaf(factor, other.state.sum, result.state.sum);
        }
        return result;
    }

    // The same for any number, by a whole warp. Each lane works out the factor of one row, for all of them.
    static DEVICE Partial combine_rows(float *row, int stride, int count, int channel, int size) {
        constexpr int kAtOnce = 16;
        if (count <= kFew) return combine_few_rows(row, stride, count, channel, size);
        Partial result;
        rolled_for (; count > 0; count -= kAtOnce) {
            int own = lane_id() % kAtOnce;
            ak_softmax_state state = own < count ? load(row + own * stride, 0, size).state : Partial{}.state;
            Float4 rows[kAtOnce];
            unrolled_for (int n = 0; n < kAtOnce; n++)
                rows[n] = load(row + ak_min(n, count - 1) * stride, channel, size).o;
            row += int64_t{kAtOnce} * stride;

            float row_max = fmaxf(state.max, result.state.max);
            unrolled_for (int lanes = 1; lanes < kAtOnce; lanes *= 2)
                row_max = fmaxf(row_max, shfl_xor(row_max, lanes));
            float factor = rescale_factor(state.max, row_max);
            float sum = rounded_product(factor, state.sum);
            unrolled_for (int lanes = 1; lanes < kAtOnce; lanes *= 2) sum += shfl_xor(sum, lanes);

            Partial earlier = result;
            float earlier_factor = rescale_factor(earlier.state.max, row_max);
            result = {{}, {row_max, fmaf(earlier_factor, earlier.state.sum, sum)}};
            result.add(earlier.o, earlier_factor);
            unrolled_for (int n = 0; n < kAtOnce; n++) result.add(rows[n], shfl(factor, n));
        }
        return result;
    }

    // For the result over all keys: adds the sink, normalises, and stores out and lse.
    DEVICE void store_output(const ak_attention &p, const WorkTile &work, QueryRow row, int channel) const {
        bool stores_lse = channel == 0;
        float factor =
            ak_finish_row(&p, &work.sequence, row.token, row.head, work.kv_head, state.max, state.sum, stores_lse);
        char *out = ak_query_row(&p.out, &work.sequence, row.token, row.head);
        Float4 x = {}; // a row that saw no key is zeros, even if it gathered NaN from hidden values
        unrolled_for (int i = 0; i < kChannels; i++) x.values[i] = factor == 0 ? 0 : factor * o.values[i];
        bool is_aligned = reinterpret_cast<uintptr_t>(out) % sizeof x == 0 && p.value_size % kChannels == 0;
        write_float4(p.out.type, out, channel, p.value_size, x, is_aligned);
    }

  private:
    // -inf less -inf would be NaN.
    static DEVICE float rescale_factor(float max, float new_max) {
        return fast_exp2((max - fmaxf(new_max, -FLT_MAX)) * AK_LOG2E);
    }

    DEVICE void add(const Float4 &other, float factor) {
        unrolled_for (int i = 0; i < kChannels; i++) o.values[i] = fmaf(factor, other.values[i], o.values[i]);
    }
};

// What one warp combines of a row, as this lane sees it.
struct RowPiece {
    int row;
    int channel; // this lane's first, which may lie past the row's end
};

// A work tile whose keys were split, and where its partial results lie: [split][row of the tile].
struct SplitTile {
    WorkTile work;
    int32_t splits;     // below 2 there is nothing to combine
    int32_t split_rows; // from one split's results to the next's
    int64_t first_row;  // in Partials
};

// The rows of partial results in a workspace.
struct Partials {
    static constexpr int kWarpChannels = Partial::kChannels * kWarpSize;

    float *rows;
    int32_t row_floats;
    ak_divisor row_warps; // the pieces of a row

    static Partials at(char *memory, const ak_attention &p) {
        int warps = static_cast<int>(ak_ceil_div(p.value_size, kWarpChannels));
        return {reinterpret_cast<float *>(memory), ak_partial_floats(p.value_size), ak_divisor_of(warps)};
    }

    static int64_t row_bytes(const ak_attention &p) { return ak_partial_floats(p.value_size) * int64_t{sizeof(float)}; }

    DEVICE float *row(int64_t n) const { return rows + n * row_floats; }

    DEVICE float *row(const SplitTile &tile, int split, int r) const {
        return row(tile.first_row + split * tile.split_rows + r);
    }

    // Piece n of a tile.
    DEVICE RowPiece piece(int n) const {
        return {ak_divide(n, row_warps), ak_remainder(n, row_warps) * kWarpChannels + lane_id() * Partial::kChannels};
    }

    // A warp combines the tile's splits `first`, `first + step` and so on.
    DEVICE Partial combine_splits(const SplitTile &tile, int first, int step, RowPiece piece, int size) const {
        int count = (tile.splits - first + step - 1) / step;
        int channel = piece.channel < size ? piece.channel : 0;
        return Partial::combine_rows(row(tile, first, piece.row), step * tile.split_rows * row_floats, count, channel,
                                     size);
    }
};

} // namespace ak
