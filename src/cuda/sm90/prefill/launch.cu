// Which calls Hopper prefill takes, their TMA descriptors, and the launch.
#include "cuda/vendor.cuh"

#include "cuda/sm90/prefill/launch.cuh"
#include "cuda/sm90/sections.cuh"

namespace ak::sm90 {
namespace {

constexpr int64_t kCounterBytes = sizeof(uint32_t);
constexpr int64_t kTransposedOffset = 1024; // in the workspace, after the counter
constexpr double kMaxTransposedBytes = 1 << 30;
constexpr int kUsualTileKeys = DefaultTile::kTileN;
constexpr int kMinBoxRows = 16; // TMA takes too long to start the copies of smaller boxes

constexpr int kStrideBits = 40; // of a descriptor

// A row may have any number of 16-bit columns.
bool suits_tma(const ak_rows &rows, int size, int32_t type) {
    return rows.type == type && address_bits(rows) % 16 == 0 && ak_row_bytes(type, size) % 2 == 0 &&
           (rows.batch_stride | rows.token_stride | rows.head_stride) >> kStrideBits == 0;
}

bool bias_suits_tma(const ak_attention &p) {
    const ak_score_table &bias = p.bias;
    bool has_dense_keys = bias.type != AK_F32 && bias.key_stride == 2;
    return has_dense_keys && !ak_repeats(&bias) && address_bits(bias) % 16 == 0 &&
           (bias.batch_stride | bias.head_stride | bias.query_stride) >> kStrideBits == 0;
}

// An f16 bias for all heads, in a call of another type. It is mostly zeros and -inf, which no kernel adds.
bool is_ggml_mask(const ak_attention &p) {
    bool has_only_bias = p.bias.data && !modifies_all_scores(p) && !p.dropout.threshold;
    return has_only_bias && p.bias.type == AK_F16 && p.out.type != AK_F16 && !p.bias.head_stride && p.bias.query_stride;
}

// With batch_invariant, paging must not choose between kernels that round differently.
bool has_small_blocks(const ak_attention &p) {
    int64_t kv_block = int64_t{p.layout.block_bits.value} * AK_KEYS_PER_LAYOUT_BIT;
    return !p.batch_invariant && (p.layout.q_block.value % kUsualTileKeys || kv_block % kUsualTileKeys);
}

// Whether GatherLoader can convert these rows.
bool is_convertible(const ak_rows &rows, int size) {
    int alignment = ak_is_quantised(rows.type) ? 2 : 16;
    return can_convert(rows.type) && address_bits(rows) % alignment == 0 && size % 16 == 0;
}

int box_rows_of(const ak_attention &p, int tile_keys) {
    return p.page_table.data ? ak_gcd(p.page_size.value, tile_keys) : tile_keys;
}

// A TmaTensor lists its axes from the innermost out, and has no stride for the first. That one counts columns of 16
// bits, whatever the type.

cuuint64_t u64(int64_t x) { return static_cast<cuuint64_t>(x); }
cuuint64_t columns(int32_t type, int values) { return u64(values) * ak_block_bytes(type) / 2; }

// [1][sequence][token][head][channel]
TmaTensor q_tensor(const ak_attention &p, const TileScheduler &scheduler) {
    int sequences = p.queries.cu_seqlens.data ? 1 : p.batch;
    auto heads = static_cast<cuuint32_t>(scheduler.heads.value);
    auto tokens = static_cast<cuuint32_t>(scheduler.token_tiles.tokens.value);
    return {p.q.data,
            {columns(p.q.type, p.head_size), u64(p.q_heads), u64(p.queries.tokens), u64(sequences), 1},
            {u64(p.q.head_stride), u64(p.q.token_stride), u64(p.q.batch_stride), 0},
            {kSwizzleColumns, heads, tokens, 1, 1}};
}

// [sequence or page][head][token][row of a box][channel]; see KvDescriptors.
TmaTensor kv_tensor(const ak_attention &p, const ak_rows &rows, int size, int box_rows) {
    int sequences = p.keys.cu_seqlens.data ? 1 : p.batch;
    int outer = p.page_table.data ? p.pages : sequences;
    return {rows.data,
            {columns(rows.type, size), u64(kv_row_extent(p, box_rows)), u64(kv_token_extent(p)), u64(p.kv_heads),
             u64(outer)},
            {u64(rows.token_stride), u64(rows.token_stride), u64(rows.head_stride), u64(rows.batch_stride)},
            {kSwizzleColumns, static_cast<cuuint32_t>(box_rows), 1, 1, 1}};
}

ak_status encode_kv(KvDescriptors &descriptors, const char *name, const ak_attention &p, const ak_rows &rows, int size,
                    int box_rows, ak_error *error) {
    AK_TRY(encode_tma_descriptor(descriptors.boxes, name, kv_tensor(p, rows, size, box_rows), error));
    // Only lengths on the device, which a paged cache always has, can put a box at a negative token.
    if (!ak_is_varlen(&p.keys)) return AK_OK;
    return encode_tma_descriptor(descriptors.single_rows, name, kv_tensor(p, rows, size, 1), error);
}

ak_status encode_bias(BiasDescriptor &descriptor, const ak_attention &p, const TileScheduler &scheduler,
                      ak_error *error) {
    const ak_score_table &bias = p.bias;
    descriptor.box_heads = bias.head_stride ? scheduler.heads.value : 1;
    descriptor.box_tokens = bias.query_stride ? scheduler.token_tiles.tokens.value : 1;
    auto extent = [](int64_t stride, int whole) { return u64(stride ? whole : 1); };
    TmaTensor tensor = {bias.data,
                        {columns(bias.type, p.keys.max_length), extent(bias.head_stride, p.q_heads),
                         extent(bias.query_stride, p.queries.max_length), extent(bias.batch_stride, p.batch), 1},
                        {u64(bias.head_stride), u64(bias.query_stride), u64(bias.batch_stride), 0},
                        {kSwizzleColumns, static_cast<cuuint32_t>(descriptor.box_heads),
                         static_cast<cuuint32_t>(descriptor.box_tokens), 1, 1}};
    return encode_tma_descriptor(descriptor.boxes, "bias", tensor, error);
}

// A longer KV tile than the usual one must save a step.
bool suits_one_step(const ak_device &device, const ak_attention &p, int tile_keys) {
    bool saves_work = tile_keys < kUsualTileKeys || p.keys.max_length > kUsualTileKeys;
    bool fits = saves_work && p.keys.max_length <= tile_keys && !p.batch_invariant;
    return fits || ak_forced_kernel(prefill_kernels(), &device);
}

Modification only_modification(const ak_attention &p) {
    if (p.bias.data || (p.softcap != 0 && p.alibi_slopes.data)) return kBiasOrSeveral;
    if (p.softcap != 0) return kSoftcap;
    return p.alibi_slopes.data ? kAlibi : kNoModification;
}

// With batch_invariant, pages must not choose between kernels that round differently.
bool has_only(ak_attention p, Modification modification) {
    bool has_usual_factor = p.scale > kMinFactor && (p.softcap == 0 || p.softcap > kMinFactor);
    if (only_modification(p) != modification || !has_usual_factor || p.batch_invariant) return false;
    p.softcap = 0;
    p.alibi_slopes = {};
    return !needs_all_options(p);
}

// Whether work tiles come from a counter. Zeroing it costs a launch, which pays if the tiles are uneven and there are
// enough of them, and is lost in a long call. The static schedule evens out a few rounds of causal tiles by itself, but
// takes twice as long if a CTA has to wait for an SM.
bool schedules_dynamically(const ak_device &device, const ak_attention &p, const TileScheduler &scheduler) {
    constexpr double kKeysPerCtaInLongCall = 6144; // 50 to 80 microseconds at a head size of 128
    bool irregular = ak_is_varlen(&p.queries) || ak_is_varlen(&p.keys) || has_tile_flags(p);
    bool is_long = 1.0 * scheduler.work_tiles * p.keys.max_length >= kKeysPerCtaInLongCall * device.processors;
    if (irregular || is_long) return scheduler.work_tiles > device.processors;
    return scheduler.work_tiles > (ak_masks_by_position(&p) ? 4 : 16) * device.processors;
}

} // namespace

const char *HopperPrefill::why_not_options(const ak_attention &p) const {
    if (p.dropout.threshold && !(score_mods && has_regular_dropout(p))) return "this kernel has no such dropout";
    if (only) return has_only(p, only) ? nullptr : "it is for calls with just one modification of the scores";
    if (all_options || !(score_mods || multiplies_fp8 || needs_all_options(p))) return nullptr;
    // With batch_invariant, pages and alignment must not choose between kernels that round differently.
    bool has_modifier = (score_mods || multiplies_fp8) && !p.batch_invariant;
    bool has_masks = p.mask.data || ak_has_query_tables(&p) || ak_has_token_tables(&p.kv_tables) || ak_is_sparse(&p);
    if (!has_modifier || has_masks || p.bias_scale.data) return "it needs a kernel with all options";
    if (!score_mods && (p.softcap != 0 || p.alibi_slopes.data || p.bias.data)) return "it modifies its scores";
    if (p.bias.data && !bias_suits_tma(p)) return "it needs a 16-bit bias in dense rows, aligned to 16 bytes";
    if (is_ggml_mask(p)) return "a kernel with all options is faster on a mask";
    return nullptr;
}

const char *HopperPrefill::why_not_prefill(const ak_device &device, const ak_attention &p) const {
    if (p.head_size > head_size || p.value_size > value_size) return "its heads are wider than this kernel's tile";
    if (takes_one_step && !suits_one_step(device, p, tile_keys)) return "it is for keys that just fit one KV tile";
    bool is_forced = device.forced_kernel && device.forced_kernel->name == name;
    if (ctas_per_sm > 1 && !has_small_blocks(p) && !is_forced) return "it is for layouts of small blocks";
    if (multiplies_fp8 && !p.allows_fp8) return "its compute_type is not fp8";
    if (const char *reason = why_not_options(p)) return reason;
    // A converted copy has no page table, but its pages may still be hidden.
    if (!serves && (p.page_size.value || gains_by_splits(device, p))) return "it has pages, or keys to split";
    if (transpose && transposed_v_bytes(p) > kMaxTransposedBytes) return "a copy of its v would be too large";
    if (!p.keys.max_length) return "it has no keys for TMA to describe";
    bool loads_kv = (suits_tma(p.k, p.head_size, input_type()) && suits_tma(p.v, p.value_size, input_type())) ||
                    converts_in_loader(p);
    if (!suits_tma(p.q, p.head_size, input_type()) || !loads_kv)
        return "TMA needs q, k and v of the compute type, in rows aligned to 16 bytes";
    // With batch_invariant, the page size must not choose between kernels that round differently.
    bool may_leave_to_gather = !p.batch_invariant && (gathers(p, p.k) || gathers(p, p.v));
    if (!has_gather_loader && may_leave_to_gather) return "its pages are too small for TMA";
    if (!all_options && !score_mods && !is_aligned(p.out, p.value_size))
        return "the rows of out are not aligned to 16 bytes";
    return nullptr;
}

bool HopperPrefill::gathers(const ak_attention &p, const ak_rows &cache) const {
    if (cache.type != type) return has_converting_loader;
    // GatherLoader counts 16-byte chunks in 32 bits.
    bool is_in_range = (p.pages * cache.batch_stride + p.page_size.value * cache.token_stride) / 16 < UINT32_MAX;
    bool has_whole_chunks = p.head_size % 8 == 0 && p.value_size % 8 == 0;
    return box_rows_of(p, tile_keys) < kMinBoxRows && is_in_range && has_whole_chunks;
}

// Only the kernels that serve with all options have the registers for it.
bool HopperPrefill::converts_in_loader(const ak_attention &p) const {
    auto loads = [&](const ak_rows &rows, int size) {
        return suits_tma(rows, size, type) || is_convertible(rows, size);
    };
    return has_converting_loader && loads(p.k, p.head_size) && loads(p.v, p.value_size);
}

double HopperPrefill::transposed_v_bytes(const ak_attention &p) const {
    return 1.0 * TokenTiles::of(p.keys, p.batch, kFp8TileKeys).count * p.kv_heads * value_size * kFp8TileKeys;
}

int64_t HopperPrefill::prefill_workspace(const ak_device &device, const ak_attention &p) const {
    if (transpose) return kTransposedOffset + static_cast<int64_t>(transposed_v_bytes(p));
    return schedules_dynamically(device, p, TileScheduler::of(p, tile_rows, device.l2_bytes)) ? kCounterBytes : 0;
}

int64_t HopperPrefill::prefill_workspace_bound(const ak_device &, const ak_attention &p) const {
    if (!transpose || !p.allows_fp8) return kCounterBytes;
    return kTransposedOffset + static_cast<int64_t>(fmin(transposed_v_bytes(p), kMaxTransposedBytes));
}

ak_status HopperPrefill::launch_prefill(const ak_call &call, const AttentionParams &common) const {
    const ak_attention &p = common.problem;
    const ak_device &device = *call.device;
    PrefillParams params = {common};
    params.v_is_k = v_is_in_k(p);
    params.box_rows = box_rows_of(p, tile_keys);
    params.modifies_all_scores = modifies_all_scores(p);
    params.has_only_segments = has_only_segments(p);
    params.only_modification = only_modification(p);
    params.inverse_softcap = p.softcap != 0 ? 1 / p.softcap : 0;
    params.scale_log2 = p.scale * AK_LOG2E;
    params.aligned_out = is_aligned(p.out, p.value_size);
    params.has_plain_output = has_plain_output(p, type);
    params.gathers_k = has_gather_loader && gathers(p, p.k);
    params.gathers_v = has_gather_loader && gathers(p, p.v);
    AK_TRY(encode_tma_descriptor(params.q, "q", q_tensor(p, params.scheduler), call.error));
    if (!params.gathers_k) AK_TRY(encode_kv(params.k, "k", p, p.k, p.head_size, params.box_rows, call.error));
    if (!params.gathers_v && !transpose)
        AK_TRY(encode_kv(params.v, "v", p, p.v, p.value_size, params.box_rows, call.error));
    if (score_mods && p.bias.data) AK_TRY(encode_bias(params.bias, p, params.scheduler, call.error));
    if (!params.plan.queues && schedules_dynamically(device, p, params.scheduler)) {
        // Any sections come out even now. In smaller ones, fewer queries push K and V out of L2 between their uses.
        params.scheduler = with_small_sections(device, p, tile_rows, device.l2_bytes / 4);
        params.tile_counter = reinterpret_cast<uint32_t *>(call.workspace);
        AK_TRY(zero_async(call, params.tile_counter, kCounterBytes));
    }
    int64_t items = params.plan.queues ? params.plan.max_items : params.scheduler.work_tiles;
    LaunchConfig config = {ak_min64(items, device.processors * ctas_per_sm), threads, smem_bytes};
    config.dependent_launch = params.plan.queues || transpose;
    if (transpose) {
        params.transposed_v = {call.workspace + kTransposedOffset, TokenTiles::of(p.keys, p.batch, kFp8TileKeys)};
        LaunchConfig grid = {params.transposed_v.tiles.count * p.kv_heads, value_size};
        AK_TRY(ak::launch(call, transpose, grid, TransposeParams{p, params.transposed_v}));
    }
    return ak::launch(call, function, config, params);
}

} // namespace ak::sm90
