// Split-KV for prefill. A short chunk on a long cache has too few work tiles to fill a GPU, a server's mixed batch has
// very uneven ones, and equal ones may leave the last wave nearly empty. For such calls a small kernel first reads the
// lengths, splits the keys of some work tiles, and lists the splits in two queues:
//
//   shared keys   splits of sequences that have several token tiles. They are bound by the GEMMs, and stay in the tile
//                 scheduler's order, in which neighbours find each other's keys in L2
//   own keys      the others, such as those that decode. They are bound by memory, and go from the longest down
//
// A persistent kernel starts some CTAs on each queue, so that the tensor cores and the memory are busy together.
#pragma once

#include "gpu/attention/split/partial.cuh"

namespace ak {

// The part of a work tile's keys that one split takes: from begin / total to end / total of them. Decode counts
// that in KV tiles, and prefill in splits. Under a mask it may come to no keys at all.
struct KeyShare {
    int32_t begin, end, total;

    DEVICE bool is_whole() const { return end - begin == total; }

    // Which of `count` tiles those are.
    DEVICE ak_range of(int count) const {
        if (count == total) return {begin, end};
        return {scaled(begin, count), scaled(end, count)};
    }

  private:
    // It need not be exact, so long as it never falls as n grows.
    DEVICE int scaled(int n, int count) const {
        return n == total ? count : ak_min(static_cast<int>(n * fast_inverse(total) * count), count);
    }
};

constexpr int kNoPartialRow = -1;

// One split of a work tile.
struct alignas(16) WorkItem {
    int32_t tile;
    int32_t split, splits;
    int32_t partial_row; // where its results go in Partials; kNoPartialRow for the only split, which writes the output

    static DEVICE WorkItem whole(int tile) { return {tile, 0, 1, kNoPartialRow}; }

    DEVICE KeyShare share() const { return {split, split + 1, splits}; }
};

enum Queue { kSharedKeys, kOwnKeys };

struct WorkQueues {
    int32_t counts[2];
    int32_t taken[2];
    int32_t own_keys_ctas; // so many of a persistent kernel's CTAs start on that queue
    int32_t split_tiles;
};

// The pointers lead into the workspace.
struct SplitPlan {
    WorkQueues *queues; // NULL for a call that has no plan
    WorkItem *items;    // one queue after the other
    WorkTile *tiles;
    SplitTile *split_tiles;
    Partials partials;
    int32_t tile_rows;
    int32_t resident_ctas;
    int32_t whole_tiles;   // the first so many fill their waves, and are not split
    int32_t target_splits; // any other that has 1 / target_splits of the others' work is one split
    int32_t max_items;
    bool is_ragged; // target_splits then allows for any lengths, and the planner takes fewer if they are even

    // For a kernel with work tiles of `tile_rows` rows. With splits, each key takes `slowdown` times as long.
    static bool pays(const ak_device &device, const ak_attention &p, int tile_rows, double slowdown);
    static SplitPlan of(const ak_device &device, const ak_attention &p, int tile_rows, Workspace &workspace);

    // For any kernel, under the rules of ak_operator's workspace_bound.
    static int64_t workspace_bound(const ak_device &device, const ak_attention &p);

    DEVICE int item_count() const { return queues->counts[kSharedKeys] + queues->counts[kOwnKeys]; }

    // For one warp of a persistent CTA: the number of its next item, or -1 when both queues are empty.
    DEVICE int take_item() const {
        int queue = blockIdx.x < queues->own_keys_ctas ? kOwnKeys : kSharedKeys;
        rolled_for (int attempt = 0; attempt < 2; attempt++) {
            int count = queues->counts[queue];
            int n = shfl(count && lane_id() == 0 ? atomicAdd(&queues->taken[queue], 1) : 0, 0);
            if (n < count) return queue == kOwnKeys ? queues->counts[kSharedKeys] + n : n;
            queue ^= 1;
        }
        return -1;
    }
};

struct AttentionParams;

// These come before and after the prefill kernel. params.scheduler is that kernel's.
ak_status launch_planning(const ak_call &call, const AttentionParams &params);
ak_status launch_planned_combine(const ak_call &call, const AttentionParams &params);

} // namespace ak
