// CPU work is phases of independent tasks. This is the one place that knows who runs them.
#pragma once

#include "core/base.h"

// `worker` lies below the thread count, and no two running tasks share one.
typedef void ak_task_function(void *job, int64_t task, int worker);

// As OpenMP would choose, from OMP_NUM_THREADS or the affinity mask.
int ak_default_threads(void);

// Tasks start in order, so the longest should come first.
void ak_run_tasks(int threads, int64_t tasks, ak_task_function *function, void *job);
