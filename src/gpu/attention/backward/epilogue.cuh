// Stores a CTA's tile of dQ, dK or dV: gradient = scale * accumulator + addend.
#pragma once

#include "gpu/attention/backward/config.cuh"
#include "gpu/common/aligned_row.cuh"
#include "gpu/common/rows.cuh"

namespace ak {

// The tile is the rows from `token` on, and slice number `slice` of their `size` channels. Rows of padding are stored
// too.
template <typename Config, int kFragments>
DEVICE void store_gradient(const BackwardParams &params, const ak_sequence &sequence,
                           AccFragment (&accumulator)[kFragments], float scale, const ak_gradient &gradient, int size,
                           int head, int token, int slice = blockIdx.y) {
    ak_extent extent = Config::kTransposed ? sequence.kv : sequence.q;
    int first_channel = slice * 16 * kFragments;
    int32_t type = gradient.rows.type;
    int value_bytes = ak_float_bytes(type);
    unrolled_for (int r = 0; r < AccFragment::kRows; r++) {
        int tile_row = 16 * Config::warp() + AccFragment::row(r);
        // A row past the end has no channels. Its lanes go on, since store_row needs the whole warp.
        int channels = tile_row < extent.padded_length - token ? size - first_channel : 0;
        ak_row_index index = {sequence.index, extent.start + token + (channels ? tile_row : 0), head};
        char *row = ak_row_at(&gradient.rows, index) + first_channel * value_bytes;
        auto for_each_in_row = [&](auto visit) {
            for_each_element(accumulator, [&](float &value, int value_r, int offset) {
                if (value_r == r && AccFragment::first_column() + offset < channels)
                    visit(value, AccFragment::first_column() + offset);
            });
        };

        for_each_element(accumulator, [&](float &value, int value_r, int) {
            if (value_r == r) value *= scale;
        });
        const float *addend = reinterpret_cast<const float *>(ak_row_at(&gradient.addend, index)) + first_channel;
        if (gradient.addend.data) for_each_in_row([&](float &value, int channel) { value += addend[channel]; });

        if (Config::Gemms::kConverts && !params.aligned)
            for_each_in_row([&](float &value, int channel) { write_value(type, row, channel, value); });
        else
            store_aligned_row(type, accumulator, row, r, channels);
    }
}

} // namespace ak
