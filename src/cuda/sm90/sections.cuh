// The size of the tile scheduler's sections, for kernels whose SMs each take the next work tile when they are free.
#pragma once

#include "gpu/attention/scheduler.cuh"

namespace ak::sm90 {

// Small sections keep more in L2, so they start at `least_bytes` of it. But the last one must have tiles for most SMs,
// or its longest ones would end well after the rest.
inline TileScheduler with_small_sections(const ak_device &device, const ak_attention &p, int rows,
                                         int64_t least_bytes) {
    for (int64_t bytes = ak_max64(least_bytes, 1);; bytes *= 2) {
        TileScheduler scheduler = TileScheduler::of(p, rows, bytes);
        int64_t last_tiles = int64_t{scheduler.last_section_columns.value} * scheduler.column_tiles;
        if (last_tiles >= device.processors * 2 / 3 || bytes >= device.l2_bytes) return scheduler;
    }
}

} // namespace ak::sm90
