// Checks on the values of state_indices and final_state_indices. The pools' indices lie in host memory.
#pragma once

#include "core/recurrent/state_pool.h"

typedef struct ak_slot_check {
    const ak_state_pool *initial, *final;
    int32_t batch;
    int32_t tokens;    // of each sequence of a step
    bool may_allocate; // not in a call that was given a workspace
} ak_slot_check;

// Every slot is in its pool or negative, and no two sequences write the same one.
ak_status ak_check_scan_slots(const ak_slot_check *check);

// The same, and where a step works in place, no sequence writes a slot that another reads.
ak_status ak_check_step_slots(const ak_slot_check *check);
