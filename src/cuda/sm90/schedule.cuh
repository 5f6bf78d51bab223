// The walker: one warp that takes query tiles, walks their key tiles, and tells the other warps each step.
#pragma once

#include "gpu/walk.cuh"

namespace ak::sm90 {

// What is special about a step. Most have no cue at all.
enum Cue : uint32_t {
    kAltered = kAnyAlteration,
    kUnseen = kAnyAlteration, // looking at all rules hides all keys
    kBegins = 8,              // the query tile's first step
    kEnds = 16,               // its last
    kStops = 32,              // no step at all: the block is done
};

// One query tile against one key tile.
struct alignas(16) Step {
    uint32_t cues;
    int32_t key;
    ak_range reach;
    Work work;
};

// Blocks are persistent. With a counter they take the next item when ready, which evens out any lengths. Without
// one they go back and forth through the rounds of items, which evens out lengths that only fall.
DEVICE uint32_t next_item(uint32_t *counter, uint32_t round) {
    if (!counter || !round) return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    return gridDim.x + from_lane(lane_id() == 0 ? atomicAdd(counter, 1) : 0, 0);
}

// Calls emit(step) for each step of this block. A query tile that sees nothing gets one step, of hidden keys.
template <int kKeys, bool kMapped, typename Emit> DEVICE void walk_steps(const Job &job, uint32_t *counter, Emit emit) {
    Step step = {};
    for (uint32_t round = 0, item; (item = next_item(counter, round)) < static_cast<uint32_t>(job.tiling.items);
         round++) {
        if (!job.locate(item, step.work)) continue;
        Walk<kKeys, kMapped> walk(job, step.work);
        bool more = walk.advance(job, step.work);
        step.reach = more ? walk.reach : ak_range{};
        step.cues = kBegins;
        do {
            step.key = more ? walk.key : 0;
            step.cues |= more ? walk.altered : kUnseen;
            more = more && walk.advance(job, step.work);
            step.cues |= more ? 0 : kEnds;
            emit(step);
            step.cues = 0;
        } while (more);
    }
    step.cues = kStops;
    emit(step);
}

} // namespace ak::sm90
