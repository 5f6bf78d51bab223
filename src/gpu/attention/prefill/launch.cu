// Which calls each instance of the generic prefill kernel takes, and its launch.
#include AK_VENDOR_HEADER

#include "gpu/attention/prefill/launch.cuh"

namespace ak {

const char *GenericPrefill::why_not_prefill(const ak_device &, const ak_attention &p) const {
    int size = ak_max(p.head_size, p.value_size);
    if (width > kNarrowestPrefill && size <= width / 2)
        return "its heads would fill at most half of this kernel's tile";
    if (all_options) return nullptr;
    if (size > width) return "its heads are wider than this kernel's tile";
    if (needs_all_options(p) || p.dropout.threshold || p.page_table.data) return "it needs a kernel with all options";
    if (!is_direct(p.k, p.head_size, type) || !is_direct(p.v, p.value_size, type) || !is_aligned(p.out, p.value_size))
        return "its k, v or out is not aligned to 16 bytes, or k or v has another type";
    return nullptr;
}

ak_status GenericPrefill::launch_prefill(const ak_call &call, const AttentionParams &common) const {
    const ak_attention &p = common.problem;
    PrefillParams params = {common};
    params.direct_q = is_direct(p.q, p.head_size, type);
    params.direct_k = is_direct(p.k, p.head_size, type);
    params.direct_v = is_direct(p.v, p.value_size, type);
    params.aligned_out = is_aligned(p.out, p.value_size);

    LaunchConfig config = {params.plan.queues ? params.plan.max_items : params.scheduler.work_tiles, threads,
                           smem_bytes};
    config.ctas_y = static_cast<int>(ak_ceil_div(p.value_size, width));
    return ak::launch(call, function, config, params);
}

} // namespace ak
