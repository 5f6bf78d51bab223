// The SSD scan operator. Its tasks divide the sequences, heads and channels, but never the tokens of a sequence.
#include "cpu/ssd/scan.h"

#include "cpu/runtime/isa.h"
#include "cpu/runtime/tasks.h"

enum {
    MAX_TASK_STATE_BYTES = 256 << 10, // so that a task's states stay in L2
    TOKENS_PER_STATE_COPY = 16,       // loading and storing a state takes about as long as so many tokens
};

typedef struct scan_call {
    const ak_ssd *problem;
    const ak_scan_config *kernel;
    ak_sgemm *sgemm;
    int32_t groups;
    int64_t group_tiles, group_tasks;
    int64_t scratch_bytes; // of one thread
    char *scratch;
    ak_ending_lists endings;
} scan_call;

static scan_call plan_scan(const ak_kernel *kernel, const ak_device *device, const ak_ssd *p) {
    const ak_scan_config *config = kernel->config;
    scan_call scan = {.problem = p, .kernel = config, .sgemm = ak_sgemm_of(kernel), .groups = p->heads / p->group};
    scan.group_tiles = p->group * ak_ceil_div(p->head_size, config->tile_channels);

    int64_t tile_state_bytes = (int64_t)config->tile_channels * p->state_size * (int64_t)sizeof(float);
    int64_t tasks_for_cache = ak_ceil_div(scan.group_tiles, MAX_TASK_STATE_BYTES / tile_state_bytes);
    // One sequence may have nearly all the tokens, so each alone is shared among the threads. More tasks than that
    // would only repeat what a group's heads have in common.
    int64_t tasks_for_threads = ak_ceil_div(device->processors, scan.groups);
    scan.group_tasks = ak_min64(ak_max64(tasks_for_cache, tasks_for_threads), scan.group_tiles);

    int64_t task_tiles = ak_ceil_div(scan.group_tiles, scan.group_tasks);
    scan.scratch_bytes = ak_round_up(config->scratch_bytes(p, task_tiles), AK_WORKSPACE_ALIGNMENT);
    return scan;
}

// Returns the size of the workspace, which may be NULL.
static int64_t lay_out_workspace(scan_call *scan, const ak_device *device, char *workspace) {
    const ak_ssd *p = scan->problem;
    int64_t end = AK_TASK_COUNTER_BYTES;
    scan->scratch = ak_take(workspace, &end, device->processors * scan->scratch_bytes);
    if (p->last_segments.data) {
        scan->endings.first = (int32_t *)ak_take(workspace, &end, p->segments * (int64_t)sizeof(int32_t));
        scan->endings.next = (int32_t *)ak_take(workspace, &end, p->batch * (int64_t)sizeof(int32_t));
    }
    return end;
}

static void list_endings(void *context, int64_t task, int worker) {
    const scan_call *scan = context;
    const ak_ssd *p = scan->problem;
    for (int32_t segment = 0; segment < p->segments; segment++) scan->endings.first[segment] = AK_END_OF_LIST;
    for (int32_t b = 0; b < p->batch; b++) {
        int32_t *first = &scan->endings.first[ak_int_at(&p->last_segments, 0, b, b)];
        scan->endings.next[b] = *first;
        *first = b;
    }
}

// The tasks are [segment][group][group_tasks].
static void run_task(void *context, int64_t index, int worker) {
    const scan_call *scan = context;
    int64_t n = index % scan->group_tasks;
    int32_t group_index = (int32_t)(index / scan->group_tasks % scan->groups);
    int32_t segment = (int32_t)(index / scan->group_tasks / scan->groups);
    if (!ak_state_resets_at(scan->problem, segment)) return; // an earlier segment's task carries on through it

    int64_t first_tile = n * scan->group_tiles / scan->group_tasks;
    int64_t end_tile = (n + 1) * scan->group_tiles / scan->group_tasks;
    ak_scan_task task = {
        .problem = scan->problem,
        .first_segment = segment,
        .group_index = group_index,
        .tiles = (int32_t)(end_tile - first_tile),
        .first_tile = first_tile,
        .endings = scan->endings,
        .sgemm = scan->sgemm,
    };
    scan->kernel->run(&task, scan->scratch + worker * scan->scratch_bytes);
}

int64_t ak_scan_workspace_bytes(const ak_kernel *kernel, const ak_device *device, const void *problem) {
    scan_call scan = plan_scan(kernel, device, problem);
    return lay_out_workspace(&scan, device, NULL);
}

ak_status ak_launch_scan(const ak_kernel *kernel, const ak_call *call, const void *problem) {
    const ak_ssd *p = problem;
    scan_call scan = plan_scan(kernel, call->device, p);
    lay_out_workspace(&scan, call->device, call->workspace);
    // As a task, so that one member of a team does it while the others wait.
    if (p->last_segments.data) ak_run_tasks(call, /*threads=*/1, /*tasks=*/1, list_endings, &scan);

    double tokens = p->varlen.tokens + (double)TOKENS_PER_STATE_COPY * p->segments;
    double flops = 4 * tokens * p->heads * p->head_size * p->state_size;
    int threads = flops < AK_MIN_PARALLEL_FLOPS ? 1 : call->device->processors;
    ak_run_tasks(call, threads, (int64_t)p->segments * scan.groups * scan.group_tasks, run_task, &scan);
    return AK_OK;
}

AK_MATRIX_ISAS(AK_DECLARE_FAMILY, ak_scan)
AK_VECTOR_ISAS(AK_DECLARE_FAMILY, ak_scan)
static const ak_kernel_family *const kernels[] = {AK_MATRIX_ISAS(AK_LIST_FAMILY, ak_scan)
                                                      AK_VECTOR_ISAS(AK_LIST_FAMILY, ak_scan) NULL};

// The need itself never falls as the shapes grow, and the choice of kernel does not depend on them.
static int64_t workspace_bound(const ak_device *device, const void *problem) {
    return ak_workspace_bytes(ak_serving_kernel(kernels, device, problem), device, problem);
}

const ak_operator ak_cpu_ssd_scan = {.kernels = kernels, .workspace_bound = workspace_bound};
