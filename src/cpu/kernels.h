// What the drivers need of an ISA's kernels.
#pragma once

#include "core/backward.h"
#include "core/merge.h"
#include "core/sparsity.h"
#include "core/ssd.h"

// Some query rows of some KV heads, against some keys. Row r of a KV head is token r / group of query head
// kv_head * group + r % group.
typedef struct ak_attention_task {
    const ak_attention *problem;
    ak_sequence sequence;
    int32_t kv_head, kv_heads;
    int32_t rows;
    int64_t first_row;
    ak_range keys;
    float *partials; // [token][query head] where other tasks have the other keys, or NULL
} ak_attention_task;

AK_INLINE float *ak_partial_row(const ak_attention *p, float *partials, int32_t token, int32_t head) {
    return partials + ((int64_t)token * p->q_heads + head) * ak_partial_floats(p->value_size);
}

typedef struct ak_cpu_kernel {
    const char *name;
    int32_t tile_rows; // a task starts at a multiple of it
    int32_t most_rows, most_heads;
    int64_t (*scratch_bytes)(const ak_attention *problem, int32_t rows, int32_t heads);
    void (*run)(const ak_attention_task *task, char *scratch);
} ak_cpu_kernel;

// Adds to the gradients' f32 sums what some rows of one KV head give over every `parts`-th block of keys.
typedef struct ak_backward_task {
    ak_attention_task rows;
    const ak_backward *problem;
    ak_rows terms, dq, dk, dv;
    int32_t parts, key_part;
} ak_backward_task;

typedef struct ak_backward_kernel {
    const char *name;
    int32_t block_keys;
    int64_t (*scratch_bytes)(const ak_attention *problem, int32_t rows);
    void (*run)(const ak_backward_task *task, char *scratch);
} ak_backward_kernel;

// A run of chunks, for some of a group's panels. A panel is up to `panel_width` channels of one head.
typedef struct ak_scan_task {
    const ak_ssd *problem;
    int32_t chunk, group, panels;
    int64_t first_panel;
} ak_scan_task;

typedef struct ak_ssd_kernel {
    const char *name;
    int32_t panel_width;
    int64_t (*scratch_bytes)(const ak_ssd *problem, int64_t panels);
    void (*scan)(const ak_scan_task *task, char *scratch);
    void (*step)(const void *problem, int64_t first, int64_t end); // counts heads over all sequences
} ak_ssd_kernel;

// Rows of any type, to and from floats.
typedef struct ak_row_kernels {
    void (*add)(float *sums, float factor, int32_t type, const char *row, int count);
    void (*write)(int32_t type, char *row, const float *from, int count, float factor);
    float (*dot)(int32_t a_type, const char *a, int32_t b_type, const char *b, int count);
} ak_row_kernels;

typedef struct ak_cpu_isa {
    const char *name;
    const ak_cpu_kernel *prefill, *decode;
    const ak_backward_kernel *backward;
    const ak_ssd_kernel *ssd;
    ak_row_kernels rows;
} ak_cpu_isa;

extern const ak_cpu_isa ak_isa_portable, ak_isa_avx2, ak_isa_avx512;
