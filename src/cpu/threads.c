#include "cpu/threads.h"

#include <omp.h>
#include <pthread.h>
#include <stdatomic.h>

// OpenMP's threads do not survive a fork, and a child that waited for them would hang.
static bool forked;
static void note_fork(void) { forked = true; }
__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, note_fork); }

int ak_default_threads(void) { return omp_get_max_threads(); }

void ak_run_tasks(int threads, int64_t tasks, ak_task_function *function, void *job) {
    if (threads == 1 || tasks <= 1 || forked) {
        for (int64_t task = 0; task < tasks; task++) function(job, task, 0);
        return;
    }
    atomic_llong next = 0;
#pragma omp parallel num_threads(threads)
    for (int64_t task; (task = atomic_fetch_add_explicit(&next, 1, memory_order_relaxed)) < tasks;)
        function(job, task, omp_get_thread_num());
}

typedef struct ranges {
    int64_t count, each;
    ak_range_function *function;
    const void *job;
} ranges;

static void run_range(void *opaque, int64_t task, int worker) {
    const ranges *r = opaque;
    r->function(r->job, task * r->each, ak_min64((task + 1) * r->each, r->count));
}

void ak_run_ranges(int threads, int64_t count, int64_t item_bytes, ak_range_function *function, const void *job) {
    enum { TASK_BYTES = 64 << 10 }; // less would not repay waking a thread
    ranges r = {count, ak_ceil_div(TASK_BYTES, ak_max64(item_bytes, 1)), function, job};
    ak_run_tasks(threads, ak_ceil_div(count, r.each), run_range, &r);
}
