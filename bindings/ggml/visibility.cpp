#include "visibility.h"

#include <algorithm>
#include <cstring>

namespace {

constexpr ggml_fp16_t F16_ZERO = 0;
constexpr ggml_fp16_t F16_MINUS_INFINITY = 0xfc00;
constexpr int32_t BLOCK_KEYS = 128; // a prefill kernel skips no fewer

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

double density_of_visible_blocks(const ggml_fp16_t *mask_row, int32_t keys) {
    int64_t visible_keys = 0;
    int64_t keys_of_blocks = 0;
    for (int64_t first = 0; first < keys; first += BLOCK_KEYS) {
        const int64_t length = std::min<int64_t>(BLOCK_KEYS, keys - first);
        int32_t visible = 0;
        for (int64_t j = first; j < first + length; j++) visible += mask_row[j] != F16_MINUS_INFINITY;
        visible_keys += visible;
        if (visible) keys_of_blocks += length;
    }
    return keys_of_blocks ? static_cast<double>(visible_keys) / static_cast<double>(keys_of_blocks) : 1;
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
