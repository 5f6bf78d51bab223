#pragma once

#include "case.h"

enum { MOST_CASES = 128 };

// Fills in the standard cases of a back end, and returns how many there are.
// Sequences are `longer` times as long, or for a step as many. Cases with lengths of their own are then left out.
int list_suite(ak_backend backend, int longer, bench_case *cases);
