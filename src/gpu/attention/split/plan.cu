// Which prefill calls are split, and the kernel that plans their splits.
#include AK_VENDOR_HEADER

#include "gpu/attention/split/plan.cuh"

#include "gpu/attention/kv_iterator.cuh"
#include "gpu/attention/split/combine.cuh"
#include "gpu/common/cta.cuh"

namespace ak {
namespace {

constexpr int kThreads = 1024;
constexpr int kMaxTiles = 8 * kThreads; // more fill any GPU, and even each other out

// Times are counted in keys, which take longer where heads are wide.
HOST_DEVICE int as_keys(const ak_attention &p, int narrow_keys) {
    return has_wide_heads(p) ? narrow_keys * 3 / 8 : narrow_keys;
}

HOST_DEVICE int min_split_keys(const ak_attention &p) { return as_keys(p, 512); }

// ---- The planning kernel ----

// Counts that one prefix sum adds up together.
struct alignas(8) Counts {
    uint16_t shared_keys_items, partial_results, split_tiles, unused;
};

// A work tile's cost is its visible keys, in mask tiles. It is 0 for a number that stands for no tile.
struct TileCost {
    uint32_t cost : 30;
    uint32_t has_own_keys : 1;
    uint32_t stays_whole : 1;
};

class Planner {
  public:
    struct Smem {
        static constexpr int kBuckets = 64; // of the counting sort

        TileCost tiles[kMaxTiles];
        int32_t buckets[kBuckets];
        unsigned long long warp_sums[kThreads / kWarpSize];
    };

    // Each thread takes a run of work tiles.
    DEVICE Planner(const AttentionParams &params, Smem &smem) : params(params), plan(params.plan), smem(smem) {
        int count = static_cast<int>(params.scheduler.work_tiles);
        int run = (count - 1) / kThreads + 1;
        begin = ak_min(threadIdx.x * run, count);
        end = ak_min(begin + run, count);
    }

    DEVICE void run() {
        if (threadIdx.x < Smem::kBuckets) smem.buckets[threadIdx.x] = 0;
        float own_keys_share = find_costs();

        // Count the items, and turn the counts into places in the lists.
        Counts counts = {};
        rolled_for (int n = begin; n < end; n++) count_tile(n, counts);
        CtaSums<unsigned long long> sums = cta_sums(bit_cast<unsigned long long>(counts), smem.warp_sums);
        Counts totals = bit_cast<Counts>(sums.total);
        unsigned long long bucket_items = threadIdx.x < Smem::kBuckets ? smem.buckets[threadIdx.x] : 0;
        CtaSums<unsigned long long> bucket_sums = cta_sums(bucket_items, smem.warp_sums);
        if (threadIdx.x < Smem::kBuckets) smem.buckets[threadIdx.x] = totals.shared_keys_items + bucket_sums.before;
        __syncthreads();

        Counts places = bit_cast<Counts>(sums.before);
        rolled_for (int n = begin; n < end; n++) list_tile(n, places);
        if (threadIdx.x != 0) return;

        // Fewer than their share, so that the other queue ends first, and the shortest splits come last.
        constexpr float kOwnKeysWeight = 0.85f;
        WorkQueues queues = {{totals.shared_keys_items, static_cast<int32_t>(bucket_sums.total)}};
        queues.own_keys_ctas = static_cast<int32_t>(own_keys_share * kOwnKeysWeight * plan.resident_ctas);
        queues.split_tiles = totals.split_tiles;
        *plan.queues = queues;
    }

  private:
    const AttentionParams &params;
    const SplitPlan &plan;
    Smem &smem;
    int begin, end;
    float splits_per_cost;

    // Lists the work tiles too. Of the cost that may be split, returns the share that has its own keys.
    DEVICE float find_costs() {
        const ak_attention &p = params.problem;
        unsigned long long costs[2] = {};
        rolled_for (int n = begin; n < end; n++) {
            WorkTile work;
            smem.tiles[n] = {};
            if (!params.locate(n, work)) continue;
            plan.tiles[n] = work;
            ak_range visible = KeyRanges::of(p, work.sequence, work.token, work.valid_tokens()).visible;
            if (ak_has_positions(&p) && work.valid_tokens()) visible = {0, work.sequence.kv.length};
            if (p.key_lists.given && work.valid_tokens()) visible = {0, p.key_lists.count};
            uint32_t cost = ak_max(tiles_touched(visible, kMaskTile), 1);
            bool has_own_keys = work.sequence.q.length <= params.scheduler.token_tiles.tokens.value;
            bool stays_whole = n < plan.whole_tiles;
            smem.tiles[n] = {cost, has_own_keys, stays_whole};
            if (stays_whole) continue;
            costs[0] += cost;
            costs[1] += has_own_keys ? cost : 0;
        }
        float total = fmaxf(cta_sums(costs[0], smem.warp_sums).total, 1);
        aim_at(plan.resident_ctas, total);
        if (!plan.is_ragged || !one_wave_is_even()) aim_at(plan.target_splits, total);
        return cta_sums(costs[1], smem.warp_sums).total / total;
    }

    // A little more than the quotient, so that rounding takes no split from tiles that divide evenly.
    DEVICE void aim_at(int splits, float total_cost) { splits_per_cost = splits * (1 + 0x1p-16f) / total_cost; }

    // Whether each CTA would get one split at most, and none much more than its share. More would only add partial
    // results.
    DEVICE bool one_wave_is_even() const {
        constexpr float kMaxShare = 1.15f;
        unsigned long long items = 0;
        rolled_for (int n = begin; n < end; n++) {
            TileCost tile = smem.tiles[n];
            int splits = splits_of(tile);
            if (tile.cost) items += tile.cost * splits_per_cost <= kMaxShare * splits ? splits : plan.resident_ctas + 1;
        }
        return cta_sums(items, smem.warp_sums).total <= static_cast<unsigned long long>(plan.resident_ctas);
    }

    // Rounding down keeps the splits of all tiles that have several within target_splits.
    DEVICE int splits_of(TileCost tile) const {
        if (tile.stays_whole) return 1;
        int most = tile.cost / (min_split_keys(params.problem) / kMaskTile);
        return ak_max(ak_min(static_cast<int>(tile.cost * splits_per_cost), most), 1);
    }

    // The longest splits, which have nearly twice the target's cost, go in bucket 0.
    DEVICE int32_t &bucket_of(TileCost tile, int splits) const {
        int length = static_cast<int>(tile.cost * splits_per_cost * (Smem::kBuckets / 2) * fast_inverse(splits));
        return smem.buckets[ak_max(Smem::kBuckets - 1 - length, 0)];
    }

    DEVICE void count_tile(int n, Counts &counts) const {
        TileCost tile = smem.tiles[n];
        if (!tile.cost) return;
        int splits = splits_of(tile);
        if (tile.has_own_keys)
            atomicAdd(&bucket_of(tile, splits), splits);
        else
            counts.shared_keys_items += splits;
        counts.partial_results += splits > 1 ? splits : 0;
        counts.split_tiles += splits > 1;
    }

    DEVICE void list_tile(int n, Counts &places) const {
        TileCost tile = smem.tiles[n];
        if (!tile.cost) return;
        int splits = splits_of(tile);
        int first_row = places.partial_results * plan.tile_rows;
        if (splits > 1) {
            plan.split_tiles[places.split_tiles++] = {plan.tiles[n], splits, plan.tile_rows, first_row};
            places.partial_results += splits;
        }

        int first_item = tile.has_own_keys ? atomicAdd(&bucket_of(tile, splits), splits) : places.shared_keys_items;
        places.shared_keys_items += tile.has_own_keys ? 0 : splits;
        rolled_for (int split = 0; split < splits; split++) {
            int partial_row = splits > 1 ? first_row + split * plan.tile_rows : kNoPartialRow;
            plan.items[first_item + split] = {n, split, splits, partial_row};
        }
    }
};

__global__ void __launch_bounds__(kThreads) planning_kernel(GRID_CONSTANT AttentionParams params) {
    __shared__ Planner::Smem smem;
    launch_dependents();

    // Finding a tile takes a binary search, whose misses would otherwise come one after another.
    const ak_attention &p = params.problem;
    const ak_table *tables[] = {&p.queries.cu_seqlens, &p.queries.lengths, &p.keys.cu_seqlens, &p.keys.lengths};
    unrolled_for (const ak_table *table : tables) {
        if (table->data && threadIdx.x < p.batch) prefetch(ak_entry(table, 0, threadIdx.x));
    }
    Planner(params, smem).run();
}

// ---- The host ----

// The query rows that an SM works on at once.
int rows_per_sm(const ak_attention &p) {
    if (has_wide_heads(p)) return 64;
    return p.value_size <= 64 ? 192 : 128;
}

// Of splits. It bounds the partial results, which leave room for tile flags where there are any.
int max_waves(const ak_attention &p) { return has_tile_flags(p) ? 2 : 3; }

int ctas_in_a_wave(const ak_device &device, const ak_attention &p, int tile_rows) {
    return device.processors * ak_max(rows_per_sm(p) / tile_rows, 1);
}

int64_t work_tiles(const ak_device &device, const ak_attention &p, int tile_rows) {
    return TileScheduler::of(p, tile_rows, device.l2_bytes).work_tiles;
}

// Whether a batch attends to caches whose lengths only the device knows, and which may differ widely.
bool has_ragged_caches(const ak_attention &p) {
    bool has_cache = p.keys.lengths.data || (p.keys.cu_seqlens.data && p.keys.tokens > p.queries.tokens);
    return has_cache && p.batch > 1 && !p.key_lists.given;
}

// Of a sequence, or of a list.
int max_keys(const ak_attention &p) { return p.key_lists.given ? p.key_lists.count : p.keys.max_length; }

// The most keys that a work tile sees.
int64_t max_visible_keys(const ak_attention &p) {
    if (p.key_lists.given) return p.key_lists.count;
    int64_t keys = p.keys.max_length;
    if (p.window_left >= 0 && p.window_right >= 0) keys = ak_min64(keys, int64_t{p.window_left} + p.window_right + 1);
    return p.chunk.value ? ak_min64(keys, p.chunk.value) : keys;
}

// Whether the shapes show that all work tiles see about as many keys.
bool has_equal_tiles(const ak_attention &p) {
    if (ak_is_varlen(&p.queries) || has_tile_flags(p)) return false;
    if (p.key_lists.given) return true;
    if (p.batch > 1 && ak_is_varlen(&p.keys)) return false;
    return !ak_masks_by_position(&p) || p.queries.max_length <= max_visible_keys(p) / 4;
}

// Those of the full waves, where all are equal. At least one is left.
int64_t tiles_left_whole(const ak_attention &p, int64_t tiles, int ctas) {
    return has_equal_tiles(p) ? (tiles - 1) / ctas * ctas : 0;
}

// The time that equal work tiles take if each is split to fill so many waves, as a number of keys.
int64_t time_with_waves(const ak_attention &p, int64_t tiles, int64_t keys, int ctas, int waves) {
    constexpr int kSplitOverheadKeys = 256;
    int64_t splits = ak_max64(ak_min64(ctas * waves / tiles, keys / min_split_keys(p)), 1);
    return ak_ceil_div(tiles * splits, ctas) * (keys / splits + (splits > 1 ? kSplitOverheadKeys : 0));
}

int best_waves(const ak_attention &p, int64_t tiles, int64_t keys, int ctas) {
    int best = 1;
    for (int waves = 2; waves <= max_waves(p); waves++) {
        if (time_with_waves(p, tiles, keys, ctas, waves) < time_with_waves(p, tiles, keys, ctas, best)) best = waves;
    }
    return best;
}

// The parts of the workspace.
SplitPlan take_parts(const ak_attention &p, int64_t tiles, int64_t splits, int64_t partial_rows, Workspace &workspace) {
    SplitPlan plan = {};
    plan.queues = reinterpret_cast<WorkQueues *>(workspace.take(sizeof(WorkQueues)));
    plan.items = reinterpret_cast<WorkItem *>(workspace.take((tiles + splits) * int64_t{sizeof(WorkItem)}));
    plan.tiles = reinterpret_cast<WorkTile *>(workspace.take(tiles * int64_t{sizeof(WorkTile)}));
    plan.split_tiles = reinterpret_cast<SplitTile *>(workspace.take(splits / 2 * int64_t{sizeof(SplitTile)}));
    plan.partials = Partials::at(workspace.take(partial_rows * Partials::row_bytes(p)), p);
    return plan;
}

bool may_split(const ak_attention &p) { return !p.batch_invariant && max_keys(p) >= 2 * min_split_keys(p); }

} // namespace

bool SplitPlan::pays(const ak_device &device, const ak_attention &p, int tile_rows, double slowdown) {
    constexpr int kPlanningOverheadKeys = 1280; // the two extra launches
    int64_t keys = max_visible_keys(p);
    if (!may_split(p) || keys < 2 * min_split_keys(p) || tile_rows > rows_per_sm(p)) return false;
    int64_t tiles = work_tiles(device, p, tile_rows);
    if (tiles > kMaxTiles) return false;

    // Sequences of many queries each have work tiles enough to even out any lengths.
    int ctas = ctas_in_a_wave(device, p, tile_rows);
    bool is_mixed = p.queries.cu_seqlens.data || p.queries.lengths.data;
    if (has_ragged_caches(p) && (is_mixed || tiles <= 2 * max_waves(p) * ctas)) return true;
    int64_t whole = tiles_left_whole(p, tiles, ctas);
    int waves = best_waves(p, tiles - whole, keys, ctas);
    int64_t split_time = whole / ctas * keys + time_with_waves(p, tiles - whole, keys, ctas, waves);
    return split_time * slowdown + as_keys(p, kPlanningOverheadKeys) < time_with_waves(p, tiles, keys, ctas, 0);
}

SplitPlan SplitPlan::of(const ak_device &device, const ak_attention &p, int tile_rows, Workspace &workspace) {
    int64_t tiles = work_tiles(device, p, tile_rows);
    int ctas = ctas_in_a_wave(device, p, tile_rows);
    int64_t whole = tiles_left_whole(p, tiles, ctas);
    int waves = has_ragged_caches(p) ? max_waves(p) : best_waves(p, tiles - whole, max_visible_keys(p), ctas);
    int target_splits = ctas * waves;
    int64_t most_splits = ak_ceil_div(max_keys(p), min_split_keys(p));
    int64_t splits = ak_min64(target_splits, (tiles - whole) * most_splits);

    SplitPlan plan = take_parts(p, tiles, splits, splits * tile_rows, workspace);
    plan.is_ragged = has_ragged_caches(p);
    plan.tile_rows = tile_rows;
    plan.resident_ctas = ctas;
    plan.whole_tiles = static_cast<int32_t>(whole);
    plan.target_splits = target_splits;
    plan.max_items = static_cast<int32_t>(tiles + splits);
    return plan;
}

int64_t SplitPlan::workspace_bound(const ak_device &device, const ak_attention &p) {
    if (!may_split(p)) return 0;
    // A work tile has at least 64 rows, and there is at most one for each query row, and one more for each head.
    constexpr int kMinTileRows = 64;
    int64_t tiles = ak_min64(int64_t{p.batch} * (int64_t{p.queries.max_length} + 1), kMaxTiles) * p.q_heads;
    tiles = ak_min64(tiles, kMaxTiles);
    int64_t most_splits = tiles * ak_ceil_div(max_keys(p), min_split_keys(p));
    int64_t rows = ak_min64(int64_t{max_waves(p)} * device.processors, most_splits) * rows_per_sm(p);
    Workspace workspace = {};
    take_parts(p, tiles, rows / kMinTileRows, rows, workspace);
    return workspace.bytes;
}

ak_status launch_planning(const ak_call &call, const AttentionParams &params) {
    return launch(call, planning_kernel, {1, kThreads}, params);
}

ak_status launch_planned_combine(const ak_call &call, const AttentionParams &params) {
    const SplitPlan &plan = params.plan;
    CombineParams combine = {params, plan.partials, plan.split_tiles};
    int64_t tiles_to_split = params.scheduler.work_tiles - plan.whole_tiles;
    combine.max_tiles = static_cast<int32_t>(ak_min64(plan.target_splits / 2, tiles_to_split));
    combine.tile_count = &plan.queues->split_tiles;
    combine.max_tile_rows = plan.tile_rows;
    return launch_combine(call, combine);
}

} // namespace ak
