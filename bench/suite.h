#pragma once

#include "harness/scenario.h"

// The standard cases of a back end. The list ends with a case that has no name.
const scenario *suite_for(ak_backend backend);

// Decode is bound by memory, and is rated in bytes.
static inline bool is_decode(const scenario *s) { return s->q_length <= 8; }

// The keys that a query sees, or 0.
static inline int window_of(const scenario *s) { return s->features & LEFT ? s->window_left + 1 : s->splash_window; }

// 2 * (D + Dv) for each visible pair and head.
double count_flops(const scenario *s);
// Of the visible keys and their values, read once.
double count_bytes(const scenario *s);
