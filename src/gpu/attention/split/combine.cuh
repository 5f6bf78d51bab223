// The launch of the combine kernel, which follows a kernel that has split the keys of some work tiles.
#pragma once

#include "gpu/attention/params.cuh"
#include "gpu/attention/split/partial.cuh"

namespace ak {

// Of the base's scheduler, only `heads` is needed.
struct CombineParams : AttentionParams {
    Partials partials;
    const SplitTile *tiles;
    int32_t max_tiles;
    const int32_t *tile_count; // on the device; NULL stands for max_tiles
    int32_t max_tile_rows;
};

ak_status launch_combine(const ak_call &call, const CombineParams &params);

} // namespace ak
