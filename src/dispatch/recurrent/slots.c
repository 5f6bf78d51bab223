// Checks that the sequences of a call keep to their own slots of a state pool.
#include "dispatch/recurrent/slots.h"

#include "dispatch/id_window.h"
#include "dispatch/status.h"

// The slots that a call's sequences read and write.
typedef struct slot_use {
    ak_slot_check call;
    bool is_step;
    bool is_in_place; // a step with one pool
    int32_t writes;   // of each sequence
} slot_use;

static int32_t slot_read_by(const slot_use *use, int32_t b) { return ak_int_at(&use->call.initial->indices, 0, b, b); }

// Negative where nothing is written.
static int32_t slot_written_by(const slot_use *use, int32_t b, int32_t write) {
    const ak_table *indices = &use->call.final->indices;
    if (!use->is_step) return ak_int_at(indices, 0, b, b);
    int32_t read_slot = slot_read_by(use, b);
    if (read_slot < 0) return read_slot; // the sequence touches nothing
    return ak_int_at(indices, b, write, read_slot);
}

static bool writes_slot(const slot_use *use, int32_t b, int32_t slot) {
    for (int32_t write = 0; write < use->writes; write++) {
        if (slot_written_by(use, b, write) == slot) return true;
    }
    return false;
}

// For a message. Some sequence does write the slot.
static int32_t first_writer(const slot_use *use, int32_t slot) {
    int32_t b = 0;
    while (!writes_slot(use, b, slot)) b++;
    return b;
}

// A sequence may write one slot several times, so all its writes are checked before any is added.
static ak_status add_writes(const slot_use *use, int32_t b, ak_id_window *written) {
    const ak_state_pool *final = use->call.final;
    for (int32_t write = 0; write < use->writes; write++) {
        int32_t slot = slot_written_by(use, b, write);
        AK_REQUIRE(slot < final->slots, "final_state_indices has %d for sequence %d; expected at most %d", slot, b,
                   final->slots - 1);
        AK_REQUIRE(!ak_has_id(written, slot), "%s gives slot %d to sequences %d and %d",
                   final->indices.data ? "final_state_indices" : "state_indices", slot, first_writer(use, slot), b);
    }
    for (int32_t write = 0; write < use->writes; write++) ak_add_id(written, slot_written_by(use, b, write));
    return AK_OK;
}

static ak_status check_window(const void *context, ak_id_window *written) {
    const slot_use *use = context;
    for (int32_t b = 0; b < use->call.batch; b++) AK_TRY(add_writes(use, b, written));
    if (!use->is_in_place || !use->call.final->indices.data) return AK_OK;

    // A slot has at most one writer by now.
    for (int32_t b = 0; b < use->call.batch; b++) {
        int32_t slot = slot_read_by(use, b);
        AK_REQUIRE(!ak_has_id(written, slot) || writes_slot(use, b, slot),
                   "final_state_indices lets sequence %d write slot %d, which sequence %d reads",
                   first_writer(use, slot), slot, b);
    }
    return AK_OK;
}

static ak_status check_slots(const slot_use *use) {
    const ak_state_pool *initial = use->call.initial;
    const ak_state_pool *final = use->call.final;
    if (initial->indices.data) {
        for (int32_t b = 0; b < use->call.batch; b++) {
            int32_t slot = slot_read_by(use, b);
            AK_REQUIRE(slot < initial->slots, "state_indices[%d] is %d; expected at most %d", b, slot,
                       initial->slots - 1);
        }
    }
    bool writes_by_index = final->indices.data || (use->is_in_place && initial->indices.data);
    if (!writes_by_index) return AK_OK;
    ak_id_check check = {
        .id_end = final->slots,
        .id_count = (int64_t)use->call.batch * use->writes,
        .may_allocate = use->call.may_allocate,
        .pass = check_window,
        .context = use,
    };
    return ak_check_ids(&check);
}

ak_status ak_check_scan_slots(const ak_slot_check *check) {
    return check_slots(&(slot_use){.call = *check, .is_step = false, .writes = 1});
}

ak_status ak_check_step_slots(const ak_slot_check *check) {
    int32_t writes = check->final->indices.data ? check->tokens : 1;
    bool is_in_place = ak_is_in_place(check->initial, check->final);
    return check_slots(&(slot_use){.call = *check, .is_step = true, .is_in_place = is_in_place, .writes = writes});
}
