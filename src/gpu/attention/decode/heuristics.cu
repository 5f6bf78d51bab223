// Decode's heuristics. They aim at one read of K and V, by as many CTAs as the GPU holds at once.
#include AK_VENDOR_HEADER

#include "gpu/attention/decode/heuristics.cuh"

#include "gpu/attention/decode/vendor_extras.cuh"
#include "gpu/attention/routing.cuh"
#include "gpu/common/operand_type.cuh"

namespace ak::decode {
namespace {

constexpr int kRegistersPerSm = 65536;
constexpr int kReservedSmemBytes = 1024; // that CUDA keeps for each CTA
constexpr int kTmaSmemAlignment = 128;
constexpr int64_t kMaxInvariantPartialBytes = 256 << 20; // of one launch, where the keys are not packed
constexpr int kMinStages = 2;
constexpr int kMinStagesToShareSm = 3; // a CTA gives up deeper stages for another CTA on its SM, but not these

static_assert(kMaxDecodeTokens <= kWarpRows, "the smallest CTA must hold all tokens of one head");

// ---- Formats ----

// Whether quantised rows can be copied from the 16-byte boundary before them: see Misalignment.
bool can_copy_quantised(const ak_attention &p, const ak_rows &cache, int size, int width) {
    constexpr int kWordBytes = 4; // which the reader loads at once
    uint64_t bits = address_bits(cache) | kCopyBytes;
    int alignment = static_cast<int>(bits & -bits);
    // The loader copies the chunks of an aligned row of the instance's width, and no more.
    int64_t copied_bytes = ak_round_up(ak_row_bytes(cache.type, width), kCopyBytes);
    int max_misalignment = kCopyBytes - alignment;
    bool fits = max_misalignment + ak_row_bytes(cache.type, size) <= copied_bytes;
    // With batch_invariant, the page size must not decide this.
    int64_t page_bytes = (p.batch_invariant ? 1 : p.page_size.value) * cache.token_stride;
    bool is_alike_in_all_pages = (cache.batch_stride | page_bytes) % kCopyBytes == 0;
    return size % kChannelBlock == 0 && alignment >= kWordBytes && fits && is_alike_in_all_pages;
}

bool can_copy(const ak_attention &p, const ak_rows &cache, int size, const Variant &variant) {
    int32_t mma_type = variant.mma_type;
    bool has_reader = cache.type == AK_FP8_E4M3 || cache.type == AK_Q8_0 || cache.type == AK_Q4_0;
    bool is_readable = cache.type == mma_type || (has_reader && can_dequantise(mma_type));
    if (!is_readable) return false;
    if (ak_is_quantised(cache.type)) return can_copy_quantised(p, cache, size, variant.width);
    return (address_bits(cache) | ak_row_bytes(cache.type, size)) % kCopyBytes == 0;
}

KvFormat choose_kv_format(const ak_attention &p, const ak_rows &cache, int size, const Variant &variant) {
    KvFormat format = {};
    format.is_copied = can_copy(p, cache, size, variant);
    format.type = format.is_copied ? cache.type : variant.mma_type;
    format.row_bytes = ak_row_bytes(cache.type, size);
    return format;
}

bool is_same_view(const ak_rows &a, const ak_rows &b) {
    return a.data == b.data && a.type == b.type && a.batch_stride == b.batch_stride &&
           a.token_stride == b.token_stride && a.head_stride == b.head_stride;
}

// ---- One CTA ----

// The layout with the fewest stages.
SmemLayout lay_out_smem(const Variant &variant, const KvFormats &formats, const WarpLayout &warps) {
    constexpr int kFloatBytes = sizeof(float);
    constexpr int kExchangeBytes = kMaxWarps * kWarpSize * sizeof(AccFragment);
    int rows = warps.q_rows(variant.warps_d());

    SmemLayout smem = {formats};
    smem.v.offset = smem.v_is_k ? 0 : kSubtileKeys * smem_stride(smem.k.type, variant.width);
    smem.subtile_bytes = smem.v.offset + kSubtileKeys * smem_stride(smem.v.type, variant.width);
    smem.stage_bytes = warps.warps_kv * smem.subtile_bytes;
    smem.stages = kMinStages;

    smem.q_factors_offset = rows * smem_stride(variant.mma_type, variant.width);
    smem.mbarriers_offset = smem.q_factors_offset + rows * kFloatBytes;
    int mbarriers_end = smem.mbarriers_offset + warps.warps_kv * kMaxStages * kMbarrierBytes;
    smem.exchange_offset = static_cast<int>(ak_round_up(mbarriers_end, kTmaSmemAlignment));
    smem.pipeline_offset = smem.exchange_offset + (variant.warps_d() > 1 ? kExchangeBytes : 0);
    int epilogue_bytes = warps.warps_kv * rows * ak_partial_floats(variant.width) * kFloatBytes;
    smem.bytes = smem.pipeline_offset + ak_max(smem.stages * smem.stage_bytes, epilogue_bytes);
    return smem;
}

// Shares an SM among as many CTAs as its registers and smem allow, and gives each the stages that fit its share.
// Returns the CTAs of an SM, or 0 if not even one fits.
int choose_stages(SmemLayout &smem, const ak_device &device, const Variant &variant, const WarpLayout &warps) {
    // Dequantising takes more from many warps than from a deep pipeline.
    int min_shared_stages = ak_is_quantised(smem.k.type) ? kMinStages : kMinStagesToShareSm;
    int cta_registers = variant.max_registers() * kWarpSize * warps.count();
    for (int ctas = ak_max(kRegistersPerSm / cta_registers, 1); ctas > 0; ctas--) {
        int share = (device.smem_bytes + kReservedSmemBytes) / ctas - kReservedSmemBytes;
        int stages = ak_min((share - smem.pipeline_offset) / smem.stage_bytes, kMaxStages);
        if (smem.bytes > share || (ctas > 1 && stages < min_shared_stages)) continue;
        smem.stages = stages;
        smem.bytes = ak_max(smem.bytes, smem.pipeline_offset + stages * smem.stage_bytes);
        return ctas;
    }
    return 0;
}

// Takes the most heads that fit, since each head block reads K and V again, and then the most warps along the keys.
// Returns the CTAs of an SM.
int choose_cta(Plan &plan, const ak_device &device, const ak_attention &p, const Variant &variant, int tokens) {
    KvFormats formats = choose_kv_formats(p, variant);
    int max_rows = kWarpRows * ak_min(kMaxWarps / variant.warps_d(), kMaxWarpsQ);
    for (int heads = ak_min(p.group, max_rows / tokens); heads > 0; heads--) {
        if (p.group % heads != 0) continue;
        int warps_q = static_cast<int>(ak_ceil_div(heads * tokens, kWarpRows));
        plan.heads = heads;
        plan.warps.warps_per_subtile = ak_divisor_of(warps_q * variant.warps_d());
        for (int warps_kv = kMaxWarpsKv; warps_kv > 0; warps_kv /= 2) {
            plan.warps.warps_kv = warps_kv;
            if (plan.warps.count() > kMaxWarps) continue;
            plan.smem = lay_out_smem(variant, formats, plan.warps);
            int ctas_per_sm = choose_stages(plan.smem, device, variant, plan.warps);
            if (ctas_per_sm > 0) return ctas_per_sm;
        }
    }
    return 0;
}

// ---- The grid ----

// With batch_invariant, the rows of partial results that one launch may have. The number of packed keys limits them.
// A page table says nothing of how many keys there are, so there a large batch takes several launches.
int64_t max_invariant_rows(const ak_attention &p, int64_t sequence_rows, int splits) {
    if (p.keys.cu_seqlens.data) return p.keys.tokens / kMinKeysPerPartial * sequence_rows;
    return ak_max64(kMaxInvariantPartialBytes / partial_row_bytes(p), splits * sequence_rows);
}

// That of the first launch.
SplitKv choose_invariant_split_kv(const ak_attention &p, int tokens) {
    int splits = invariant_splits(max_sequence_tiles(p));
    int64_t sequence_rows = int64_t{tokens} * p.q_heads;
    int64_t sequences = p.batch;
    if (splits > 1 && sequence_rows)
        sequences = ak_min64(sequences, max_invariant_rows(p, sequence_rows, splits) / (splits * sequence_rows));

    SplitKv split_kv = {};
    split_kv.max_tokens = tokens;
    split_kv.partitions_per_sequence = ak_divisor_of(splits);
    split_kv.is_numbered_by_token = p.keys.cu_seqlens.data && sequences < p.batch;
    split_kv.partitions = static_cast<int>(sequences * splits);
    if (split_kv.is_numbered_by_token) split_kv.partitions = p.batch + (p.keys.tokens - 1) / kInvariantSplitKeys;
    return split_kv;
}

// Without batch_invariant, the grid is one wave: a head block has `resident_partitions`, or one for each tile.
SplitKv choose_split_kv(const ak_attention &p, int tokens, int resident_partitions) {
    if (p.batch_invariant) return choose_invariant_split_kv(p, tokens);
    SplitKv split_kv = {};
    split_kv.max_tokens = tokens;
    split_kv.partitions = ak_clamp(resident_partitions, 1, static_cast<int>(max_batch_tiles(p)) - kOverheadTiles);
    if (!ak_is_varlen(&p.queries) && !ak_is_varlen(&p.keys)) {
        int sequence_tiles = split_kv.tiles_of(p, 0).with_overhead();
        split_kv.uniform_sequence_tiles = ak_divisor_of(sequence_tiles);
        split_kv.uniform_tiles_per_cta = split_kv.tiles_per_cta_for(p.batch * sequence_tiles);
    }
    return split_kv;
}

} // namespace

// f16 is finer than bf16, and is what compressed rows dequantise to. It serves bf16 too, unless K or V needs the range.
int32_t choose_mma_type(const ak_device &device, const ak_attention &p) {
    auto needs_range = [](const ak_rows &cache) { return cache.type == AK_BF16 || cache.type == AK_F32; };
    bool f16_serves = p.compute_type == AK_BF16 && !needs_range(p.k) && !needs_range(p.v);
    return operand_type(device, f16_serves ? AK_F16 : p.compute_type);
}

KvFormats choose_kv_formats(const ak_attention &p, const Variant &variant) {
    KvFormats formats = {};
    formats.k = choose_kv_format(p, p.k, p.head_size, variant);
    formats.v = choose_kv_format(p, p.v, p.value_size, variant);
    formats.v_is_k = is_same_view(p.k, p.v) && p.value_size <= p.head_size && formats.v.type == formats.k.type;
    return formats;
}

int min_smem_bytes(const Variant &variant, const KvFormats &formats) {
    WarpLayout fewest = {};
    fewest.warps_per_subtile = ak_divisor_of(variant.warps_d());
    fewest.warps_kv = 1;
    return lay_out_smem(variant, formats, fewest).bytes;
}

int min_smem_bytes(const Variant &variant) {
    KvFormats smallest = {};
    smallest.k.type = variant.cache_type;
    if (variant.has_options()) smallest.k.type = can_dequantise(variant.mma_type) ? AK_Q4_0 : variant.mma_type;
    smallest.v = smallest.k;
    smallest.v_is_k = true;
    return min_smem_bytes(variant, smallest);
}

int max_sequence_tiles(const ak_attention &p) {
    return static_cast<int>(ak_max64(1, ak_ceil_div(p.keys.max_length, kKvTileKeys)));
}

int64_t max_batch_tiles(const ak_attention &p) { return int64_t{p.batch} * (max_sequence_tiles(p) + kOverheadTiles); }

Plan choose_plan(const ak_device &device, const ak_attention &p, const Variant &variant, int tokens) {
    Plan plan = {};
    int resident_ctas = choose_cta(plan, device, p, variant, tokens) * device.processors;
    plan.head_blocks = p.q_heads / plan.heads;
    plan.split_kv = choose_split_kv(p, tokens, resident_ctas / plan.head_blocks);
    plan.needs_combine =
        plan.split_kv.partitions > 1 && max_sequence_tiles(p) > 1 && plan.split_kv.partitions_per_sequence.value != 1;
    return plan;
}

int64_t partial_row_bytes(const ak_attention &p) { return ak_partial_floats(p.value_size) * int64_t{sizeof(float)}; }

int64_t max_partial_rows(const ak_device &device, const ak_attention &p, int tokens) {
    int64_t sequence_rows = int64_t{tokens} * p.q_heads;
    int tiles = max_sequence_tiles(p);
    if (p.batch_invariant) {
        int splits = invariant_splits(tiles);
        if (splits == 1) return 0;
        return ak_min64(sequence_rows * p.batch * splits, max_invariant_rows(p, sequence_rows, splits));
    }
    if (tiles == 1) return 0;

    // There is a partial result for each partition, and for each sequence up to as many again. The partitions' rows are
    // those of one wave of CTAs. choose_cta leaves out warps only for want of smem, and so a CTA that shares its SM has
    // at least kMaxWarpsKv warps, and two or more for every 16 rows.
    constexpr int kMaxWarpsPerSm = kRegistersPerSm / (kRegistersFor16Warps * kWarpSize);
    constexpr int kMaxCtasPerSm = kMaxWarpsPerSm / kMaxWarpsKv;
    constexpr int kMaxRowsPerSm = kWarpRows * kMaxWarpsPerSm / 2;
    static_assert(kMaxRowsPerSm >= kWarpRows * kMaxWarpsQ, "a CTA that has its SM to itself must be covered too");
    int64_t wave_rows = device.processors * ak_min64(int64_t{kMaxCtasPerSm} * tokens * p.group, kMaxRowsPerSm);
    int64_t max_partitions = ak_min64(max_batch_tiles(p) - kOverheadTiles, int64_t{kMaxCtasPerSm} * device.processors);
    int64_t partition_rows = ak_min64(wave_rows, max_partitions * sequence_rows);
    return partition_rows + ak_min64(p.batch * sequence_rows, partition_rows);
}

} // namespace ak::decode
