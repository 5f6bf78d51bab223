#pragma once

#include "case.h"

enum { MOST_CASES = 128 };

// Fills in the standard cases of a back end, and returns how many there are.
int list_suite(ak_backend backend, bench_case *cases);
