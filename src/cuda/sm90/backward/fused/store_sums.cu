// The kernels that store the fused backward kernel's sums. A CTA takes 64 tokens of one head, and a slice of 64
// channels.
#include "cuda/sm90/backward/fused/launch.cuh"

namespace ak::sm90::fused {
namespace {

// The gradients' types are known at run time, so the operands' does not matter.
template <Gradient kGradient> using StoreConfig = BackwardConfig<WgmmaGemms<bf16>, kNarrowHead, kGradient>;

template <Gradient kGradient>
DEVICE void store_sums(const Params &params, const Sums &sums, int64_t tile, const ak_sequence &sequence, float scale,
                       const ak_gradient &gradient, int size, int head, int token) {
    const ak_extent &extent = kGradient == Gradient::kDQ ? sequence.q : sequence.kv;
    if (blockIdx.y * kNarrowHead >= size || 16 * warp_id() >= extent.padded_length - token) return;
    typename StoreConfig<kGradient>::Accumulator accumulator;
    sums.load(tile, blockIdx.y, accumulator);
    store_gradient<StoreConfig<kGradient>>(params, sequence, accumulator, scale, gradient, size, head, token);
}

// The grid is [query tile][head] by [slice].
__global__ void __launch_bounds__(kBackwardThreads) store_dq_kernel(GRID_CONSTANT Params params) {
    const ak_attention &p = params.problem.forward;
    int head = blockIdx.x % p.q_heads;
    ak_sequence sequence;
    int first_query;
    if (!params.query_tiles.locate(p, blockIdx.x / p.q_heads, sequence, first_query)) return;
    store_sums<Gradient::kDQ>(params, params.dq, blockIdx.x, sequence, score_scale(p, sequence, head / p.group),
                              params.problem.dq, p.head_size, head, first_query);
}

// The grid is the sums' tiles by [slice].
__global__ void __launch_bounds__(kBackwardThreads) store_dk_dv_kernel(GRID_CONSTANT Params params) {
    const ak_attention &p = params.problem.forward;
    const TokenTiles &token_tiles = params.scheduler.token_tiles;
    int key_tiles = token_tiles.tokens.value / kWgmmaRows;
    int kv_head = blockIdx.x / key_tiles % p.kv_heads;
    int b, first_key;
    ak_extent keys;
    if (!token_tiles.locate(p.keys, p.batch, blockIdx.x / key_tiles / p.kv_heads, b, keys, first_key)) return;
    first_key += blockIdx.x % key_tiles * kWgmmaRows;
    ak_sequence sequence = ak_sequence_at(&p, b);
    store_sums<Gradient::kDKDV>(params, params.dk, blockIdx.x, sequence, score_scale(p, sequence, kv_head),
                                params.problem.dk, p.head_size, kv_head, first_key);
    store_sums<Gradient::kDKDV>(params, params.dv, blockIdx.x, sequence, value_scale(p, sequence, kv_head),
                                params.problem.dv, p.value_size, kv_head, first_key);
}

LaunchConfig grid_of(int64_t tiles, int channels) {
    return {tiles, kBackwardThreads, 0, static_cast<int>(ak_ceil_div(channels, kNarrowHead))};
}

} // namespace

ak_status launch_store_dq(const ak_call &call, const Params &params) {
    const ak_attention &p = params.problem.forward;
    return launch(call, store_dq_kernel, grid_of(params.query_tiles.count * p.q_heads, p.head_size), params);
}

ak_status launch_store_dk_dv(const ak_call &call, const Params &params) {
    const ak_attention &p = params.problem.forward;
    const TokenTiles &token_tiles = params.scheduler.token_tiles;
    int64_t tiles = token_tiles.count * p.kv_heads * (token_tiles.tokens.value / kWgmmaRows);
    return launch(call, store_dk_dv_kernel, grid_of(tiles, ak_max(p.head_size, p.value_size)), params);
}

} // namespace ak::sm90::fused
