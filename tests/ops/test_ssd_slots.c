// The SSD's pools and tables: pools that touch or overlap, and batches so large that a check or a search in quadratic
// time would take minutes.
// Runs on: one CPU and the GPUs.
#include "harness/fixture.h"

#include "harness/ssd.h"

// ---- Where two pools lie ----

enum { SLOTS = 2, HEADS = 3, SIZE = 16, STATE_BYTES = SIZE * SIZE * sizeof(float) };

static ak_ssd_args small_scan(void) {
    ssd_scenario s = {
        .batch = SLOTS, .length = 9, .heads = HEADS, .head_size = SIZE, .state_size = SIZE, .type = AK_F32};
    return make_ssd_call(&memory, s, SEED_WITHOUT_WORKSPACE);
}

// [slots, HEADS, SIZE, SIZE]
static ak_tensor random_pool(int slots) {
    return arena_random_tensor(&memory, &(rng){1}, AK_F32, SHAPE(slots, HEADS, SIZE, SIZE));
}

// Runs the scan, and again with a copy of its initial states, which nothing can overwrite.
static void expect_same_as_from_a_copy(ak_ssd_args a) {
    ak_ssd_args apart = a;
    apart.initial_states = arena_copy(&memory, a.initial_states);
    apart.final_states = arena_copy(&memory, a.final_states);
    apart.out = arena_copy(&memory, a.out);
    must(arena_ssd(&memory, context, &a));
    must(arena_ssd(&memory, context, &apart));
    assert_memory_equal(a.out.data, apart.out.data, buffer_bytes(&a.out));
    assert_memory_equal(buffer_of(&memory, a.final_states.data)->host,
                        buffer_of(&memory, apart.final_states.data)->host, buffer_bytes(&a.final_states));
}

static void adjacent_pools_need_no_copy(void **state) {
    for (int final_half = 0; final_half < 2; final_half++) {
        ak_ssd_args a = small_scan();
        must(ak_ssd_query(context, &a, &a.workspace_size, NULL)); // without initial states, and so without their copy
        a.workspace = arena_bytes(&memory, (int64_t)a.workspace_size);
        ak_tensor halves[2] = {random_pool(2 * SLOTS)};
        halves[0].shape[0] = SLOTS;
        halves[1] = halves[0];
        halves[1].data = (char *)halves[0].data + SLOTS * halves[0].stride[0];
        a.final_states = halves[final_half];
        a.initial_states = halves[1 - final_half];
        expect_same_as_from_a_copy(a);
        arena_free(&memory);
    }
}

// Memory is [head][slot], and each head's final states land on the initial ones of the head two further on.
static void overlapping_pools_of_any_layout_are_copied(void **state) {
    ak_ssd_args a = small_scan();
    ak_tensor pool = random_pool(2 * SLOTS);
    pool.shape[0] = SLOTS;
    pool.stride[0] = STATE_BYTES;
    pool.stride[1] = SLOTS * STATE_BYTES;
    a.initial_states = pool;
    a.final_states = pool;
    a.final_states.data = address_of(&pool, 0, 2, 0, 0);
    // Each head is a group, so that no task reads all the states before it writes any.
    a.B.shape[1] = HEADS;
    a.B.stride[1] = 0;
    a.C.shape[1] = HEADS;
    a.C.stride[1] = 0;
    expect_same_as_from_a_copy(a);
}

static ak_ssd_args step_with_two_pools(unsigned features) {
    ssd_scenario s = {.batch = SLOTS,
                      .length = 1,
                      .heads = HEADS,
                      .head_size = SIZE,
                      .state_size = SIZE,
                      .features = STEP | TWO_POOLS | features,
                      .type = AK_F32};
    return make_ssd_call(&memory, s, SEED_WITHOUT_WORKSPACE);
}

static void expect_refused_step(ak_ssd_args a, const char *words) {
    a = ssd_on_device(&memory, a);
    expect_message(ON_DEVICE(&memory, ak_ssd_step(checked_context, &a)), AK_INVALID, words);
}

static void a_step_with_two_pools_is_checked(void **state) {
    const ak_ssd_args valid = step_with_two_pools(KEEPS_EACH);
    ak_ssd_args a = valid;
    a.final_states = a.initial_states;
    expect_refused_step(a, "final_states overlaps initial_states");
    a.final_states = (ak_tensor){0};
    expect_refused_step(a, "final_states is missing");

    a = valid;
    a.states = random_pool(SLOTS);
    expect_refused_step(a, "states is given with initial_states or final_states");

    a = valid;
    a.final_state_indices = (ak_tensor){0};
    a.final_states.shape[0] = 1;
    expect_refused_step(a, "final_states has 1 slots; expected 2 or more");

    memset(valid.final_state_indices.data, 0, SLOTS * sizeof(int32_t));
    expect_refused_step(valid, "final_state_indices gives slot 0 to sequences 0 and 1");
    assert_true(is_wiped(&memory, &valid.out) && is_wiped(&memory, &valid.final_states));
}

// As the beams of a search do.
static void sequences_of_a_step_may_read_one_slot(void **state) {
    ak_ssd_args a = step_with_two_pools(POOLS);
    for (int b = 0; b < SLOTS; b++) ((int32_t *)a.state_indices.data)[b] = 1;
    ak_tensor before = ssd_states_before(&memory, &a);
    ak_ssd_args device_args = ssd_on_device(&memory, a);
    must(ON_DEVICE(&memory, ak_ssd_step(checked_context, &device_args)));
    assert_true(ssd_result_error(&memory, &a, /*is_step=*/true, before, 1) <= 1);
}

// ---- Large batches ----

// A quarter of it is still more than a GPU's scan searches for final states.
static int large_batch(void) { return is_emulated() ? 2100 : 1000000; }

static void fill_ones(const ak_tensor *t) {
    for (size_t n = 0; n < buffer_bytes(t) / sizeof(float); n++) ((float *)t->data)[n] = 1;
}

// Sequence b has one token, which adds b to its state of one value. Nothing decays.
static ak_ssd_args counting_call(int batch, unsigned features, int chunk_size) {
    ssd_scenario s = {.batch = batch,
                      .length = 1,
                      .head_size = 1,
                      .state_size = 1,
                      .features = features,
                      .type = AK_F32,
                      .chunk_size = chunk_size};
    ak_ssd_args a = make_ssd_call(&memory, s, SEED_WITHOUT_WORKSPACE);
    fill_ones(&a.dt);
    fill_ones(&a.B);
    *(float *)a.A.data = 0;
    for (int b = 0; b < batch; b++) ((float *)a.x.data)[b] = (float)b;
    return a;
}

// A permutation of 0 to count - 1, since the prime divides no count here.
static int32_t scattered(int n, int count) { return (int32_t)((int64_t)n * 7919 % count); }

static ak_tensor scattered_indices(int count) {
    ak_tensor t = arena_tensor(&memory, AK_I32, SHAPE(count));
    for (int n = 0; n < count; n++) ((int32_t *)t.data)[n] = scattered(n, count);
    return t;
}

static void chunk_tables_in_any_order(void **state) {
    int batch = large_batch() / 4;
    ak_ssd_args a = counting_call(batch, 0, 1);
    a.last_chunk_indices = scattered_indices(batch);
    ((int32_t *)a.last_chunk_indices.data)[1] = 0; // which sequence 0 has too
    must(arena_ssd(&memory, checked_context, &a));
    const float *states = a.final_states.data;
    for (int b = 0; b < batch; b++) assert_true(states[b] == (float)(b == 1 ? 0 : scattered(b, batch)));
}

// With a workspace the check may not allocate, so it takes the slots in several passes.
static void a_step_checks_many_slots(void **state) {
    int batch = large_batch();
    ak_ssd_args a = counting_call(batch, STEP, 0);
    a.state_indices = scattered_indices(batch);
    int32_t *slots = a.state_indices.data;
    for (int has_workspace = 0; has_workspace < 2; has_workspace++) {
        a.workspace = has_workspace ? arena_bytes(&memory, 1) : NULL;
        fill_ones(&a.states);
        must(arena_ssd(&memory, checked_context, &a));
        for (int b = 0; b < batch; b++) assert_true(((float *)a.states.data)[slots[b]] == (float)(1 + b));

        int holder = 0; // of the last slot
        while (slots[holder] != batch - 1) holder++;
        char message[100];
        slots[0] = batch - 1;
        snprintf(message, sizeof message, "state_indices gives slot %d to sequences 0 and %d", batch - 1, holder);
        expect_message(arena_ssd(&memory, checked_context, &a), AK_INVALID, message);
        slots[0] = 0;

        ak_ssd_args moving = a;
        moving.final_state_indices = arena_copy(&memory, a.state_indices);
        ((int32_t *)moving.final_state_indices.data)[0] = batch - 1;
        ((int32_t *)moving.final_state_indices.data)[holder] = -1;
        snprintf(message, sizeof message, "lets sequence 0 write slot %d, which sequence %d reads", batch - 1, holder);
        expect_message(arena_ssd(&memory, checked_context, &moving), AK_INVALID, message);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(adjacent_pools_need_no_copy),      TEST(overlapping_pools_of_any_layout_are_copied),
        TEST(a_step_with_two_pools_is_checked), TEST(sequences_of_a_step_may_read_one_slot),
        TEST(chunk_tables_in_any_order),        TEST(a_step_checks_many_slots),
    };
    return RUN_TESTS(tests);
}
