// A scenario is a short description of an attention call, from which random tensors are made.
#pragma once

#include "reference.h"

// Random tests draw these by bit number, so a new feature goes at the end.
enum feature {
    CAUSAL = 1 << 0,
    ALIGN_START = 1 << 1,
    LEFT = 1 << 2,     // window_left counts, even when 0
    RIGHT = 1 << 3,    // and so does window_right
    PACKED_Q = 1 << 4, // a varlen batch, with random lengths
    PACKED_K = 1 << 5,
    PACKED = PACKED_Q | PACKED_K,
    Q_LENGTHS = 1 << 6, // a padded batch, with random lengths
    KV_LENGTHS = 1 << 7,
    HEAD_MAJOR = 1 << 8, // memory is [batch][head][token], and a bias or mask is transposed
    MISALIGNED = 1 << 9, // a gap of 2 or 4 bytes precedes each row
    V_IN_K = 1 << 10,    // V is the start of each row of K, as in MLA
    F32_OUT = 1 << 11,
    LSE = 1 << 12,
    BIAS = 1 << 13,        // of a random type and broadcast, with patches of -inf and of 0
    CAUSAL_BIAS = 1 << 14, // causality as an f16 bias of 0 and -inf
    BIAS_SCALE = 1 << 15,
    MASK = 1 << 16,
    ALIBI = 1 << 17,
    SINKS = 1 << 18,
    SEGMENTS = 1 << 19,
    Q_VALID = 1 << 20,
    KV_VALID = 1 << 21,
    KEY_LIMITS = 1 << 22,
    Q_POSITIONS = 1 << 23,
    KV_POSITIONS = 1 << 24,
    KV_SCALES = 1 << 25,    // given once, by head or by sequence; an fp8 q gets one too
    WORKSPACE = 1 << 26,    // the caller brings it
    INVARIANT = 1 << 27,    // batch_invariant
    SPLASH = 1 << 28,       // a splash mask from a random tree of pieces
    LISTED = 1 << 29,       // a block layout comes as counts and indices
    BY_REMAINDER = 1 << 30, // the batch and head axes of a bias or mask are any divisors
    FEATURE_COUNT = 31,
};

enum layout_heads { FOR_EACH_HEAD, SHARED_BY_GROUP, SHARED_BY_ALL };

// A bias of normal values in the queries' type, as models have: [1, H, Sq, Sk] or [B, 1, 1, Sk]. It gets no gradient.
enum model_bias { NO_MODEL_BIAS, BIAS_BY_HEAD, BIAS_BY_KEY };

// Mixed lists, one for each KV head or one for all, have repeats and entries out of range. Those of a model are as
// top-k gives them: one for all heads, of distinct keys in a random order, and then -1 if the keys run out.
enum key_lists { MIXED_BY_HEAD, MIXED_FOR_ALL, MODEL_LISTS };

// Zero takes the default: one sequence, one head, the query side's value for the key side, or else the library's.
typedef struct scenario {
    const char *name;
    int batch, q_length, kv_length, q_heads, kv_heads, head_size, value_size;
    unsigned features;
    ak_type type, k_type, v_type, compute_type;
    int window_left, window_right, causal_block, chunk, q_offset, page_size;
    float scale, softcap;
    const int *q_lengths;  // in place of random ones
    const int *kv_lengths; // likewise
    int hidden_percent;    // of the pages, which become -1
    int splash_window;     // a causal window of this many keys, as a splash mask
    int global_keys;       // the first keys, which that mask shows as well
    int scattered_keys;    // each query sees so many random keys, by an f16 bias of 0 and -inf, or with MASK by a mask
    int listed_keys;       // the length of each query's key_indices
    enum key_lists key_lists;
    int document; // segments of this length
    int q_block, kv_block;
    int block_percent;    // with the two above, a random block layout that includes the diagonal
    bool clusters_blocks; // that share of the blocks lies at the end of the keys, and is not random
    // In place of that layout, lists of so many blocks: the diagonal, and the others just before it or, for
    // block_percent of them, anywhere.
    int blocks_per_row;
    enum layout_heads layout_heads;
    enum model_bias model_bias;
    float dropout;
    bool backward;     // the call has gradients
    bool reproducible; // whose bits may not vary between runs
} scenario;

// The fields that the tables of cases give as columns.
#define CASE_COLUMNS(title, b, sq, sk, hq, hkv, d)                                                                     \
    .name = (title), .batch = (b), .q_length = (sq), .kv_length = (sk), .q_heads = (hq), .kv_heads = (hkv),            \
    .head_size = (d)

scenario with_defaults(scenario s);
ak_type out_type_of(const scenario *s);

// Whatever the call may not depend on is NaN, and freed pages have bad ids.
ak_attention_args make_call(arena *a, scenario s, uint64_t seed);
