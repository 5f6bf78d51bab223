// Splash masks and layouts for scenarios, and what they show, element by element.
#pragma once

#include "scenario.h"

// Compiles the pieces for the arena, which destroys the mask. The pieces must last as long.
const ak_splash_mask *arena_splash(arena *a, int q_length, int kv_length, int heads,
                                   const ak_mask_piece *const *pieces);
// The arena keeps a twin of the struct for on_device.
ak_layout_args *arena_layout(arena *a, int q_block, int kv_block);

void make_sparsity(arena *a, const scenario *s, rng *random, ak_attention_args *args);
// Of a scenario's random layout.
bool block_is_shown(const scenario *s, int plane, int row, int column);

bool piece_shows(const ak_mask_piece *piece, int head, int i, int j);
bool sparsity_allows(const ak_attention_args *args, int b, int head, int i, int j);
