// Finds what form a row of ggml's mask has, or a list of kv_rows.
#pragma once

#include <ggml.h>

#include <cstdint>

constexpr int32_t NO_KEY_LIMIT = -1;

// n if the row is n zeros and then -inf to its end, as in a causal mask. Otherwise NO_KEY_LIMIT.
int32_t key_limit_of(const ggml_fp16_t *mask_row, int32_t keys);

// The share of keys that the row shows, within the blocks of keys of which it shows any.
double density_of_visible_blocks(const ggml_fp16_t *mask_row, int32_t keys);

// The length of a list of rows without the negative entries that pad its end.
int32_t unpadded_length(const int32_t *rows, int32_t length);

bool are_consecutive(const int32_t *rows, int32_t length);
