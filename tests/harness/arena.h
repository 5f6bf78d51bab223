// Tensors on the host, between guard pages, with twins on the context's device.
#pragma once

#include "numbers.h"

typedef struct buffer {
    char *host, *device, *mapping;
    int64_t bytes, mapped;
    int64_t piece, step; // only `piece` bytes at every `step` are used
} buffer;

typedef struct arena {
    const ak_context *context;
    bool guard_front; // buffers touch the guard page before them, not the one after
    int count;
    buffer buffers[128];
    int struct_count, mask_count;
    void *structs[64];
    ak_splash_mask *masks[4];
} arena;

#define SHAPE(...) (int32_t)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)), ((int64_t[]){__VA_ARGS__})

// Memory comes filled with 0xFF bytes, which are NaN in every float type. Failures here end the program.
char *arena_bytes(arena *a, int64_t bytes);
char *arena_pieces(arena *a, int count, int64_t step, int64_t piece);
ak_tensor arena_tensor(arena *a, ak_type type, int32_t rank, const int64_t *shape);
// The same view of a copy of its buffer.
ak_tensor arena_copy(arena *a, ak_tensor t);
// Zeros that stay on the host.
void *arena_struct(arena *a, size_t bytes);
void arena_free(arena *a);

const buffer *buffer_of(const arena *a, const void *host);
void arena_upload(const arena *a);
void arena_download(const arena *a);
void *device_pointer(const arena *a, void *host);
// Whether the tensor's whole buffer is as it came.
bool is_wiped(const arena *a, const ak_tensor *t);
// The same, but a byte may also equal that of `copy`.
bool is_wiped_or_kept(const arena *a, const ak_tensor *t, const ak_tensor *copy);
uint64_t buffer_checksum(const buffer *b);

void point_at_twins(const arena *a, ak_tensor *const *tensors);
#define TO_DEVICE(a, ...) point_at_twins(a, (ak_tensor *[]){__VA_ARGS__, NULL})
// The same arguments, pointing at the twins.
ak_attention_args on_device(const arena *a, ak_attention_args args);
// Uploads, calls and downloads.
ak_status after_download(const arena *a, ak_status status);
#define ON_DEVICE(a, call) (arena_upload(a), after_download(a, call))
ak_status arena_attention(const arena *a, const ak_attention_args *args);

// The address of an element or row. Axes of extent 1 broadcast, and indices past the rank are ignored.
char *address_of(const ak_tensor *t, int64_t i0, int64_t i1, int64_t i2, int64_t i3);
double value_at(const ak_tensor *t, int64_t i0, int64_t i1, int64_t i2, int64_t i3);

// Ends the program with the library's message unless the status is AK_OK.
void must(ak_status status);
