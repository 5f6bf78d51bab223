// CPU work is phases of independent tasks. This is the one place that knows who runs them.
#pragma once

#include "core/base.h"

enum { AK_SERIAL_FLOPS = 1 << 19 }; // below this, waking threads costs more than they save

// `worker` lies below the thread count, and no two running tasks share one. Worker 0 is the calling thread.
typedef void ak_task_function(void *job, int64_t task, int worker);

// As OpenMP would choose, from OMP_NUM_THREADS or the affinity mask.
int ak_default_threads(void);

// Calls function(job, first, end) over ranges that cover `count` items of about `item_bytes` each.
typedef void ak_range_function(const void *job, int64_t first, int64_t end);
void ak_run_ranges(int threads, int64_t count, int64_t item_bytes, ak_range_function *function, const void *job);

// Tasks start in order, so the longest should come first.
void ak_run_tasks(int threads, int64_t tasks, ak_task_function *function, void *job);
