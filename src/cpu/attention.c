// Cuts an attention problem into tasks for the threads.
#include "cpu/attention.h"

#include "cpu/kernels.h"
#include "cpu/threads.h"

enum {
    TASK_PANEL_BYTES = 512 << 10, // a task's queries and results stay in L2
    TASKS_PER_THREAD = 8,         // enough to even out causal and ragged work
    SERIAL_FLOPS = 1 << 19,       // below this, waking threads costs more than they save
};

typedef struct job {
    const ak_attention *problem;
    const ak_cpu_kernel *kernel;
    int threads;
    int32_t task_rows;
    int64_t scratch_bytes, scratch_offset, workspace_bytes;
    char *workspace; // starts with the first task of each sequence, and the count of all
} job;

static job plan_job(const ak_device *device, const ak_attention *p) {
    const ak_cpu_isa *isa = device->state;
    job j = {.problem = p, .kernel = isa->prefill, .threads = device->processors};
    double rows = (double)p->queries.tokens * p->q_heads * (p->queries.starts.data ? 1 : p->batch);
    if (2 * rows * p->keys.max_length * (p->head_size + p->value_size) < SERIAL_FLOPS) j.threads = 1;

    // Large tasks convert each block of K and V for more rows.
    double cached = (double)TASK_PANEL_BYTES / sizeof(float) / (p->head_size + p->value_size);
    double shared = j.threads > 1 ? rows / (j.threads * TASKS_PER_THREAD) : rows;
    int64_t task_rows = ak_min64((int64_t)fmin(cached, shared) + 1, (int64_t)p->queries.max_length * p->group);
    j.task_rows =
        (int32_t)ak_max64(1, (task_rows + j.kernel->tile_rows / 2) / j.kernel->tile_rows) * j.kernel->tile_rows;

    j.scratch_bytes = ak_round_up(j.kernel->scratch_bytes(p, j.task_rows), AK_WORKSPACE_ALIGNMENT);
    ak_reserve(&j.workspace_bytes, ((int64_t)p->batch + 1) * (int64_t)sizeof(int64_t));
    j.scratch_offset = ak_reserve(&j.workspace_bytes, j.threads * j.scratch_bytes);
    return j;
}

static int64_t tasks_per_head(const job *j, const ak_sequence *s) {
    return ak_ceil_div((int64_t)s->q.rows * j->problem->group, j->task_rows);
}

static int32_t sequence_of_task(const job *j, int64_t task) {
    const int64_t *first_tasks = (const int64_t *)j->workspace;
    int32_t low = 0;
    for (int32_t high = j->problem->batch; high - low > 1;) {
        int32_t middle = low + (high - low) / 2;
        *(first_tasks[middle] <= task ? &low : &high) = middle;
    }
    return low;
}

static void clear_row(const ak_attention_task *task, int64_t row) {
    const ak_attention *p = task->problem;
    int32_t token = (int32_t)(row / p->group), head = task->kv_head * p->group + (int32_t)(row % p->group);
    ak_finish_row(p, &task->sequence, token, head, task->kv_head, -INFINITY, 0, true);
    memset(ak_query_row(&p->out, &task->sequence, token, head), 0, (size_t)ak_row_bytes(p->out.type, p->value_size));
}

static void run_task(void *opaque, int64_t index, int worker) {
    const job *j = opaque;
    const ak_attention *p = j->problem;
    ak_attention_task task = {.problem = p, .sequence = ak_sequence_at(p, sequence_of_task(j, index))};
    int64_t per_head = tasks_per_head(j, &task.sequence);
    index -= ((const int64_t *)j->workspace)[task.sequence.index];
    task.kv_head = (int32_t)(index / per_head);
    task.first_row = (per_head - 1 - index % per_head) * j->task_rows; // late rows see the most keys

    int64_t end = ak_min64(task.first_row + j->task_rows, (int64_t)task.sequence.q.rows * p->group);
    task.rows = (int32_t)ak_max64(0, ak_min64(end, (int64_t)task.sequence.q.length * p->group) - task.first_row);
    if (task.rows) j->kernel->run(&task, j->workspace + j->scratch_offset + worker * j->scratch_bytes);
    for (int64_t row = task.first_row + task.rows; row < end; row++) clear_row(&task, row);
}

ak_plan ak_cpu_plan_attention(const ak_device *device, const ak_attention *problem) {
    job j = plan_job(device, problem);
    return (ak_plan){j.kernel->name, j.workspace_bytes};
}

ak_status ak_cpu_attention(const ak_call *call, const ak_attention *problem) {
    job j = plan_job(call->device, problem);
    j.workspace = call->workspace;
    int64_t *first_tasks = (int64_t *)j.workspace;
    first_tasks[0] = 0;
    for (int32_t b = 0; b < problem->batch; b++) {
        ak_sequence s = ak_sequence_at(problem, b);
        first_tasks[b + 1] = first_tasks[b] + problem->kv_heads * tasks_per_head(&j, &s);
    }
    ak_run_tasks(j.threads, first_tasks[problem->batch], run_task, &j);
    return AK_OK;
}
