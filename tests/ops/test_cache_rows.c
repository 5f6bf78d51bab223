// Decode over caches of every pair of types, whose rows have every kind of padding and alignment.
// With the arguments STEP and FIRST, it takes every STEP-th case from FIRST on.
// Runs on: every ISA and GPU.
#include "harness/fixture.h"

enum {
    CHUNK_BYTES = 16,   // of a GPU's asynchronous copy
    TMA_CAPACITY = 2048 // two sequences with room for so many keys are loaded by TMA on Hopper, if K is quantised
};

static int case_step;
static int first_case;

typedef struct padding {
    int before;         // the bytes from a 16-byte boundary to the first row
    int after_row;      // likewise between rows
    bool aligns_tokens; // more follows a token's last head, up to a multiple of 16 bytes
} padding;

static const padding paddings[] = {
    {0, 0, false}, {0, 4, false}, {0, 8, false},  {0, 16, false}, {0, 4, true},
    {0, 8, true},  {8, 0, false}, {12, 0, false}, {2, 2, false},
};

static int64_t whole_chunks(int64_t bytes) { return (bytes + CHUNK_BYTES - 1) / CHUNK_BYTES * CHUNK_BYTES; }

// A copy of a cache [outer, tokens, heads, size], with NaN between its rows.
static ak_tensor padded(ak_tensor dense, padding pad) {
    int64_t row_bytes = bytes_of((ak_type)dense.type, row_size(&dense));
    ak_tensor t = dense;
    t.stride[2] = row_bytes + pad.after_row;
    t.stride[1] = t.stride[2] * t.shape[2];
    if (pad.aligns_tokens) t.stride[1] = whole_chunks(t.stride[1]);
    t.stride[0] = whole_chunks(t.stride[1] * t.shape[1]);
    int64_t last_row = 0;
    for (int axis = 0; axis < 3; axis++) last_row += (t.shape[axis] - 1) * t.stride[axis];
    t.data = arena_bytes(&memory, whole_chunks(pad.before + last_row + row_bytes)) + pad.before;

    for (int64_t row = 0; row < t.shape[0] * t.shape[1]; row++) {
        int64_t outer = row / t.shape[1];
        int64_t token = row % t.shape[1];
        for (int head = 0; head < head_count(&t); head++) {
            memcpy(address_of(&t, outer, token, head, 0), address_of(&dense, outer, token, head, 0), (size_t)row_bytes);
        }
    }
    return t;
}

enum padded_tensors { PADS_K = 1, PADS_V = 2, PADS_BOTH = PADS_K | PADS_V };

static void check(scenario s, padding pad, enum padded_tensors which, int seed) {
    ak_attention_args a = make_call(&memory, s, (uint64_t)seed);
    if (s.features & V_IN_K) {
        a.k = padded(a.k, pad);
        a.v = a.k;
        a.v.shape[3] = s.value_size;
    } else {
        if (which & PADS_K) a.k = padded(a.k, pad);
        if (which & PADS_V) a.v = padded(a.v, pad);
    }
    attend(&a);
    double error = worst_error(&memory, &a);
    if (!(error <= 1)) {
        fail_msg("case %d on %s: %g times the allowed error (%s/%s D%d, room for %d keys, pages of %d, rows %d and %d "
                 "bytes apart, %d past a boundary)",
                 seed, kernel_for(&a), error, type_name(s.k_type), type_name(s.v_type), s.head_size, s.kv_length,
                 s.page_size, (int)a.k.stride[2], (int)a.v.stride[2], pad.before);
    }
    arena_free(&memory);
}

static const ak_type cache_types[] = {AK_F16, AK_BF16, AK_FP8_E4M3, AK_Q8_0, AK_Q4_0};
// A GPU reads these value by value, however their rows lie, so together they count as one more choice.
static const ak_type rarer_types[] = {AK_Q4_1, AK_Q5_0, AK_Q5_1, AK_IQ4_NL};
static const int head_sizes[] = {64, 96, 128, 192, 256, 576};
static const int page_sizes[] = {0, 16};

// Takes the next digit of a case's number, which counts through `choices` values.
static size_t next_digit(size_t *number, size_t choices) {
    size_t digit = *number % choices;
    *number /= choices;
    return digit;
}

static ak_type next_type(size_t *number, rng *r) {
    size_t digit = next_digit(number, COUNT(cache_types) + 1);
    return digit < COUNT(cache_types) ? cache_types[digit] : rarer_types[random_int(r, 0, COUNT(rarer_types) - 1)];
}

// The lengths give whole subtiles of 16 keys and a partial one, in more than one KV tile.
static void every_type_size_and_padding(void **state) {
    const int kv_lengths[] = {83, 16};
    for (int n = first_case;; n += case_step) {
        size_t number = (size_t)n;
        rng r = {(uint64_t)n};
        padding pad = paddings[next_digit(&number, COUNT(paddings))];
        scenario s = {.batch = 2, .q_length = 1, .q_heads = 4, .kv_heads = 2, .features = KV_LENGTHS};
        s.kv_lengths = kv_lengths;
        s.head_size = head_sizes[next_digit(&number, COUNT(head_sizes))];
        s.k_type = next_type(&number, &r);
        s.v_type = next_type(&number, &r);
        s.page_size = page_sizes[next_digit(&number, COUNT(page_sizes))];
        bool is_long = next_digit(&number, 2);
        if (number > 0) break;
        if (is_long && s.k_type != AK_Q8_0 && s.k_type != AK_Q4_0) continue;

        s.kv_length = is_long ? TMA_CAPACITY : kv_lengths[0];
        s.type = s.k_type == AK_BF16 || s.v_type == AK_BF16 ? AK_BF16 : AK_F16;
        if (s.head_size == 576) { // MLA's
            s.value_size = 512;
            if (s.k_type == s.v_type) s.features |= V_IN_K;
        }
        check(s, pad, (enum padded_tensors)PICK(&r, PADS_K, PADS_V, PADS_BOTH, PADS_BOTH), n);
    }
}

// 256 channels of q4_0 or q8_0 are whole chunks, so their place in smem has no room for a misaligned row. The keys fill
// every stage of the pipeline, whose last row ends where smem does.
static void misaligned_rows_of_whole_chunks(void **state) {
    if (first_case > 0) return;
    for (ak_type v_type = AK_Q8_0; v_type <= AK_Q4_0; v_type++) {
        scenario s = {.q_length = 1,
                      .kv_length = is_emulated() ? 1000 : 14532,
                      .q_heads = 48,
                      .kv_heads = 3,
                      .head_size = 256,
                      .type = AK_F16,
                      .k_type = AK_FP8_E4M3,
                      .v_type = v_type};
        check(s, (padding){.after_row = 4}, PADS_V, 1);
    }
}

int main(int argc, char **argv) {
    enum { SAMPLING_STEP = 19 }; // shares no factor with the number of any choice
    open_test_context();
    case_step = int_argument(argc, argv, 1, on_gpu() && !is_emulated() ? 1 : SAMPLING_STEP);
    first_case = int_argument(argc, argv, 2, 0);
    const struct CMUnitTest tests[] = {TEST(misaligned_rows_of_whole_chunks), TEST(every_type_size_and_padding)};
    return cmocka_run_group_tests(tests, NULL, close_test_context);
}
