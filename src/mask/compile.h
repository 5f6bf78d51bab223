// Turns trees of mask pieces into runs of cells, head by head.
#pragma once

#include "mask/algebra.h"

typedef struct ak_list {
    void *items;
    int64_t count, room;
} ak_list;

// Start from zeros and the two lengths. The first three lists are those of ak_splash.
typedef struct ak_compiled_mask {
    int32_t q_length, kv_length, heads;
    ak_list row_starts, runs, tiles;
    ak_list buckets; // a hash table of the tiles
    double visible;  // pairs
} ak_compiled_mask;

ak_status ak_compile_head(ak_compiled_mask *mask, const ak_mask_node *root, ak_error *error);
void ak_free_compiled(ak_compiled_mask *mask);

// The lists in host memory.
ak_splash ak_view_compiled(const ak_compiled_mask *mask);
// The pairs that are visible in a rectangle.
int64_t ak_count_visible(const ak_splash *mask, ak_rectangle r);
