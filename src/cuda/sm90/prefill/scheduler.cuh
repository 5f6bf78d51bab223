// The scheduler warp. It takes work tiles, iterates over their KV tiles, and announces each pair to the other warps as
// a step. It is the only warp that knows which tiles are empty.
#pragma once

#include "gpu/attention/kv_iterator.cuh"

namespace ak::sm90 {

// The low bits are the KV tile's MaskReasons. Most steps have no flag at all.
enum StepFlags : uint32_t {
    kFirstStep = 8, // of its work tile
    kLastStep = 16,
    kNoMoreSteps = 32, // not a step: the CTA is done
    kSegmentMask = 64, // in place of kTensorMask, where the step has StepSegments
    kEmptyStep = kAnyMask,
};
static_assert(kFirstStep > static_cast<uint32_t>(kAllMaskReasons), "step flags lie above the mask reasons");

// A work tile, and where the results of this split of it go.
struct SplitWork : WorkTile {
    int32_t partial_row;
};

// One work tile against one KV tile.
struct alignas(16) Step {
    uint32_t flags;
    int32_t key;      // the KV tile's first
    ak_range visible; // keys outside it need not be loaded
    SplitWork work;
};

// The work tile that this persistent CTA takes in a round. With a counter it is the next free one, which evens out any
// lengths, and leaves nothing waiting for a CTA whose SM another kernel holds. Without one, odd rounds go through the
// CTAs backwards, which evens out lengths that only fall, as causal ones do.
DEVICE uint32_t next_work_tile(uint32_t *counter, uint32_t round) {
    if (!counter) return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    return shfl(lane_id() == 0 ? atomicAdd(counter, 1u) : 0, 0);
}

// The scheduler warp's current split. It lies in smem, since the warp has no registers for it.
struct CurrentSplit {
    SplitWork work;
    KeyShare share;

    // The last step's producer_commit synced the warp, so no lane is reading it.
    DEVICE void set(const WorkTile &tile, WorkItem item) {
        if (lane_id() == 0) *this = {{tile, item.partial_row}, item.share()};
        sync_warp();
    }

    DEVICE void drop_keys() {
        sync_warp();
        if (lane_id() == 0) work.sequence.kv.length = 0;
        sync_warp();
    }

    // Moves to this CTA's next split. False when there is none.
    template <bool kServes> DEVICE bool advance(const AttentionParams &params, uint32_t *counter, uint32_t &round) {
        const SplitPlan &plan = params.plan;
        if (kServes && plan.queues) {
            int n = plan.take_item();
            if (n >= 0) set(plan.tiles[plan.items[n].tile], plan.items[n]);
            return n >= 0;
        }
        for (;;) {
            uint32_t index = next_work_tile(counter, round++);
            if (index >= static_cast<uint32_t>(params.scheduler.work_tiles)) return false;
            WorkTile found;
            if (!params.locate(index, found)) continue;
            set(found, WorkItem::whole(index));
            return true;
        }
    }
};

DEVICE void wait_for_plan(const AttentionParams &params) {
    if (!params.plan.queues) return;
    launch_dependents(); // the combine kernel
    wait_for_prior_grid();
}

// ALiBi's scores rise towards the queries, and the softmax would lose its bet in most steps. So the nearest KV tile
// changes places with the first. That needs all tiles in between to be there, which a bias may deny.
DEVICE bool speculates_on_alibi(const ak_attention &p) { return p.alibi_slopes.data && !p.bias.data; }

template <int kTileN>
DEVICE void start_at_nearest_tile(const ak_attention &p, const WorkTile &work, ak_range visible, int &key,
                                  uint32_t &flags) {
    int position = ak_local_position(&p, ak_default_position(&p, &work.sequence, work.token));
    int nearest = ak_clamp(position, visible.begin, visible.end - 1) / kTileN * kTileN;
    int first = visible.begin / kTileN * kTileN;
    if (key != first && key != nearest) return;
    key = key == first ? nearest : first;
    flags |= kPositionMask;
}

// Calls emit(flags, key, visible) for each of this CTA's steps, with `current` set to its split.
template <int kTileN, bool kAllOptions, bool kServes, bool kSpeculatesOnAlibi = false, typename Emit>
DEVICE void for_each_step(const AttentionParams &params, uint32_t *counter, CurrentSplit &current, Emit emit) {
    if (kServes) wait_for_plan(params);
    const WorkTile &work = current.work;
    for (uint32_t round = 0; current.advance<kServes>(params, counter, round);) {
        KvIterator<kTileN, kAllOptions> tiles(params, work);
        if (kServes) tiles.narrow(params, work, current.share);
        bool more = tiles.advance(params, work);
        // A work tile that sees no key still gets one step, wholly masked, so that its zeros are stored.
        // Its sequence is made to have none, since other splits may see some, and positions alone may hide none.
        if ((kServes || kAllOptions) && !more) current.drop_keys();
        ak_range visible = more ? tiles.visible : ak_range{};
        uint32_t flags = kFirstStep;
        bool swaps = kSpeculatesOnAlibi && more && speculates_on_alibi(params.problem);
        do {
            int key = more ? tiles.key : 0;
            flags |= more ? tiles.mask : kEmptyStep;
            if (swaps) start_at_nearest_tile<kTileN>(params.problem, work, visible, key, flags);
            // This also brings the page table's entries into L1 for the loaders.
            if (kServes && more && touches_hidden_page<kTileN>(params, work, key, visible)) flags |= kPageMask;
            more = more && tiles.advance(params, work); // looking ahead tells whether this step is the last
            emit(flags | (more ? 0 : kLastStep), key, visible);
            flags = 0;
        } while (more);
    }
    emit(kNoMoreSteps, 0, ak_range{});
}

} // namespace ak::sm90
