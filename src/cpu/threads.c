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
