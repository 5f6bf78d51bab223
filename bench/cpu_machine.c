#include "cpu_loops.h"
#include "machine.h"

#include "harness/arena.h"

#include <math.h>
#include <omp.h>
#include <string.h>

enum { ROTATED_BYTES = 1 << 30, MOST_COPIES = 256, LIMIT_RUNS = 5 };

static int thread_count;
static volatile float sink;

static size_t span_of(const ak_tensor *t) {
    int64_t span = bytes_of((ak_type)t->type, t->shape[t->rank - 1]);
    for (int axis = 0; axis < t->rank - 1; axis++) span += (t->shape[axis] - 1) * t->stride[axis];
    return (size_t)span;
}

static void *duplicate(const ak_context *context, const ak_tensor *t) {
    void *copy = NULL;
    must(ak_allocate(context, span_of(t), &copy));
    memcpy(copy, t->data, span_of(t));
    return copy;
}

// Decode would never find its cache in the CPU's caches, so the calls rotate through copies of it.
static int time_calls(const ak_context *context, job *j, double budget, double *seconds, int most) {
    ak_tensor **cold = j->cold;
    bool aliased = cold[1] && cold[1]->data == cold[0]->data;
    int tensors = !cold[0] ? 0 : !cold[1] || aliased ? 1 : 2;
    double bytes = 0;
    for (int t = 0; t < tensors; t++) bytes += (double)span_of(cold[t]);
    int copies = tensors ? (int)fmin(ceil(ROTATED_BYTES / bytes), MOST_COPIES) : 1, runs = 0;
    void *data[2][MOST_COPIES] = {{NULL}};
    for (int t = 0; t < tensors; t++)
        for (int i = 0; i < copies; i++) data[t][i] = duplicate(context, cold[t]);
    for (double spent = 0; runs < most && (spent < budget || runs < 3); spent += seconds[runs++]) {
        for (int t = 0; t < tensors + aliased; t++) cold[t]->data = data[aliased ? 0 : t][runs % copies];
        double start = omp_get_wtime();
        j->run(context, j, NULL);
        seconds[runs] = omp_get_wtime() - start;
    }
    for (int t = 0; t < tensors; t++)
        for (int i = 0; i < copies; i++) ak_free(context, data[t][i]);
    return runs;
}

static const cpu_loops *loops_for(const ak_context *context, ak_type compute_type) {
    const char *description = ak_context_description(context);
#ifdef __x86_64__
    if (strstr(description, loops_amx.isa)) return compute_type == AK_BF16 ? &loops_amx : &loops_avx512;
    if (strstr(description, loops_avx512.isa)) return &loops_avx512;
    if (strstr(description, loops_avx2.isa)) return &loops_avx2;
#elif defined(__aarch64__)
    if (strstr(description, loops_neon.isa)) return &loops_neon;
#endif
    return &loops_portable;
}

// The best time of all threads running the FMA loop, or each reading its share of `memory`.
static double best_time(const cpu_loops *loops, int rounds, const char *memory, size_t share) {
    double best = INFINITY;
    for (int run = 0; run < LIMIT_RUNS; run++) {
        double start = omp_get_wtime();
        float total = 0;
#pragma omp parallel for num_threads(thread_count) reduction(+ : total)
        for (int t = 0; t < thread_count; t++)
            total += memory ? loops->read(memory + (size_t)t * share, share) : loops->multiply_add(rounds);
        best = fmin(best, omp_get_wtime() - start);
        sink = total;
    }
    return best;
}

static double peak_flops(const ak_context *context, ak_type compute_type) {
    const int rounds = 1 << 24;
    const cpu_loops *loops = loops_for(context, compute_type);
    return (double)rounds * loops->flops_per_round * thread_count / best_time(loops, rounds, NULL, 0);
}

static double peak_read_bytes(const ak_context *context) {
    void *memory;
    must(ak_allocate(context, ROTATED_BYTES, &memory));
    memset(memory, 0x3c, ROTATED_BYTES);
    double seconds =
        best_time(loops_for(context, AK_NONE), 0, memory, (size_t)(ROTATED_BYTES / thread_count / 64) * 64);
    ak_free(context, memory);
    return ROTATED_BYTES / seconds;
}

machine cpu_machine(int threads) {
    thread_count = threads ? threads : omp_get_max_threads();
    return (machine){time_calls, NULL, peak_flops, peak_read_bytes};
}
