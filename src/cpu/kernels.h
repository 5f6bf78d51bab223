// What the drivers need of an ISA's kernels.
#pragma once

#include "core/attention.h"

// Some query rows of one KV head. Row r is token r / group of query head kv_head * group + r % group.
typedef struct ak_attention_task {
    const ak_attention *problem;
    ak_sequence sequence;
    int32_t kv_head;
    int32_t rows;
    int64_t first_row;
} ak_attention_task;

typedef struct ak_cpu_kernel {
    const char *name;
    int32_t tile_rows; // a task starts at a multiple of it
    int64_t (*scratch_bytes)(const ak_attention *problem, int32_t rows);
    void (*run)(const ak_attention_task *task, char *scratch);
} ak_cpu_kernel;

extern const ak_cpu_kernel ak_prefill_portable, ak_prefill_avx2, ak_prefill_avx512;

typedef struct ak_cpu_isa {
    const char *name;
    bool (*available)(void);
    const ak_cpu_kernel *prefill;
} ak_cpu_isa;
