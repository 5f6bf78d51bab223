// Which calls the fused backward kernel takes, its sums and TMA descriptors, and its launch.
#include "cuda/sm90/backward/fused/launch.cuh"
#include "cuda/sm90/sections.cuh"

namespace ak::sm90::fused {
namespace {

// The most query tiles for which dQ's sums are worth their memory. Short sequences would be mostly padding.
int64_t max_query_tiles(const ak_attention &p) {
    constexpr int kSpareTiles = 4;
    int64_t tokens = p.queries.cu_seqlens.data ? p.queries.tokens : int64_t{p.batch} * p.queries.tokens;
    return tokens * 3 / 2 / kTileQueries + kSpareTiles;
}

int64_t query_tiles(const ak_attention &p) { return TokenTiles::of(p.queries, p.batch, kTileQueries).count; }

// A causal call needs two waves of CTAs to even out their lengths.
int wanted_ctas(const ak_device &device) { return 2 * device.processors; }

// [1][sequence][head][token][channel]
TmaTensor tensor_of(const ak_attention &p, const ak_rows &rows, const ak_varlen &varlen, int heads, int size,
                    int box_rows) {
    auto u64 = [](int64_t x) { return static_cast<cuuint64_t>(x); };
    return {rows.data,
            {u64(size), u64(varlen.tokens), u64(heads), u64(varlen.cu_seqlens.data ? 1 : p.batch), 1},
            {u64(rows.token_stride), u64(rows.head_stride), u64(rows.batch_stride), 0},
            {kSwizzleColumns, static_cast<cuuint32_t>(box_rows), 1, 1, 1}};
}

} // namespace

int64_t FusedBackward::whole_group_ctas(const ak_attention &p) const {
    return TokenTiles::of(p.keys, p.batch, cta_keys).count * p.kv_heads;
}

int FusedBackward::group_parts(const ak_device &device, const ak_attention &p) const {
    int parts = 1;
    while (parts < p.group && (p.group % parts != 0 || whole_group_ctas(p) * parts < wanted_ctas(device))) parts++;
    return parts;
}

// Zeroing and converting dQ's sums takes as long as some hundred keys do, once they no longer fit L2. That decides only
// at 128 channels: narrower heads have small sums, and wider ones no fast kernel but this.
bool FusedBackward::pays_for_sums(const ak_device &device, const ak_attention &p) const {
    constexpr int kMinKeys = 512;
    bool fit_l2 = query_tiles(p) * p.q_heads * Sums::tile_bytes(sizes.head) <= device.l2_bytes;
    bool has_few_keys = p.keys.max_length <= kMinKeys && sizes.head == kWideHead;
    return query_tiles(p) <= max_query_tiles(p) && (fit_l2 || !has_few_keys);
}

const char *FusedBackward::why_not(const ak_device &device, const ak_backward &problem) const {
    constexpr int kStrideBits = 40; // of a TMA descriptor
    const ak_attention &p = problem.forward;
    if (problem.reproducible) return "its sums vary in order";
    if (const char *reason = BackwardKernel::why_not(device, problem)) return reason;
    if (!takes_heads(p)) return "it is for other head sizes";
    if (!p.batch || !p.q_heads || !p.queries.max_length || !p.keys.max_length)
        return "it has nothing for TMA to describe";
    for (const ak_rows *rows : {&p.q, &p.k, &p.v, &problem.dout}) {
        if ((rows->batch_stride | rows->token_stride | rows->head_stride) >> kStrideBits)
            return "its strides are too long for TMA";
    }
    return pays_for_sums(device, p) ? nullptr : "its sequences are too short";
}

// The sums of dQ, and then those of dK and of dV.
int64_t FusedBackward::own_workspace(const ak_device &device, const ak_attention &p) const {
    if (!takes_heads(p)) return 0;
    int64_t dq_tiles = ak_min64(query_tiles(p), max_query_tiles(p)) * p.q_heads;
    int64_t key_tiles = p.group > 1 ? ak_min64(whole_group_ctas(p), wanted_ctas(device)) * cta_keys / kWgmmaRows : 0;
    return dq_tiles * Sums::tile_bytes(sizes.head) + key_tiles * Sums::tile_bytes(sizes.head + sizes.value);
}

ak_status FusedBackward::launch_gradients(const ak_call &call, BackwardParams &common) const {
    const ak_attention &p = common.problem.forward;
    int parts = group_parts(*call.device, p);
    Params params = {common, p.group / parts, ak_divisor_of(parts)};
    params.prefetch_distance = call.device->processors / 2;
    params.has_band_mask = has_band_mask(p);
    params.has_band_mask_and_bias = has_band_mask_and_bias(p);
    params.needs_general_softmax =
        p.softcap != 0 || p.alibi_slopes.data || (p.dropout.threshold && !has_regular_dropout(p));
    params.scheduled = schedule_keys(p);
    params.scheduled.q_heads *= parts;
    // The sums of dQ must stay in L2 too, so sections are smaller than the forward pass's.
    params.scheduler = with_small_sections(*call.device, params.scheduled, cta_keys, call.device->l2_bytes / 8);
    AK_TRY(check_cta_count(params.scheduler.work_tiles, call.error));

    Workspace workspace = {call.workspace};
    auto take_sums = [&](int64_t tiles, int width) {
        return Sums{reinterpret_cast<Float4 *>(workspace.take(tiles * Sums::tile_bytes(width))), width};
    };
    int64_t key_tiles = parts > 1 ? whole_group_ctas(p) * cta_keys / kWgmmaRows : 0;
    params.dq = take_sums(params.query_tiles.count * p.q_heads, sizes.head);
    params.dk = take_sums(key_tiles, sizes.head);
    params.dv = take_sums(key_tiles, sizes.value);

    auto encode = [&](CUtensorMap &map, const char *name, const TmaTensor &tensor) {
        return encode_tma_descriptor(map, name, tensor, call.error);
    };
    AK_TRY(encode(params.q, "q", tensor_of(p, p.q, p.queries, p.q_heads, p.head_size, kTileQueries)));
    AK_TRY(encode(params.dout, "dout",
                  tensor_of(p, params.problem.dout, p.queries, p.q_heads, p.value_size, kTileQueries)));
    AK_TRY(encode(params.k, "k", tensor_of(p, p.k, p.keys, p.kv_heads, p.head_size, cta_keys)));
    AK_TRY(encode(params.v, "v", tensor_of(p, p.v, p.keys, p.kv_heads, p.value_size, cta_keys)));

    AK_TRY(zero_async(call, call.workspace, workspace.bytes));
    AK_TRY(ak::launch(call, function, {params.scheduler.work_tiles, kThreads, smem_bytes}, params));
    if (parts > 1) AK_TRY(launch_store_dk_dv(call, params));
    return launch_store_dq(call, params);
}

} // namespace ak::sm90::fused
