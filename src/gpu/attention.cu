#include AK_TILE_HEADER

#include "gpu/attention.cuh"
#include "gpu/forward.cuh"

namespace ak {
namespace {

#define PLAIN(T, width, strips) forward_kernel<T, width, strips, false>(AK_VENDOR "-shared-" #T "-d" #width)
#define GENERAL(T, width) forward_kernel<T, width, 1, true>(AK_VENDOR "-shared-" #T "-d" #width "-general")
using f32 = float;

// From the narrowest up, the plain kernel of each width first.
const ForwardKernel kKernels[] = {
    PLAIN(f16, 64, 2),   GENERAL(f16, 64),   PLAIN(f16, 128, 2), GENERAL(f16, 128),   PLAIN(f16, 256, 1),
    GENERAL(f16, 256),   PLAIN(bf16, 64, 2), GENERAL(bf16, 64),  PLAIN(bf16, 128, 2), GENERAL(bf16, 128),
    PLAIN(bf16, 256, 1), GENERAL(bf16, 256), GENERAL(f32, 64),   GENERAL(f32, 128),
};

bool runs_on(const ak_device &device, const ForwardKernel &kernel) {
    return kernel.shared_bytes <= device.shared_bytes && has_matrix_tile(device, kernel.type);
}

int32_t operand_type(const ak_device &device, const ak_attention &p) {
    return has_matrix_tile(device, p.compute_type) ? p.compute_type : AK_F32;
}

ForwardJob job_for(const ak_device &device, const ak_attention &p) {
    auto direct = [&](const ak_rows &rows, int size) {
        return rows.type == operand_type(device, p) && is_aligned(rows, size);
    };
    return {{p},
            direct(p.q, p.head_size),
            direct(p.k, p.head_size),
            direct(p.v, p.value_size),
            is_aligned(p.out, p.value_size)};
}

// The first kernel that is wide enough, or else the widest general one.
const ForwardKernel &choose(const ak_device &device, const ForwardJob &job) {
    const ak_attention &p = job.problem;
    bool plain = !needs_general_rules(p) && !p.page_table.data && job.direct_k && job.direct_v && job.aligned_out;
    const ForwardKernel *widest = nullptr;
    for (const ForwardKernel &kernel : kKernels) {
        if (kernel.type != operand_type(device, p) || !runs_on(device, kernel) || !(plain || kernel.general)) continue;
        if (kernel.width >= ak_max(p.head_size, p.value_size)) return kernel;
        if (kernel.general) widest = &kernel;
    }
    return *widest;
}

} // namespace

ak_status load_shared_kernels(const ak_device &device, ak_error *error) {
    for (const ForwardKernel &kernel : kKernels)
        if (runs_on(device, kernel)) AK_TRY(allow_shared_bytes(error, kernel.function, kernel.shared_bytes));
    return AK_OK;
}

ak_plan plan_shared_attention(const ak_device &device, const ak_attention &problem) {
    return {choose(device, job_for(device, problem)).name, TileMap::of(problem, nullptr).bytes()};
}

ak_status run_shared_attention(const ak_call &call, const ak_attention &problem) {
    ForwardJob job = job_for(*call.device, problem);
    const ForwardKernel &kernel = choose(*call.device, job);
    job.tiling = Tiling::of(problem, kernel.rows, call.device->cache_bytes);
    job.map = TileMap::of(problem, call.workspace);
    AK_TRY(job.tiling.check(call.error));
    AK_TRY(fill_tile_map(call, problem, job.map));
    dim3 grid(static_cast<unsigned>(job.tiling.items),
              static_cast<unsigned>(ak_ceil_div(problem.value_size, kernel.width)));
    return launch(call, kernel.function, grid, kernel.threads, kernel.shared_bytes, &job);
}

} // namespace ak
