#include "ssd.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

// The recurrence of one head. `noise` follows the squares of its terms, which rounding errors scale with.
typedef struct head_run {
    const ak_ssd_args *a;
    ak_tensor before; // the states that the call started from
    int head, channels, size;
    double tolerance, worst, *state, noise;
} head_run;

static int entry(const ak_tensor *t, int i, int j, int absent) {
    return t->data ? (int)value_at(t, i, j, 0, 0) : absent;
}

static double tolerance_of(int type) { return type == AK_F32 ? 1e-4 : type == AK_F16 ? 2e-3 : 1e-2; }

// b is -1 where the tensor has one leading axis.
static char *row_of(const ak_tensor *t, int b, int token, int head) {
    return b < 0 ? address_of(t, token, head, 0, 0) : address_of(t, b, token, head, 0);
}

// Compares a stored row, and then wipes it.
static void compare(head_run *h, int type, char *row, const double *expected, int count, double noise) {
    double got[AK_MAX_SSD_SIZE], difference = 0, norm = 0;
    decode_row((ak_type)type, row, count, got);
    for (int i = 0; i < count; i++) difference += pow(got[i] - expected[i], 2), norm += expected[i] * expected[i];
    double error = difference == 0
                       ? 0
                       : sqrt(difference) / (fmax(h->tolerance, tolerance_of(type)) * sqrt(fmax(norm, noise)) + 1e-6);
    h->worst = isnan(error) ? INFINITY : fmax(h->worst, error);
    memset(row, 0xff, (size_t)bytes_of((ak_type)type, count));
}

static void restart(head_run *h, int b) {
    int slot = h->before.data ? entry(&h->a->state_indices, b, 0, b) : -1;
    memset(h->state, 0, (size_t)(h->channels * h->size) * sizeof *h->state);
    for (int i = 0; i < h->channels && slot >= 0; i++)
        decode_row((ak_type)h->before.type, address_of(&h->before, slot, h->head, i, 0), h->size,
                   h->state + i * h->size);
    h->noise = slot >= 0;
}

static void compare_state(head_run *h, const ak_tensor *pool, int slot) {
    for (int i = 0; i < h->channels && pool->data && slot >= 0; i++)
        compare(h, pool->type, address_of(pool, slot, h->head, i, 0), h->state + i * h->size, h->size,
                h->noise * h->size);
}

static void take_token(head_run *h, int b, int token) {
    const ak_ssd_args *a = h->a;
    double x[AK_MAX_SSD_SIZE], z[AK_MAX_SSD_SIZE], B[AK_MAX_SSD_SIZE], C[AK_MAX_SSD_SIZE], y[AK_MAX_SSD_SIZE] = {0}, d,
                                                                                           noise = 0, input = 0;
    int group = h->head / (int)(a->A.shape[0] / a->B.shape[a->B.rank - 2]);
    decode_row((ak_type)a->x.type, row_of(&a->x, b, token, h->head), h->channels, x);
    decode_row((ak_type)a->B.type, row_of(&a->B, b, token, group), h->size, B);
    decode_row((ak_type)a->C.type, row_of(&a->C, b, token, group), h->size, C);
    decode_row((ak_type)a->dt.type, row_of(&a->dt, b, token, h->head), 1, &d);
    if (a->z.data) decode_row((ak_type)a->z.type, row_of(&a->z, b, token, h->head), h->channels, z);
    d += a->dt_bias.data ? value_at(&a->dt_bias, h->head, 0, 0, 0) : 0;
    d = fmin(fmax(a->dt_softplus ? log1p(exp(d)) : d, a->dt_min),
             a->dt_max != 0 || a->has_dt_max ? a->dt_max : INFINITY);
    double decay = exp(d * value_at(&a->A, h->head, 0, 0, 0)), C_squares = 0;
    for (int i = 0; i < h->channels; i++) input = fmax(input, d * d * x[i] * x[i]);
    h->noise = h->noise * decay * decay + input;
    for (int n = 0; n < h->size; n++) C_squares += C[n] * C[n] * (1 + B[n] * B[n]) / 2;
    for (int i = 0; i < h->channels; i++) {
        double *row = h->state + i * h->size, skip = a->D.data ? value_at(&a->D, h->head, i, 0, 0) * x[i] : 0,
               sum = skip;
        for (int n = 0; n < h->size; n++) sum += C[n] * (row[n] = decay * row[n] + d * x[i] * B[n]);
        double gate = a->z.data ? z[i] / (1 + exp(-z[i])) : 1;
        y[i] = sum * gate, noise += (h->noise * C_squares + skip * skip) * gate * gate;
    }
    compare(h, a->out.type, row_of(&a->out, b, token, h->head), y, h->channels, noise);
}

static void check_scan(head_run *h) {
    const ak_ssd_args *a = h->a;
    const ak_tensor *starts = a->seq_idx.data ? &a->cu_chunk_seqlens : &a->cu_seqlens;
    int chunks = starts->data ? (int)starts->shape[0] - 1 : 1,
        batch = a->seq_idx.data ? (int)a->last_chunk_indices.shape[0] : chunks;
    for (int c = 0; c < chunks; c++) {
        if (!c || entry(&a->seq_idx, c, 0, c) != entry(&a->seq_idx, c - 1, 0, c - 1))
            restart(h, entry(&a->seq_idx, c, 0, c));
        for (int t = entry(starts, c, 0, 0); t < entry(starts, c + 1, 0, (int)a->x.shape[0]); t++) take_token(h, -1, t);
        compare_state(h, &a->raw_states, c);
        for (int b = 0; b < batch; b++)
            if (entry(&a->last_chunk_indices, b, 0, b) == c)
                compare_state(h, &a->final_states, entry(&a->final_state_indices, b, 0, b));
    }
}

static void check_step(head_run *h) {
    static const double zeros[AK_MAX_SSD_SIZE];
    const ak_ssd_args *a = h->a;
    int several = a->x.rank == 4, tokens = several ? (int)a->x.shape[1] : 1;
    for (int b = 0; b < a->x.shape[0] && tokens; b++) {
        int slot = entry(&a->state_indices, b, 0, b);
        restart(h, b);
        for (int t = 0; t < tokens; t++) {
            if (slot < 0) {
                compare(h, a->out.type, row_of(&a->out, several ? b : -1, several ? t : b, h->head), zeros, h->channels,
                        0);
                continue;
            }
            take_token(h, several ? b : -1, several ? t : b);
            int kept = entry(&a->final_state_indices, b, t, t + 1 == tokens ? slot : -1);
            for (int later = t + 1; later < tokens; later++)
                if (entry(&a->final_state_indices, b, later, -1) == kept) kept = -1;
            compare_state(h, &a->states, kept);
        }
    }
}

static const ak_tensor *given_states(const ak_ssd_args *args) {
    return args->states.data ? &args->states : &args->initial_states;
}

ak_tensor ssd_states_before(arena *a, const ak_ssd_args *args) { return arena_copy(a, *given_states(args)); }

double ssd_result_error(const arena *a, const ak_ssd_args *args, ak_tensor before, int stride) {
    const ak_tensor *given = given_states(args);
    double worst = 0;
#pragma omp parallel for reduction(max : worst)
    for (int head = 0; head < (int)args->A.shape[0]; head += stride) {
        int type = args->compute_type ? args->compute_type : args->x.type;
        head_run h = {args,
                      before,
                      head,
                      (int)args->x.shape[args->x.rank - 1],
                      (int)args->B.shape[args->B.rank - 1],
                      .tolerance = tolerance_of(type)};
        h.state = malloc((size_t)(h.channels * h.size) * sizeof *h.state);
        (args->states.data ? check_step : check_scan)(&h);
        free(h.state);
        worst = fmax(worst, h.worst);
    }
    bool clean = is_wiped(a, &args->out) && is_wiped(a, &args->raw_states) && is_wiped_or_kept(a, given, &before) &&
                 (args->final_states.data == given->data || is_wiped(a, &args->final_states));
    return clean || stride > 1 ? worst : INFINITY;
}

double ssd_error(arena *a, const ak_ssd_args *args, int stride) {
    ak_tensor before = ssd_states_before(a, args);
    ak_ssd_args twin = ssd_on_device(a, *args);
    must(ON_DEVICE(a, (args->states.data ? ak_ssd_step : ak_ssd_scan)(a->context, &twin)));
    return ssd_result_error(a, args, before, stride);
}
