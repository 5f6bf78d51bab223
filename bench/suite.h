#pragma once

#include "harness/scenario.h"

// The standard cases of a back end. The list ends with a case that has no name.
const scenario *suite_for(ak_backend backend);

// Decode is bound by memory, and is rated in bytes.
static inline bool is_decode(const scenario *s) { return s->q_length <= 8; }

// 2 * (D + Dv) for each visible pair and head.
double count_flops(const scenario *s);
// Of the visible keys and their values, read once.
double count_bytes(const scenario *s);
