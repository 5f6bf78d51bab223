#include "arena.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static void die(const char *message) {
    fprintf(stderr, "error: %s\n", message);
    exit(1);
}

void must(ak_status status) {
    if (status != AK_OK) die(ak_last_error());
}

static bool has_twins(const arena *a) { return ak_context_backend(a->context) != AK_BACKEND_CPU; }

char *arena_pieces(arena *a, int count, int64_t step, int64_t piece) {
    if (a->count == sizeof a->buffers / sizeof *a->buffers) die("too many buffers in one arena");
    int64_t page = sysconf(_SC_PAGESIZE), bytes = (count - 1) * step + piece, room = (bytes + page - 1) / page * page;
    buffer *b = &a->buffers[a->count++];
    *b = (buffer){.bytes = bytes, .mapped = room + 2 * page, .piece = piece, .step = step};
    b->mapping = mmap(NULL, (size_t)b->mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (b->mapping == MAP_FAILED || mprotect(b->mapping + page, (size_t)room, PROT_READ | PROT_WRITE))
        die("out of host memory");
    b->host = b->device = b->mapping + page + (a->guard_front ? 0 : room - bytes);
    for (int i = 0; i < count; i++) memset(b->host + i * step, 0xff, (size_t)piece);
    if (has_twins(a)) must(ak_allocate(a->context, (uint64_t)bytes, (void **)&b->device));
    return b->host;
}

char *arena_bytes(arena *a, int64_t bytes) { return arena_pieces(a, 1, bytes, bytes); }

ak_tensor arena_tensor(arena *a, ak_type type, int32_t rank, const int64_t *shape) {
    ak_tensor t = ak_dense_tensor(NULL, type, rank, shape);
    int64_t count = 1;
    for (int axis = 0; axis < rank; axis++) count *= shape[axis];
    t.data = arena_bytes(a, bytes_of(type, count));
    return t;
}

ak_tensor arena_copy(arena *a, ak_tensor t) {
    const buffer *b = t.data ? buffer_of(a, t.data) : NULL;
    if (!b || !b->bytes) return t;
    char *copy = arena_pieces(a, (int)((b->bytes - b->piece) / b->step + 1), b->step, b->piece);
    for (int64_t at = 0; at < b->bytes; at += b->step) memcpy(copy + at, b->host + at, (size_t)b->piece);
    t.data = copy + ((char *)t.data - b->host);
    return t;
}

void *arena_struct(arena *a, size_t bytes) {
    if (a->struct_count == sizeof a->structs / sizeof *a->structs) die("too many structs in one arena");
    return a->structs[a->struct_count++] = calloc(1, bytes);
}

void arena_free(arena *a) {
    while (a->struct_count) free(a->structs[--a->struct_count]);
    while (a->mask_count) ak_splash_mask_destroy(a->masks[--a->mask_count]);
    for (const buffer *b = a->buffers; b < a->buffers + a->count; b++) {
        if (has_twins(a)) ak_free(a->context, b->device);
        munmap(b->mapping, (size_t)b->mapped);
    }
    a->count = 0;
}

const buffer *buffer_of(const arena *a, const void *host) {
    for (const buffer *b = a->buffers; b < a->buffers + a->count; b++)
        if ((uintptr_t)host - (uintptr_t)b->host <= (uintptr_t)b->bytes) return b;
    return NULL;
}

static void transfer(const arena *a, bool upload) {
    for (const buffer *b = a->buffers; has_twins(a) && b < a->buffers + a->count; b++)
        for (int64_t at = 0; at < b->bytes; at += b->step)
            must(ak_copy(a->context, (upload ? b->device : b->host) + at, (upload ? b->host : b->device) + at,
                         (uint64_t)b->piece, NULL));
}

void arena_upload(const arena *a) { transfer(a, true); }
void arena_download(const arena *a) { transfer(a, false); }

void *device_pointer(const arena *a, void *host) {
    const buffer *b = buffer_of(a, host);
    return b ? b->device + ((char *)host - b->host) : host;
}

bool is_wiped_or_kept(const arena *a, const ak_tensor *t, const ak_tensor *copy) {
    const buffer *b = t->data ? buffer_of(a, t->data) : NULL, *kept = copy ? buffer_of(a, copy->data) : NULL;
    for (int64_t at = 0; b && at < b->bytes; at += b->step)
        for (int64_t i = at; i < at + b->piece; i++)
            if ((unsigned char)b->host[i] != 0xff && (!kept || b->host[i] != kept->host[i])) return false;
    return true;
}

bool is_wiped(const arena *a, const ak_tensor *t) { return is_wiped_or_kept(a, t, NULL); }

uint64_t buffer_checksum(const buffer *b) {
    uint64_t sum = 0;
    for (int64_t at = 0; at < b->bytes; at += b->step)
        for (uint32_t i = 0; i < b->piece; i++) sum += (uint64_t)(unsigned char)b->host[at + i] * (2 * i + 1);
    return sum;
}

void point_at_twins(const arena *a, ak_tensor *const *tensors) {
    for (; *tensors; tensors++) (*tensors)->data = device_pointer(a, (*tensors)->data);
}

ak_attention_args on_device(const arena *a, ak_attention_args x) {
    TO_DEVICE(a, &x.q, &x.k, &x.v, &x.out, &x.lse, &x.cu_seqlens_q, &x.cu_seqlens_k, &x.page_table, &x.q_lengths,
              &x.kv_lengths, &x.bias, &x.bias_scale, &x.alibi_slopes, &x.sinks, &x.k_scale, &x.v_scale, &x.q_positions,
              &x.kv_positions, &x.q_segment_ids, &x.kv_segment_ids, &x.q_valid, &x.kv_valid, &x.key_limits, &x.mask,
              &x.seed_offset);
    if (x.gradients) {
        ak_gradient_args *twin = memcpy((ak_gradient_args *)x.gradients + 1, x.gradients, sizeof *twin);
        TO_DEVICE(a, &twin->dout, &twin->dlse, &twin->dq, &twin->dk, &twin->dv, &twin->dsinks, &twin->dbias);
        x.gradients = twin;
    }
    if (x.layout) {
        ak_layout_args *twin = memcpy((ak_layout_args *)x.layout + 1, x.layout, sizeof *twin);
        TO_DEVICE(a, &twin->blocks, &twin->counts, &twin->indices);
        x.layout = twin;
    }
    x.workspace = device_pointer(a, x.workspace);
    return x;
}

ak_status after_download(const arena *a, ak_status status) {
    arena_download(a);
    return status;
}

ak_status arena_attention(const arena *a, const ak_attention_args *args) {
    ak_attention_args twin = on_device(a, *args);
    return ON_DEVICE(a, (args->gradients ? ak_attention_backward : ak_flash_attention)(a->context, &twin));
}

char *address_of(const ak_tensor *t, int64_t i0, int64_t i1, int64_t i2, int64_t i3) {
    int64_t index[] = {i0, i1, i2, i3};
    char *address = t->data;
    for (int axis = 0; axis < t->rank && axis < AK_MAX_RANK; axis++)
        address += t->shape[axis] > 1 ? index[axis] * t->stride[axis] : 0;
    return address;
}

double value_at(const ak_tensor *t, int64_t i0, int64_t i1, int64_t i2, int64_t i3) {
    double x;
    decode_row((ak_type)t->type, address_of(t, i0, i1, i2, i3), 1, &x);
    return x;
}
