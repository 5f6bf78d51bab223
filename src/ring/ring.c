#include "ring/ring.h"

// An unfinished result: f32 rows that are normalised, and their masses.
typedef struct result {
    ak_rows out, mass;
} result;

typedef struct run {
    const ak_ring *ring;
    ak_call call;
    ak_status status;    // of the first kernel that failed
    const char *trouble; // the transport's
    result running, part;
    ak_keys keys; // in hand
} run;

static char *take(char *memory, int64_t *end, int64_t bytes) {
    int64_t offset = ak_reserve(end, bytes);
    return memory ? memory + offset : NULL;
}

static ak_rows dense_rows(char *memory, int64_t *end, int32_t batch, int32_t tokens, int32_t heads, int32_t type,
                          int32_t size) {
    int64_t row = ak_row_bytes(type, size), token = row * heads;
    return (ak_rows){take(memory, end, token * tokens * batch), token * tokens, token, row, type};
}

static result result_in(const ak_attention *p, char *memory, int64_t *end) {
    result r = {.out = dense_rows(memory, end, p->batch, p->queries.tokens, p->q_heads, AK_F32, p->value_size)};
    r.mass = dense_rows(memory, end, p->batch, p->queries.tokens, p->q_heads, AK_F32, 2);
    return r;
}

// A shard travels as one parcel of these, where they are given.
enum { K, V, POSITIONS, SEGMENTS, VALID, CONTENTS };

static ak_packing content_of(const ak_attention *p, int n) {
    const ak_table *table = n == POSITIONS ? &p->keys.positions : n == SEGMENTS ? &p->keys.segments : &p->keys.valid;
    if (n <= V) {
        ak_rows rows = n == K ? p->k : p->v;
        return (ak_packing){p->batch, .heads = p->kv_heads,
                            .row_bytes = ak_row_bytes(rows.type, n == K ? p->head_size : p->value_size),
                            .packed = rows};
    }
    return (ak_packing){p->batch, .heads = !!table->data, .row_bytes = n == VALID ? 1 : 4,
                        .packed = {(char *)table->data, table->outer, table->inner, .head = 0}};
}

// Returns the parcel's size.
static int64_t lay_out(const ak_ring *ring, int32_t owner, char *memory, ak_packing *contents) {
    int64_t end = 0;
    for (int n = 0; n < CONTENTS; n++) {
        ak_packing *c = &contents[n];
        *c = content_of(&ring->problem, n);
        c->tokens = c->sequences.max_length = ring->shards[owner].kv_tokens;
        c->padded = dense_rows(c->heads ? memory : NULL, &end, c->batch, c->tokens, c->heads, AK_BOOL, c->row_bytes);
        c->padded.type = c->packed.type;
    }
    return end;
}

static ak_table as_table(ak_rows rows) { return (ak_table){rows.data, rows.batch, rows.token}; }

static ak_keys keys_in(const ak_packing *c) {
    return (ak_keys){c[K].padded,
                     c[V].padded,
                     {.positions = as_table(c[POSITIONS].padded),
                      .segments = as_table(c[SEGMENTS].padded),
                      .valid = as_table(c[VALID].padded)}};
}

static int64_t result_bytes(const ak_ring *ring) {
    int64_t bytes = 0;
    result_in(&ring->problem, NULL, &bytes);
    return bytes;
}

static int64_t parcel_room(const ak_ring *ring) {
    ak_packing contents[CONTENTS];
    int64_t most = 0;
    for (int32_t owner = 0; owner < ring->transport.size && ring->transport.size > 1; owner++)
        most = ak_max64(most, lay_out(ring, owner, NULL, contents));
    return most;
}

// The result of one block comes first. Then every rank's result, or the running one and two parcels.
int64_t ak_ring_workspace_bytes(const ak_ring *ring) {
    return ring->shared_queries ? (1 + ring->transport.size) * result_bytes(ring)
                                : 2 * (result_bytes(ring) + parcel_room(ring));
}

static result result_at(const run *r, int64_t n) {
    int64_t end = n * result_bytes(r->ring);
    return result_in(&r->ring->problem, r->call.workspace, &end);
}

static ak_status attend(run *r, ak_attention p, result into) {
    const ak_backend_table *table = r->ring->table;
    p.out = into.out, p.lse = into.mass, p.keeps_mass = true;
    int64_t bytes = table->plan_attention(r->call.device, &p).workspace_bytes;
    void *scratch = NULL;
    ak_call call = r->call;
    if (bytes) AK_TRY(table->allocate(&call, (size_t)bytes + AK_WORKSPACE_ALIGNMENT, AK_SCRATCH, &scratch));
    call.workspace = scratch ? ak_aligned(scratch) : NULL;
    ak_status status = table->attention(&call, &p);
    if (scratch) table->release(&call, scratch, AK_SCRATCH);
    return status;
}

static ak_status merge(run *r, const ak_attention *shape, int count, const result *parts, result into, bool ends) {
    ak_merge m = {count,    shape->batch, shape->queries.tokens, shape->q_heads,     shape->value_size,
                  into.out, into.mass,    .given_mass = true,    .keeps_mass = !ends};
    for (int n = 0; n < count; n++) m.outs[n] = parts[n].out, m.lses[n] = parts[n].mass;
    return r->ring->table->merge(&r->call, &m);
}

static result rows_of(result whole, ak_block block) {
    return (result){ak_rows_from(whole.out, block.b, block.q_row), ak_rows_from(whole.mass, block.b, block.q_row)};
}

static ak_status add_block(void *opaque, ak_block block) {
    run *r = opaque;
    ak_attention p = ak_block_problem(r->ring, &r->keys, block);
    p.sinks = (ak_table){0};
    result parts[] = {rows_of(r->running, block), rows_of(r->part, block)};
    AK_TRY(attend(r, p, parts[1]));
    return merge(r, &p, 2, parts, parts[0], false);
}

// Attention over no keys gives zeros, and the sinks to the rows within each sequence's length.
static ak_status begin(run *r, bool with_sinks) {
    const ak_ring *ring = r->ring;
    ak_attention p = ring->problem, rows = p;
    p.queries = (ak_side){p.queries.tokens, .tokens = p.queries.tokens}, p.keys = (ak_side){0};
    p.bias = p.mask = (ak_pairs){0}, p.key_limits = (ak_table){0};
    bool by_rows = rows.queries.lengths.data && with_sinks && p.sinks.data;
    if (by_rows || !with_sinks) p.sinks = (ak_table){0};
    AK_TRY(attend(r, p, r->running));
    const ak_span *spans = ring->shards[ring->transport.rank].q;
    p.sinks = rows.sinks, p.batch = 1;
    for (ak_block at = {0}; by_rows && at.b < rows.batch; at.b++, at.q_row = 0)
        for (int n = 0; n < AK_MAX_SPANS; at.q_row += spans[n++].length) {
            p.queries.max_length = p.queries.tokens =
                ak_min(spans[n].length, ak_int_at(&rows.queries.lengths, 0, at.b, 0) - spans[n].start);
            if (p.queries.tokens > 0) AK_TRY(attend(r, p, rows_of(r->running, at)));
        }
    return AK_OK;
}

static void progress(void *opaque) {
    run *r = opaque;
    if (!r->trouble) r->trouble = r->ring->transport.progress(r->ring->transport.user);
}

static void add_shard(run *r, int32_t owner) {
    if (!r->status) r->status = ak_for_each_block(r->ring, r->ring->transport.rank, owner, add_block, r);
}

// Adds the keys in hand, of `owner` if that is not negative, while the messages travel.
static void exchange(run *r, const char *send, int64_t send_bytes, char *receive, int64_t receive_bytes,
                     int32_t owner) {
    const ak_transport *t = &r->ring->transport;
    bool talks = send_bytes || receive_bytes;
    if (talks)
        r->trouble = t->start(t->user, send, (uint64_t)send_bytes, receive, (uint64_t)receive_bytes, r->call.stream);
    if (talks && r->trouble) return;
    r->call.progress = talks && t->progress ? progress : NULL;
    if (owner >= 0) add_shard(r, owner);
    r->call.progress = NULL;
    const char *trouble = talks ? t->finish(t->user, r->call.stream) : NULL;
    if (!r->trouble) r->trouble = trouble;
}

static void pass_keys(run *r) {
    const ak_ring *ring = r->ring;
    int32_t rank = ring->transport.rank, size = ring->transport.size;
    int64_t room = parcel_room(ring);
    char *parcels = r->call.workspace + 2 * result_bytes(ring);
    ak_packing contents[CONTENTS];
    int32_t hops = ak_hops_of(ring, rank);
    int64_t bytes = lay_out(ring, rank, parcels, contents);
    for (int n = 0; n < CONTENTS && hops && !r->status; n++) r->status = ring->table->repack(&r->call, &contents[n]);
    for (int32_t step = 0; step < size && !r->trouble; step++) {
        int32_t owner = (rank - step + size) % size, next = (owner - 1 + size) % size,
                next_hops = ak_hops_of(ring, next);
        char *in_hand = parcels + step % 2 * room, *coming = parcels + (step + 1) % 2 * room;
        int64_t next_bytes = lay_out(ring, next, coming, contents);
        exchange(r, in_hand, step < hops ? bytes : 0, coming, step < next_hops ? next_bytes : 0, owner);
        r->keys = keys_in(contents), hops = next_hops, bytes = next_bytes;
    }
}

// Every rank merges all results in the same order, and so gets the same bits.
static void pass_results(run *r) {
    int32_t rank = r->ring->transport.rank, size = r->ring->transport.size;
    int64_t bytes = result_bytes(r->ring);
    add_shard(r, rank);
    for (int32_t step = 0; step < size - 1 && !r->trouble; step++)
        exchange(r, result_at(r, 1 + (rank - step + size) % size).out.data, bytes,
                 result_at(r, 1 + (rank - step - 1 + size) % size).out.data, bytes, -1);
    r->running = result_at(r, 1);
    for (int32_t n = 1; n < size && !r->status && !r->trouble && bytes; n++)
        r->status = merge(r, &r->ring->problem, 2, (result[]){r->running, result_at(r, 1 + n)}, r->running, false);
}

ak_status ak_run_ring(const ak_ring *ring, const ak_call *call, bool *fatal) {
    const ak_attention *p = &ring->problem;
    int32_t own = ring->shared_queries ? ring->transport.rank : 0;
    run r = {ring, *call, .keys = {p->k, p->v, p->keys}};
    r.call.ring = &r, r.part = result_at(&r, 0), r.running = result_at(&r, 1 + own);
    if (p->queries.tokens) r.status = begin(&r, !own);
    (ring->shared_queries ? pass_results : pass_keys)(&r);
    *fatal = r.trouble;
    if (*fatal) return AK_FAIL(call->error, AK_DEVICE_FAILURE, "the transport failed: %.250s", r.trouble);
    return r.status || !p->queries.tokens ? r.status : merge(&r, p, 1, &r.running, (result){p->out, p->lse}, true);
}
