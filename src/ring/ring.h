// The ring schedule, over a back end's table. It holds no kernel.
#pragma once

#include "ring/shard.h"

int64_t ak_ring_workspace_bytes(const ak_ring *ring);

// A rank whose kernels fail still passes shards on, so that no other waits for it. Only a transport's failure is
// `fatal`.
ak_status ak_run_ring(const ak_ring *ring, const ak_call *call, bool *fatal);
