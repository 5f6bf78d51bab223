// Chooses which of Q, K and V to convert before prefill, and converts them.
#include AK_VENDOR_HEADER

#include "gpu/attention/prefill/conversion.cuh"

#include "core/attention/tile_mask.h"
#include "gpu/attention/pages.cuh"
#include "gpu/attention/token_tiles.cuh"
#include "gpu/common/operand_type.cuh"
#include "gpu/common/rows.cuh"

namespace ak {
namespace {

constexpr int kThreads = 256;
constexpr int kTokensPerCta = 4;
constexpr int kChunk = 8;                  // 16-bit values in one 16-byte store
constexpr int kLongestKvTile = 128;        // of any prefill kernel
constexpr int kMaxHeads = 1 << 20;         // a CTA counts its chunks in 32 bits
constexpr double kMaxCacheBytes = 1 << 30; // a larger cache is left for the prefill kernel to convert as it loads

struct ConversionParams {
    ak_attention problem;
    ak_rows from, to;
    TokenTiles tiles;
    ak_divisor row_chunks, token_chunks; // in a row, and in all the heads of a token
    int32_t decode_tokens;
    bool is_kv;
};

// A CTA converts all heads of kTokensPerCta tokens.
template <typename T> __global__ void __launch_bounds__(kThreads) convert_rows(GRID_CONSTANT ConversionParams params) {
    const ak_attention &p = params.problem;
    int b, first;
    ak_extent extent;
    if (!params.tiles.locate(params.is_kv ? p.keys : p.queries, p.batch, blockIdx.x, b, extent, first)) return;
    ak_sequence sequence = ak_sequence_at(&p, b);
    if (sequence.q.length <= params.decode_tokens) return;

    // Keys that no query sees may lie in freed or unwritten pages. Those that a KV tile can still touch become zeros.
    ak_range needed = params.is_kv ? ak_visible_keys_of_sequence(&p, &sequence) : ak_range{0, sequence.q.length};
    if (first < needed.begin - kLongestKvTile || first - kLongestKvTile > needed.end) return;

    int count = ak_clamp(extent.length - first, 0, kTokensPerCta) * params.token_chunks.value;
    for (int n = threadIdx.x; n < count; n += kThreads) {
        // n is [token][head][chunk]
        int token = first + ak_divide(n, params.token_chunks);
        int in_token = ak_remainder(n, params.token_chunks);
        int head = ak_divide(in_token, params.row_chunks);
        int chunk = ak_remainder(in_token, params.row_chunks);
        uint4 values = {};
        bool is_needed = token >= needed.begin && token < needed.end;
        if (is_needed && params.is_kv && p.page_table.data)
            is_needed = !is_hidden_page(ak_int_at(&p.page_table, b, ak_divide(token, p.page_size), 0));
        if (is_needed) {
            const char *row = params.is_kv ? ak_key_row(&p, &params.from, &sequence, token, head)
                                           : ak_query_row(&params.from, &sequence, token, head);
            values = convert_chunk<T>(params.from.type, row, chunk * kChunk, params.row_chunks.value * kChunk);
        }
        reinterpret_cast<uint4 *>(ak_row(&params.to, b, extent.start + token, head))[chunk] = values;
    }
}

// Of a dense 16-bit copy. It is a double since a generous page table can overflow 64 bits.
double copy_bytes(const ak_attention &p, const ak_varlen &varlen, int heads, int size) {
    double tokens = varlen.cu_seqlens.data ? varlen.tokens : 1.0 * p.batch * varlen.max_length;
    return 2 * tokens * heads * size;
}

ak_rows take_copy(const ak_attention &p, const ak_varlen &varlen, int heads, int size, Workspace &workspace) {
    ak_rows rows = {};
    rows.data = workspace.take(static_cast<int64_t>(copy_bytes(p, varlen, heads, size)));
    rows.type = p.compute_type;
    rows.head_stride = 2 * size;
    rows.token_stride = rows.head_stride * heads;
    rows.batch_stride = varlen.cu_seqlens.data ? 0 : rows.token_stride * varlen.max_length;
    return rows;
}

// Which inputs are converted, if the cache is not too large. It depends on no length.
struct Inputs {
    bool q = false;
    bool k = false;
    bool v = false;

    Inputs(const ak_device &device, const ak_attention &p, ConversionNeeds needs) {
        int32_t type = p.compute_type;
        bool whole_chunks = p.head_size % kChunk == 0 && p.value_size % kChunk == 0;
        if (type == AK_F32 || !has_mma(device, type) || !whole_chunks || p.q_heads > kMaxHeads) return;
        q = needs.q && p.q.type != type;

        // The limit on the size depends on the batch, which must not change any bit under batch_invariant. And with
        // query positions, the pages that are safe to read are not known without reading every position.
        bool paged = p.page_table.data;
        if ((p.batch_invariant && !needs.keeps_bits) || (paged && p.q_tables.positions.data)) return;
        // K and V share the page table, so neither can leave it alone.
        k = p.k.type != type || (paged && p.v.type != type);
        v = p.v.type != type || (paged && k);
    }
};

} // namespace

Conversion Conversion::of(const ak_device &device, const ak_attention &p, ConversionNeeds needs, Workspace &workspace) {
    Inputs inputs(device, p, needs);
    bool fits = p.keys.max_length && copy_bytes(p, p.keys, p.kv_heads, p.head_size + p.value_size) <= kMaxCacheBytes;
    Conversion conversion = {p, inputs.q, inputs.k && fits, inputs.v && fits};
    ak_attention &converted = conversion.converted;
    if (conversion.q) converted.q = take_copy(p, p.queries, p.q_heads, p.head_size, workspace);
    if (conversion.k) converted.k = take_copy(p, p.keys, p.kv_heads, p.head_size, workspace);
    if (conversion.v) converted.v = take_copy(p, p.keys, p.kv_heads, p.value_size, workspace);
    if (conversion.k && p.page_table.data) {
        converted.page_table = {};
        converted.keys.tokens = p.keys.max_length;
    }
    return conversion;
}

int64_t Conversion::workspace_bound(const ak_device &device, const ak_attention &p, ConversionNeeds needs) {
    Inputs inputs(device, p, needs);
    Workspace workspace = {};
    if (inputs.q) take_copy(p, p.queries, p.q_heads, p.head_size, workspace);
    // A cache past the limit needs nothing, but a shorter one may need all of the limit.
    double channel_bytes = fmin(copy_bytes(p, p.keys, p.kv_heads, 1), kMaxCacheBytes / (p.head_size + p.value_size));
    if (inputs.k) workspace.take(static_cast<int64_t>(ceil(channel_bytes * p.head_size)));
    if (inputs.v) workspace.take(static_cast<int64_t>(ceil(channel_bytes * p.value_size)));
    return workspace.bytes;
}

ak_status Conversion::launch(const ak_call &call, const ak_attention &p, int decode_tokens) const {
    auto convert = [&](const ak_rows &from, const ak_rows &to, int size) {
        ConversionParams params = {p, from, to};
        params.is_kv = &from != &p.q;
        params.tiles = TokenTiles::of(params.is_kv ? p.keys : p.queries, p.batch, kTokensPerCta);
        params.row_chunks = ak_divisor_of(size / kChunk);
        params.token_chunks = ak_divisor_of(size / kChunk * (params.is_kv ? p.kv_heads : p.q_heads));
        params.decode_tokens = decode_tokens;
        AK_TRY(check_cta_count(params.tiles.count, call.error));
        auto kernel = to.type == AK_F16 ? convert_rows<f16> : convert_rows<bf16>;
        return ak::launch(call, kernel, {params.tiles.count, kThreads}, params);
    };
    if (k) AK_TRY(convert(p.k, converted.k, p.head_size));
    if (v) AK_TRY(convert(p.v, converted.v, p.value_size));
    if (q) AK_TRY(convert(p.q, converted.q, p.head_size));
    return AK_OK;
}

} // namespace ak
