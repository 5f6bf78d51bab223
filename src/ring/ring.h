// The ring's two passes, over a back end's table. They hold no kernel.
#pragma once

#include "ring/shard.h"

typedef struct ak_ring_pass {
    int64_t (*workspace_bytes)(const ak_ring *ring);
    // A rank whose kernels fail still passes shards on, so that no other waits for it. Only a transport's failure is
    // `fatal`.
    ak_status (*run)(const ak_ring *ring, const ak_call *call, bool *fatal);
} ak_ring_pass;

extern const ak_ring_pass ak_ring_forward, ak_ring_backward;
