// Stores new keys and values, [batch][tokens][heads][size], in a KV cache of any type:
//   cache[slots[b, i]] = quantise(rows[b, i] / scale)
#include AK_VENDOR_HEADER

#include "core/util/cache.h"
#include "gpu/common/module.cuh"
#include "gpu/util/row_grid.cuh"

namespace ak {
namespace {

static_assert(kWarpSize % AK_QUANT_BLOCK == 0, "neighbouring lanes of one warp hold a quantised block, a value each");

// The block's first value of the greatest key(x), in all of its lanes. NaN counts as `absent`.
template <typename Key> DEVICE float first_greatest(float x, float absent, int channel, Key key) {
    float best = x == x ? x : absent;
    unrolled_for (int distance = 1; distance < AK_QUANT_BLOCK; distance *= 2) {
        float other = shfl_xor(best, distance);
        bool other_is_earlier = channel & distance;
        bool other_wins = key(other) > key(best) || (key(other) == key(best) && other_is_earlier);
        best = other_wins ? other : best;
    }
    return best;
}

DEVICE ak_quantiser choose_quantiser(int32_t type, float x, int channel) {
    if (!ak_has_minimum(type))
        return ak_quantiser_of_extreme(type, first_greatest(x, 0, channel, [](float y) { return fabsf(y); }));
    float least = first_greatest(x, INFINITY, channel, [](float y) { return -y; });
    float greatest = first_greatest(x, -INFINITY, channel, [](float y) { return y; });
    return ak_quantiser_of_range(type, least, greatest);
}

// Only the block's first lane gets the sums in the values' order, and so the right result.
DEVICE float fit_scale(float x, uint8_t code, float first_scale) {
    ak_scale_fit terms = ak_scale_fit_terms(x, code);
    ak_scale_fit sums = terms;
    rolled_for (int i = 1; i < AK_QUANT_BLOCK; i++) {
        sums.numerator += shfl_xor(terms.numerator, i);
        sums.denominator += shfl_xor(terms.denominator, i);
    }
    return ak_fitted_scale(sums, first_scale);
}

// The byte of fifth bits that the lane shares with 7 neighbours.
DEVICE int gather_fifth_bits(int code, int channel) {
    int bits = code >> 4 << channel % 8;
    unrolled_for (int distance = 1; distance < 8; distance *= 2) bits |= shfl_xor(bits, distance);
    return bits;
}

// The layouts are in core/convert.h. All lanes call it, even those past the row's end.
DEVICE void store_quantised(int32_t type, char *row, int channel, float x, bool in_bounds) {
    ak_quantiser quantiser = choose_quantiser(type, x, channel);
    int code = ak_block_code(type, x, quantiser);
    if (type == AK_IQ4_NL) quantiser.scale = fit_scale(x, static_cast<uint8_t>(code), quantiser.scale);
    int fifth_bits = ak_has_fifth_bits(type) ? gather_fifth_bits(code, channel) : 0;
    int high_nibble = shfl_xor(code, AK_NIBBLE_BYTES);
    if (!in_bounds) return;

    char *block = row + channel / AK_QUANT_BLOCK * ak_block_bytes(type);
    char *codes = block + ak_codes_offset(type);
    int i = channel % AK_QUANT_BLOCK;
    if (i == 0) ak_store_quantiser(type, block, quantiser);
    if (ak_has_fifth_bits(type) && i % 8 == 0)
        block[ak_fifth_bits_offset(type) + i / 8] = static_cast<char>(fifth_bits);
    if (type == AK_Q8_0)
        codes[i] = static_cast<char>(code);
    else if (i < AK_NIBBLE_BYTES)
        codes[i] = static_cast<char>((code & 15) | high_nibble << 4);
}

DEVICE void store_cache_row(const ak_cache_tensor &tensor, const ak_cache_row &row) {
    for (int first = 0; first < tensor.size; first += kWarpSize) {
        int channel = first + lane_id();
        bool in_bounds = channel < tensor.size;
        float x = in_bounds ? ak_read_float(tensor.from.type, row.from, channel) / row.scale : 0;
        if (ak_is_quantised(tensor.to.type))
            store_quantised(tensor.to.type, row.to, channel, x, in_bounds);
        else if (in_bounds)
            ak_store_saturated(tensor.to.type, row.to, channel, x);
    }
}

// A warp takes a row of K and the same row of V, and a lane one channel at a time.
__global__ void __launch_bounds__(kRowThreads) write_cache_kernel(GRID_CONSTANT ak_cache_write p) {
    for_each_row(p, [&](ak_row_index at) {
        for (const ak_cache_tensor *tensor = p.tensors; tensor < p.tensors + p.tensor_count; tensor++) {
            ak_cache_row row = ak_cache_row_at(&p, tensor, at);
            if (row.to) store_cache_row(*tensor, row);
        }
    });
}

} // namespace

const ak_operator *write_cache_operator() { return row_operator(AK_VENDOR "-write-cache", write_cache_kernel); }

} // namespace ak
