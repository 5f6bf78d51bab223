// Number formats and random data, written apart from the library's so that the two check each other.
#pragma once

#include <attnkit/attnkit.h>
#include <stdbool.h>
#include <stddef.h>

const char *type_name(ak_type type);
// The bytes of `count` values, or of the blocks that hold them.
int64_t bytes_of(ak_type type, int64_t count);

void decode_row(ak_type type, const void *row, int count, double *values);
double dot(const double *a, const double *b, int count);
// Rounds to the nearest value of f32, f16, bf16, fp8, i32 or bool.
void encode(ak_type type, void *to, double x);

// Whether a cache's row holds the given values over `scale`, as nearly as its type can.
bool is_rounded(ak_type type, const void *row, ak_type cache_type, const void *cache_row, int count, double scale);

typedef struct rng {
    uint64_t state;
} rng;

uint64_t random_bits(rng *r);
// From `low` to `high`, inclusive.
int random_int(rng *r, int low, int high);
bool random_chance(rng *r, int percent);
// Normal values of deviation 1; quantised blocks get uniform codes under a scale that gives about the same.
void fill_random(rng *r, ak_type type, void *row, int count);
