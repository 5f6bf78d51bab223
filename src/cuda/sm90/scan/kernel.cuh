// Mamba-2's chunked SSD scan on wgmma. It computes what gpu/ssd/scan/kernel.cuh does, on the same grid and with the
// same host code. docs/kernels/scan.md has the design.
#pragma once

#include "cuda/sm90/scan/intra_chunk_warpgroup.cuh"
#include "cuda/sm90/scan/io_warpgroup.cuh"
#include "cuda/sm90/scan/state_warpgroup.cuh"
#include "cuda/tma_descriptor.cuh"
#include "gpu/ssd/scan/launch.cuh"

namespace ak::sm90::scan {

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, 1) scan_kernel(GRID_CONSTANT Params params) {
    const ak_ssd &p = params.problem;
    check_constant_smem();
    auto &smem = *reinterpret_cast<typename Config::Smem *>(constant_smem());
    int head = blockIdx.x % p.heads;
    ChunkIterator chunks(p, params.split_tokens, blockIdx.x / p.heads, params.bundle);
    if (!chunks.has_chunks() || (params.states_only && !chunks.may_cross_boundary(p))) return;

    int warpgroup = shfl(threadIdx.x / kWarpgroupThreads, 0);
    if (warpgroup == 0) {
        setmaxnreg_inc<Config::kStateRegisters>();
        StateWarpgroup<Config>(params, smem, head).run(chunks);
    } else if (warpgroup == 1) {
        setmaxnreg_dec<Config::kOtherRegisters>();
        IntraChunkWarpgroup<Config>(params, smem).run(chunks);
    } else {
        setmaxnreg_dec<Config::kOtherRegisters>();
        IoWarpgroup<Config>(params, smem, head).run(chunks);
    }
}

// TMA takes no stride of 0, and none from 2^40 on.
inline bool fits_tma(const ak_rows &rows, int heads) {
    return rows.token_stride && (rows.head_stride || heads == 1) && !((rows.token_stride | rows.head_stride) >> 40);
}

inline ak_status describe(CUtensorMap &map, const char *name, const ak_rows &rows, int tokens, int heads, int size,
                          ak_error *error) {
    auto wide = [](int64_t x) { return static_cast<cuuint64_t>(x); };
    cuuint64_t any_stride = wide(rows.token_stride); // for the axes of one entry
    TmaTensor tensor = {
        rows.data,
        {wide(size), wide(heads), wide(tokens), 1, 1},
        {heads > 1 ? wide(rows.head_stride) : any_stride, wide(rows.token_stride), any_stride, any_stride},
        {kSwizzleColumns, 1, kChunkSize, 1, 1},
    };
    return encode_tma_descriptor(map, name, tensor, error);
}

struct HopperScan final : ScanKernel {
    void (*hopper_function)(Params) = nullptr;

    ak_status launch_grid(const ak_call &call, LaunchConfig config, const ScanParams &generic) const override {
        const ak_ssd &p = generic.problem;
        int tokens = p.varlen.tokens;
        int groups = p.heads / p.group;
        Params params = {generic};
        params.has_maps =
            tokens >= kChunkSize && fits_tma(p.x, p.heads) && fits_tma(p.B, groups) && fits_tma(p.C, groups);
        if (params.has_maps) {
            AK_TRY(describe(params.x_map, "x", p.x, tokens, p.heads, p.head_size, call.error));
            AK_TRY(describe(params.B_map, "B", p.B, tokens, groups, p.state_size, call.error));
            AK_TRY(describe(params.C_map, "C", p.C, tokens, groups, p.state_size, call.error));
        }
        return ak::launch(call, hopper_function, config, params);
    }
};

template <typename Config> HopperScan hopper_scan(const char *name) {
    HopperScan kernel;
    kernel.name = name;
    kernel.features = kWgmma | kTma;
    kernel.smem_bytes = sizeof(typename Config::Smem);
    kernel.hopper_function = scan_kernel<Config>;
    kernel.type = kType<typename Config::T>;
    kernel.max_state_size = Config::kStateSize;
    kernel.threads = Config::kThreads;
    kernel.needs_direct_rows = true;
    kernel.takes_bundles = true;
    return kernel;
}

} // namespace ak::sm90::scan
