// Each allocation that the library makes may fail: the call says so, writes nothing and keeps nothing.
// Runs on: one CPU and the GPUs.
#include "harness/fixture.h"

#include "harness/ssd.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

// ---- The allocator, which this program replaces ----

static _Thread_local struct {
    bool is_watching;
    int count;   // of the library's allocations so far
    int failing; // which of them fails, counted from 1
    void *live[64];
} heap;

// dlsym itself may free, so the real functions are all found before the first block is handed out.
static __typeof__(malloc) *real_malloc;
static __typeof__(calloc) *real_calloc;
static __typeof__(realloc) *real_realloc;
static __typeof__(aligned_alloc) *real_aligned_alloc;
static __typeof__(free) *real_free;

static void find_real_functions(void) {
    if (real_free) return;
    *(void **)&real_malloc = dlsym(RTLD_NEXT, "malloc");
    *(void **)&real_calloc = dlsym(RTLD_NEXT, "calloc");
    *(void **)&real_realloc = dlsym(RTLD_NEXT, "realloc");
    *(void **)&real_aligned_alloc = dlsym(RTLD_NEXT, "aligned_alloc");
    *(void **)&real_free = dlsym(RTLD_NEXT, "free");
}

static bool is_watched(const char *library, const void *caller) {
    Dl_info from;
    return heap.is_watching && dladdr(caller, &from) && strstr(from.dli_fname, library);
}

// Counts an allocation, and says whether it is the one to fail.
static bool next_one_fails(void) {
    heap.count++;
    return heap.count == heap.failing;
}

// Replaces `old` by `block` among the live blocks. Either may be NULL.
static void *track(const void *old, void *block) {
    for (size_t n = 0; n < COUNT(heap.live); n++) {
        if (heap.live[n] != old) continue;
        heap.live[n] = block;
        break;
    }
    return block;
}

// A function's whole body. It is a macro so that the return address is that function's.
#define ALLOCATE(old, real_call)                                                                                       \
    find_real_functions();                                                                                             \
    if (!is_watched("/libattnkit.so", __builtin_return_address(0))) return real_call;                                  \
    return next_one_fails() ? NULL : track(old, real_call)

AK_API void *malloc(size_t size) { ALLOCATE(NULL, real_malloc(size)); }
AK_API void *calloc(size_t count, size_t size) { ALLOCATE(NULL, real_calloc(count, size)); }
AK_API void *realloc(void *block, size_t size) { ALLOCATE(block, real_realloc(block, size)); }
AK_API void *aligned_alloc(size_t alignment, size_t size) { ALLOCATE(NULL, real_aligned_alloc(alignment, size)); }

AK_API void free(void *block) {
    if (heap.is_watching) track(block, NULL);
    if (block) real_free(block);
}

// An emulated GPU's memory counts too. Its module lies in a folder whose name starts with "emulated".
AK_API void *mmap(void *at, size_t size, int protection, int flags, int file, off_t offset) {
    bool counts = (flags & MAP_NORESERVE) && is_watched("/emulated", __builtin_return_address(0));
    if (counts && next_one_fails()) return MAP_FAILED;
    void *block = (void *)syscall(SYS_mmap, at, size, protection, flags, file, offset); // NOLINT(*-int-to-ptr)
    return counts ? track(NULL, block) : block;
}

AK_API int munmap(void *block, size_t size) {
    if (heap.is_watching) track(block, NULL);
    return (int)syscall(SYS_munmap, block, size);
}

// This allocator hides from LeakSanitizer that the loader asked for a module's thread-local storage, which is never
// freed. fail_each looks for the library's leaks itself.
AK_API int __lsan_is_turned_off(void) { return 1; } // NOLINT(bugprone-reserved-identifier)

// ---- The tests ----

// Fails the first allocation, then the second, and so on until `attempt` needs no more. Returns how many it makes.
static int fail_each(ak_status (*attempt)(const void *args), const void *args, const ak_tensor *result) {
    for (heap.failing = 1;; heap.failing++) {
        heap.count = 0;
        heap.is_watching = true;
        ak_status status = attempt(args);
        heap.is_watching = false;
        for (size_t n = 0; n < COUNT(heap.live); n++) assert_null(heap.live[n]);
        if (heap.count < heap.failing) {
            must(status);
            return heap.count;
        }
        expect_message(status, AK_OUT_OF_MEMORY, "memory");
        if (result) assert_true(is_wiped(&memory, result));
    }
}

static ak_status make_context(const void *unused) {
    ak_context *made = NULL;
    void *block = NULL;
    ak_status status = ak_context_create(NULL, &made);
    if (status == AK_OK) status = ak_allocate(made, 100, &block);
    ak_free(made, block);
    ak_context_destroy(made);
    return status;
}

static void contexts_and_memory(void **state) {
    ak_context_description(NULL); // opens the default context, which is never freed
    assert_true(fail_each(make_context, NULL, NULL) >= (on_gpu() ? 1 : 2));
}

static ak_status make_mask(const void *args) {
    ak_splash_mask *mask = NULL;
    ak_status status = ak_splash_mask_create(context, args, &mask);
    ak_splash_mask_destroy(mask);
    return status;
}

static void splash_masks(void **state) {
    enum { QUERIES = 1100, KEYS = 200 };
    ak_mask_piece piece = {.struct_size = sizeof piece,
                           .kind = AK_MASK_DENSE,
                           .dense = arena_tensor(&memory, AK_BOOL, SHAPE(QUERIES, KEYS))};
    rng r = {1};
    for (int n = 0; n < QUERIES * KEYS; n++) ((char *)piece.dense.data)[n] = (char)random_chance(&r, 50);
    ak_splash_args args = {.struct_size = sizeof args,
                           .q_length = QUERIES,
                           .kv_length = KEYS,
                           .heads = 1,
                           .pieces = (const ak_mask_piece *[]){&piece}};
    assert_true(fail_each(make_mask, &args, NULL) >= 12); // the mask is large enough that each of its lists grows
}

static ak_status attention(const void *args) { return arena_attention(&memory, args); }

static void attention_and_its_gradients(void **state) {
    memory.context = checked_context;
    for (unsigned workspace = 0; workspace <= WORKSPACE; workspace += WORKSPACE) {
        scenario s = {.batch = 2,
                      .q_length = 20,
                      .kv_length = 30,
                      .q_heads = 2,
                      .kv_heads = 1,
                      .head_size = 16,
                      .features = PACKED | LISTED | workspace,
                      .type = AK_F32,
                      .q_block = 8,
                      .kv_block = 16,
                      .backward = true};
        ak_attention_args backward = make_call(&memory, s, 1);
        ak_attention_args forward = backward;
        forward.gradients = NULL;
        int allocations = fail_each(attention, &forward, &forward.out);
        allocations += fail_each(attention, &backward, &backward.gradients->dq);

        int per_pass = on_gpu() ? 4 : 0; // a checked GPU context copies each table of indices to the host
        if (!workspace && (!on_gpu() || is_emulated())) per_pass++; // a real GPU's workspace is not host memory
        assert_int_equal(allocations, 2 * per_pass);
        assert_true(worst_error(&memory, &forward) <= 1);
    }
}

static ak_status scan(const void *args) { return arena_ssd(&memory, checked_context, args); }

static void an_ssd_scan(void **state) {
    ssd_scenario s = {.batch = 2, .length = 40, .heads = 2, .head_size = 16, .state_size = 16, .type = AK_F32};
    ak_ssd_args args = make_ssd_call(&memory, s, SEED_WITHOUT_WORKSPACE);
    assert_true(fail_each(scan, &args, &args.out) >= 1);
}

// Checking so many slots is faster with memory, but it needs none.
static void an_ssd_step_with_many_slots(void **state) {
    if (on_gpu()) skip();
    ssd_scenario s = {
        .batch = 300000, .length = 1, .head_size = 1, .state_size = 1, .features = STEP | POOLS, .type = AK_F32};
    ak_ssd_args args = make_ssd_call(&memory, s, SEED_WITHOUT_WORKSPACE);
    for (int has_workspace = 0; has_workspace < 2; has_workspace++) {
        args.workspace = has_workspace ? arena_bytes(&memory, 1) : NULL;
        heap.failing = 1;
        heap.count = 0;
        heap.is_watching = true;
        ak_status status = ak_ssd_step(context, &args);
        heap.is_watching = false;
        must(status);
        assert_int_equal(heap.count, has_workspace ? 0 : 1);
    }
}

// A transport for a ring of two, in which the other rank sends whatever this one does.
static int gathers;

static const char *gather(void *user, const void *sent, void *all, uint64_t bytes) {
    memcpy(all, sent, bytes);
    memcpy((char *)all + bytes, sent, bytes);
    gathers++;
    return NULL;
}

static const char *start(void *user, const void *send, uint64_t sent, void *receive, uint64_t received, void *stream) {
    return ak_copy(context, receive, send, received, stream) ? ak_last_error() : NULL;
}

static const char *finish(void *user, void *stream) { return NULL; }

static ak_status ring(const void *args) {
    gathers = 0;
    ak_status status = attention(args);
    assert_true(gathers > 0); // or the other ranks would wait for ever
    return status;
}

static const ak_transport transport = {
    .struct_size = sizeof transport, .size = 2, .gather = gather, .start = start, .finish = finish};

static void a_ring(void **state) {
    scenario s = {.q_length = 20, .q_heads = 2, .kv_heads = 1, .head_size = 16, .type = AK_F32};
    ak_attention_args args = make_call(&memory, s, 1);
    args.ring = &(ak_ring_args){.struct_size = sizeof(ak_ring_args), .transport = &transport};
    assert_true(fail_each(ring, &args, &args.out) >= (on_gpu() ? 1 : 2));
    assert_true(worst_error(&memory, &args) <= 1); // every key counts twice, which changes nothing
}

// Each rank holds half of four documents, which lie under a splash mask and a layout.
static ak_attention_args sparse_ring(void) {
    scenario s = {.batch = 4, .q_length = 40, .head_size = 16, .features = PACKED | LISTED | SINKS, .type = AK_F32};
    s.q_lengths = s.kv_lengths = (const int[]){10, 40, 7, 7};
    s.splash_window = 20;
    s.q_block = s.kv_block = 16;
    s.block_percent = 100;
    s.backward = true;
    ak_attention_args args = make_call(&memory, s, 1);
    ak_gradient_args *g = (ak_gradient_args *)args.gradients;
    ak_tensor *rows[] = {&args.q, &args.k, &args.v, &args.out, &args.lse, &g->dout, &g->dlse, &g->dq, &g->dk, &g->dv};
    for (size_t n = 0; n < COUNT(rows); n++) rows[n]->shape[0] = 32;
    return args;
}

static ak_status ring_with_new_plan(const void *opaque) {
    const ak_attention_args *args = opaque;
    ak_ring_args *ring_args = (ak_ring_args *)args->ring;
    ak_status status = ak_ring_plan_create(&ring_args->plan);
    if (status != AK_OK) return status;
    status = ring(args);
    ak_ring_plan_destroy(ring_args->plan);
    return status;
}

static void a_ring_with_a_plan(void **state) {
    ak_ring_args ring_args = {.struct_size = sizeof ring_args, .transport = &transport};
    ak_attention_args backward = sparse_ring();
    backward.ring = &ring_args;
    ak_attention_args forward = backward;
    forward.gradients = NULL;
    assert_true(fail_each(ring_with_new_plan, &forward, &forward.out) >= 10);

    must(ak_ring_plan_create(&ring_args.plan));
    must(arena_both_passes(&memory, &backward));
    gathers = 0;
    heap.count = 0;
    heap.failing = 0;
    heap.is_watching = true;
    ak_status status = arena_both_passes(&memory, &backward);
    heap.is_watching = false;
    must(status);
    assert_int_equal(heap.count, 0);
    assert_int_equal(gathers, 0);
    ak_ring_plan_destroy(ring_args.plan);
}

static ak_status first_call(const void *args) { return ak_flash_attention(NULL, args); }

static void the_default_context_recovers(void **state) {
    if (on_gpu()) skip();
    ak_attention_args args = make_call(&memory, (scenario){.q_length = 4, .head_size = 8, .type = AK_F32}, 1);
    assert_int_equal(fail_each(first_call, &args, &args.out), 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(the_default_context_recovers), // first, while it is unopened
        TEST(contexts_and_memory),          TEST(splash_masks), TEST(attention_and_its_gradients), TEST(an_ssd_scan),
        TEST(an_ssd_step_with_many_slots),  TEST(a_ring),       TEST(a_ring_with_a_plan)};
    return RUN_TESTS(tests);
}
