#include "visibility.h"

#include <cstring>

namespace {

constexpr ggml_fp16_t F16_ZERO = 0;
constexpr ggml_fp16_t F16_MINUS_INFINITY = 0xfc00;

// Comparing the run with itself, one entry on, gets the C library's widest vectors.
bool is_run_of(ggml_fp16_t value, const ggml_fp16_t *run, int32_t length) {
    return length == 0 || (run[0] == value && std::memcmp(run, run + 1, (length - 1) * sizeof *run) == 0);
}

} // namespace

int32_t key_limit_of(const ggml_fp16_t *mask_row, int32_t keys) {
    // Bisection finds the only limit that the row could have.
    int32_t limit = 0;
    int32_t end = keys;
    while (limit < end) {
        const int32_t middle = limit + (end - limit) / 2;
        if (mask_row[middle] == F16_ZERO)
            limit = middle + 1;
        else
            end = middle;
    }
    const bool fits =
        is_run_of(F16_ZERO, mask_row, limit) && is_run_of(F16_MINUS_INFINITY, mask_row + limit, keys - limit);
    return fits ? limit : NO_KEY_LIMIT;
}

int32_t unpadded_length(const int32_t *rows, int32_t length) {
    while (length > 0 && rows[length - 1] < 0) length--;
    return length;
}

bool are_consecutive(const int32_t *rows, int32_t length) {
    uint32_t differences = 0; // without an early exit, the loop vectorises
    for (int32_t j = 0; j < length; j++) differences |= static_cast<uint32_t>(rows[j]) - rows[0] - j;
    return differences == 0;
}
