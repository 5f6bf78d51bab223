#include "ssd.h"

#include <math.h>

static ak_tensor uniform(arena *a, rng *r, ak_type type, int32_t rank, const int64_t *shape, double low, double high) {
    ak_tensor t = arena_tensor(a, type, rank, shape);
    for (int64_t at = 0; at < buffer_of(a, t.data)->bytes; at += bytes_of(type, 1))
        encode(type, (char *)t.data + at, low + (high - low) * random_int(r, 0, 1000) / 1000);
    return t;
}

static ak_tensor normal(arena *a, rng *r, ak_type type, int32_t rank, const int64_t *shape, int gap) {
    int64_t wider[AK_MAX_RANK] = {0}, rows = 1;
    for (int axis = 0; axis < rank; axis++) wider[axis] = shape[axis], rows *= axis + 1 < rank ? shape[axis] : 1;
    wider[rank - 1] += gap;
    ak_tensor t = arena_tensor(a, type, rank, wider);
    t.data = (char *)t.data + bytes_of(type, gap), t.shape[rank - 1] -= gap;
    for (int64_t row = 0; row < rows; row++)
        fill_random(r, type, (char *)t.data + row * t.stride[rank - 2], (int)t.shape[rank - 1]);
    return t;
}

// `count` different slots below count + 3, from `shift` on; now and then -1.
static ak_tensor slots(arena *a, rng *r, int32_t rank, const int64_t *shape, int count, int shift) {
    ak_tensor t = arena_tensor(a, AK_I32, rank, shape);
    int turn = random_int(r, 0, count + 2);
    for (int n = 0; n < count; n++)
        ((int32_t *)t.data)[n] = random_chance(r, 15) ? -1 : shift + (count - n + turn) % (count + 3);
    return t;
}

// Returns the number of tokens.
static int make_tables(arena *a, rng *r, const ssd_scenario *s, ak_ssd_args *x) {
    int most = s->chunk_size ? s->batch * (s->length + 3) + 2 : s->batch, chunks = 0, total = 0;
    bool ragged = s->features & RAGGED;
    ak_tensor starts = arena_tensor(a, AK_I32, SHAPE(most + 1)), owners = arena_tensor(a, AK_I32, SHAPE(most)),
              last = arena_tensor(a, AK_I32, SHAPE(s->batch));
    int32_t *start = starts.data, *owner = owners.data;
    start[0] = 0;
    for (int b = 0; b < s->batch; b++) {
        int end = total + (!ragged ? s->length : random_chance(r, 15) ? 0 : random_int(r, 0, s->length)), empties = 0;
        do {
            int count = !s->chunk_size                   ? s->length
                        : ragged && random_chance(r, 30) ? random_int(r, empties++ > 1, s->chunk_size)
                                                         : s->chunk_size;
            owner[chunks] = b, ((int32_t *)last.data)[b] = chunks;
            start[++chunks] = total = count < end - total ? total + count : end;
        } while (total < end);
    }
    for (int n = 0; n < 2 && s->chunk_size && ragged; n++) owner[chunks] = 0, start[++chunks] = total;
    starts.shape[0] = chunks + 1, owners.shape[0] = chunks;
    if (s->chunk_size)
        x->cu_chunk_seqlens = starts, x->seq_idx = owners, x->last_chunk_indices = last, x->chunk_size = s->chunk_size;
    if (!s->chunk_size && (ragged || s->batch > 1)) x->cu_seqlens = starts;
    return total + (ragged ? 3 : 0);
}

static void make_states(arena *a, rng *r, const ssd_scenario *s, ak_ssd_args *x) {
#define STATES(slots) s->state_type ? s->state_type : AK_F32, SHAPE(slots, s->heads, s->head_size, s->state_size)
    bool pools = s->features & POOLS;
    int count = s->batch + 3 * pools, kept = s->features & KEEPS_EACH ? s->batch * s->length : 0;
    if (pools) x->state_indices = slots(a, r, SHAPE(s->batch), s->batch, 0);
    if (s->features & STEP) {
        x->states = normal(a, r, STATES(count + (kept ? kept + 3 : 0)), 0);
        if (kept) x->final_state_indices = slots(a, r, x->dt.rank - 1, x->dt.shape, kept, count);
        return;
    }
    if (s->features & (INITIAL | POOLS | IN_PLACE)) x->initial_states = normal(a, r, STATES(count), 0);
    x->final_states = s->features & IN_PLACE ? x->initial_states : arena_tensor(a, STATES(count));
    if (pools) x->final_state_indices = slots(a, r, SHAPE(s->batch), s->batch, 0);
    if (s->chunk_size && x->seq_idx.shape[0] < 50) x->raw_states = arena_tensor(a, STATES(x->seq_idx.shape[0]));
}

ak_ssd_args make_ssd_call(arena *a, ssd_scenario s, uint64_t seed) {
    rng r = {seed};
    ak_ssd_args x = {
        .struct_size = sizeof x, .dt_softplus = !!(s.features & SOFTPLUS), .compute_type = (int32_t)s.compute_type};
    bool step = s.features & STEP;
    int64_t tokens = step ? s.length : make_tables(a, &r, &s, &x);
    int from = !step || s.length == 1, gap = !!(s.features & FUSED);
    int64_t rows[] = {s.batch, step && from ? s.batch : tokens, s.heads, s.head_size},
            shared[] = {rows[0], rows[1], s.groups, s.state_size};
    ak_type bc_type = s.bc_type ? s.bc_type : s.type, small_type = seed % 2 ? AK_F32 : s.type;
    x.x = normal(a, &r, s.type, 4 - from, rows + from, gap);
    x.B = normal(a, &r, bc_type, 4 - from, shared + from, gap);
    x.C = normal(a, &r, bc_type, 4 - from, shared + from, gap);
    x.out = arena_tensor(a, s.type, 4 - from, rows + from);
    x.dt = uniform(a, &r, small_type, 3 - from, rows + from, x.dt_softplus ? -2 : -0.01, x.dt_softplus ? 2 : 0.2);
    x.A = uniform(a, &r, small_type, SHAPE(s.heads), s.features & SLOW_DECAY ? -0.005 : -4, 0);
    if (s.features & GATE) x.z = normal(a, &r, s.type, 4 - from, rows + from, gap);
    if (s.features & SKIP) x.D = uniform(a, &r, small_type, SHAPE(s.heads), -1, 1);
    if (s.features & CHANNEL_SKIP) x.D = normal(a, &r, AK_F32, SHAPE(s.heads, s.head_size), 0);
    if (x.dt_softplus) x.dt_bias = uniform(a, &r, AK_F32, SHAPE(s.heads), -4, -1);
    if (s.features & LIMITS) x.dt_min = 0.02f, x.dt_max = 0.1f;
    make_states(a, &r, &s, &x);
    if (step || seed % 3 == 0) return x;
    ak_ssd_args twin = ssd_on_device(a, x);
    must(ak_ssd_query(a->context, &twin, &x.workspace_size, NULL));
    x.workspace = arena_bytes(a, (int64_t)x.workspace_size);
    return x;
}

ak_ssd_args ssd_on_device(const arena *a, ak_ssd_args x) {
    TO_DEVICE(a, &x.x, &x.dt, &x.A, &x.B, &x.C, &x.out, &x.D, &x.z, &x.dt_bias, &x.cu_seqlens, &x.cu_chunk_seqlens,
              &x.seq_idx, &x.last_chunk_indices, &x.initial_states, &x.final_states, &x.raw_states, &x.states,
              &x.state_indices, &x.final_state_indices);
    x.workspace = device_pointer(a, x.workspace);
    return x;
}
