// The standard attention cases for the CPU and for GPUs.
#include "attention.h"

#define CASE(title, t, b, sq, sk, hq, hkv, d, ...)                                                                     \
    {CASE_COLUMNS(title, b, sq, sk, hq, hkv, d), .type = (t), .features = __VA_ARGS__}

// llama.cpp's call has f32 queries, and multiplies in 16 bits.
#define LLAMA(cache) .k_type = (cache), .compute_type = AK_F16
#define INTEGERS(cache) .k_type = (cache), .compute_type = AK_INT8
// A random layout with this share of its blocks, and the diagonal.
#define BLOCKS(percent) .q_block = 128, .kv_block = 128, .block_percent = (percent)
// A case, and the same on a fraction of the tokens. With a fixed number of keys for each query, the time should fall as
// much.
#define GROWTH(name, t, tokens, fraction, h, d, ...)                                                                   \
    CASE(name, t, 1, tokens, tokens, h, h, d, __VA_ARGS__),                                                            \
        CASE(name "-part", t, 1, (tokens) / (fraction), (tokens) / (fraction), h, h, d, __VA_ARGS__)
#define FOUR_BLOCKS .q_block = 128, .kv_block = 128, .blocks_per_row = 4
// Each query has its own list of 2048 random keys, which its heads share.
#define TOP_K .listed_keys = 2048, .key_lists = MODEL_LISTS

// 63 sequences of 500 keys, and one of 100000. They average 2055, which is the length of decode-even.
#define SEVEN(x) x, x, x, x, x, x, x
static const int one_long[64] = {SEVEN(500), SEVEN(500), 100000, SEVEN(SEVEN(500))};

// Causal packed sequences of one length.
#define FOUR(...) __VA_ARGS__, __VA_ARGS__, __VA_ARGS__, __VA_ARGS__
static const int sixteens[] = {FOUR(FOUR(FOUR(FOUR(16))))};
static const int sixty_fours[] = {FOUR(FOUR(FOUR(FOUR(64))))};
#define EACH_OF(lengths) CAUSAL | PACKED, .q_lengths = (lengths), .kv_lengths = (lengths)

// An encoder's batch of sentences.
static const int sentences[] = {FOUR(FOUR(FOUR(11, 20, 29, 72)))};

#define HEAD_SIZE(d)                                                                                                   \
    CASE("prefill-d" #d, AK_F32, 1, 2048, 2048, 8, 8, d, CAUSAL),                                                      \
        CASE("prefill-d" #d "-bf16", AK_BF16, 1, 2048, 2048, 8, 8, d, CAUSAL),                                         \
        CASE("decode-d" #d, AK_F16, 1, 1, 8192, 32, 8, d, HEAD_MAJOR)

static const scenario cpu_suite[] = {
    // name, type, batch, q and kv length, q and kv heads, head size, features and other options
    CASE("prefill-2k", AK_F32, 1, 2048, 2048, 32, 8, 128, CAUSAL),
    CASE("prefill-2k-f16", AK_F16, 1, 2048, 2048, 32, 8, 128, CAUSAL),
    CASE("prefill-2k-bf16", AK_BF16, 1, 2048, 2048, 32, 8, 128, CAUSAL),
    CASE("prefill-encoder", AK_F32, 8, 512, 512, 12, 12, 64, 0),
    CASE("prefill-4k-full", AK_F32, 1, 4096, 4096, 8, 8, 128, 0),
    CASE("short-packed-16", AK_F32, 256, 16, 16, 32, 8, 128, EACH_OF(sixteens)),
    CASE("short-packed-64", AK_F32, 64, 64, 64, 32, 8, 128, EACH_OF(sixty_fours)),
    CASE("short-packed-16-bf16", AK_BF16, 256, 16, 16, 32, 8, 128, EACH_OF(sixteens)),
    CASE("short-packed-64-bf16", AK_BF16, 64, 64, 64, 32, 8, 128, EACH_OF(sixty_fours)),
    CASE("short-sentences-bf16", AK_BF16, 256, 72, 72, 12, 12, 64, PACKED, .q_lengths = sentences,
         .kv_lengths = sentences),
    HEAD_SIZE(72),
    HEAD_SIZE(96),
    HEAD_SIZE(128),
    HEAD_SIZE(160),
    CASE("prefill-one-head", AK_F32, 1, 16384, 16384, 1, 1, 128, CAUSAL),
    CASE("window-512", AK_F32, 1, 8192, 8192, 8, 8, 128, CAUSAL | LEFT, .window_left = 511),
    CASE("splash-512", AK_F32, 1, 8192, 8192, 8, 8, 128, 0, .splash_window = 512),
    CASE("blocks-none", AK_F32, 1, 8192, 8192, 4, 4, 128, 0),
    CASE("blocks-1", AK_F32, 1, 8192, 8192, 4, 4, 128, 0, BLOCKS(1)),
    CASE("blocks-10", AK_F32, 1, 8192, 8192, 4, 4, 128, 0, BLOCKS(10)),
    CASE("blocks-25", AK_F32, 1, 8192, 8192, 4, 4, 128, 0, BLOCKS(25)),
    CASE("blocks-50", AK_F32, 1, 8192, 8192, 4, 4, 128, 0, BLOCKS(50)),
    CASE("blocks-100", AK_F32, 1, 8192, 8192, 4, 4, 128, 0, BLOCKS(100)),
    CASE("blocks-by-head", AK_F32, 1, 4096, 4096, 8, 2, 128, 0, .q_block = 64, .kv_block = 64, .block_percent = 10),
    CASE("blocks-by-query", AK_F32, 1, 4096, 4096, 16, 1, 128, 0, .q_block = 1, .kv_block = 64, .blocks_per_row = 8,
         .block_percent = 100, .layout_heads = SHARED_BY_GROUP),
    GROWTH("long-documents", AK_F32, 262144, 8, 1, 16, 0, .document = 512),
    GROWTH("long-splash", AK_F32, 262144, 8, 1, 16, 0, .splash_window = 256, .global_keys = 4),
    GROWTH("long-blocks", AK_F32, 262144, 8, 1, 16, 0, FOUR_BLOCKS),
    GROWTH("long-backward", AK_F32, 262144, 8, 1, 16, CAUSAL, .document = 512, .backward = true),
    CASE("decode-32k", AK_F32, 1, 1, 32768, 32, 8, 128, HEAD_MAJOR),
    CASE("decode-32k-f16", AK_F16, 1, 1, 32768, 32, 8, 128, HEAD_MAJOR),
    CASE("decode-32k-q8_0", AK_F32, 1, 1, 32768, 32, 8, 128, HEAD_MAJOR, .k_type = AK_Q8_0),
    CASE("decode-32k-q4_0", AK_F32, 1, 1, 32768, 32, 8, 128, HEAD_MAJOR, .k_type = AK_Q4_0),
    CASE("decode-32k-q8_0-int8", AK_F32, 1, 1, 32768, 32, 8, 128, HEAD_MAJOR, INTEGERS(AK_Q8_0)),
    CASE("decode-32k-q4_0-int8", AK_F32, 1, 1, 32768, 32, 8, 128, HEAD_MAJOR, INTEGERS(AK_Q4_0)),
    CASE("decode-32k-fp8", AK_F32, 1, 1, 32768, 32, 8, 128, HEAD_MAJOR, .k_type = AK_FP8_E4M3),
    CASE("decode-token-major", AK_F16, 1, 1, 32768, 32, 8, 128, 0),
    CASE("decode-paged", AK_F16, 1, 1, 32768, 32, 8, 128, 0, .page_size = 16),
    CASE("decode-even", AK_F16, 64, 1, 2055, 32, 8, 128, 0, .page_size = 16),
    CASE("decode-ragged", AK_F16, 64, 1, 100000, 32, 8, 128, 0, .page_size = 16, .kv_lengths = one_long),
    CASE("decode-invariant", AK_F16, 1, 1, 32768, 32, 8, 128, HEAD_MAJOR | INVARIANT),
    CASE("decode-4-tokens", AK_F16, 1, 4, 32768, 32, 8, 128, HEAD_MAJOR | CAUSAL),
    CASE("decode-4-tokens-bf16", AK_BF16, 1, 4, 32768, 32, 8, 128, HEAD_MAJOR | CAUSAL),
    CASE("decode-4-tokens-int8", AK_F32, 1, 4, 32768, 32, 8, 128, HEAD_MAJOR | CAUSAL, INTEGERS(AK_Q8_0)),
    CASE("decode-2k", AK_F16, 1, 1, 2048, 32, 8, 128, 0),
    CASE("decode-scattered", AK_F16, 1, 1, 32768, 32, 8, 128, 0, .scattered_keys = 2048),
    CASE("decode-scattered-heads", AK_F16, 1, 1, 32768, 32, 8, 128, HEAD_MAJOR | MASK, .scattered_keys = 2048),
    CASE("decode-listed", AK_F16, 1, 1, 32768, 32, 8, 128, 0, TOP_K),
    CASE("decode-2k-paged", AK_F16, 1, 1, 2048, 32, 8, 128, 0, .page_size = 16),
    CASE("decode-listed-paged", AK_F16, 1, 1, 32768, 32, 8, 128, 0, TOP_K, .page_size = 16),
    CASE("decode-2k-q8_0", AK_F32, 1, 1, 2048, 32, 8, 128, 0, .k_type = AK_Q8_0),
    CASE("decode-listed-q8_0", AK_F32, 1, 1, 32768, 32, 8, 128, 0, .k_type = AK_Q8_0, TOP_K),
    CASE("decode-2k-heads", AK_F16, 1, 1, 2048, 32, 8, 128, HEAD_MAJOR),
    CASE("decode-listed-heads", AK_F16, 1, 1, 32768, 32, 8, 128, HEAD_MAJOR, TOP_K),
    CASE("decode-2k-mla", AK_BF16, 1, 1, 2048, 128, 1, 576, V_IN_K, .value_size = 512),
    CASE("decode-listed-mla", AK_BF16, 1, 1, 32768, 128, 1, 576, V_IN_K, .value_size = 512, TOP_K),
    CASE("decode-group-8", AK_BF16, 1, 1, 32768, 64, 8, 128, 0),
    CASE("decode-small-model", AK_F32, 1, 1, 4096, 9, 3, 64, CAUSAL_BIAS, LLAMA(AK_F16)),
    CASE("decode-mla", AK_BF16, 1, 1, 32768, 16, 1, 576, V_IN_K, .value_size = 512),
    CASE("prefill-2k-paged", AK_F32, 1, 2048, 2048, 32, 8, 128, CAUSAL, .page_size = 16),
    CASE("llama-causal", AK_F32, 1, 2048, 2048, 32, 8, 128, CAUSAL, LLAMA(AK_F16)),
    CASE("llama-bias", AK_F32, 1, 2048, 2048, 32, 8, 128, CAUSAL_BIAS, LLAMA(AK_F16)),
    CASE("llama-prompt", AK_F32, 1, 512, 4608, 9, 3, 64, CAUSAL_BIAS, LLAMA(AK_F16)),
    CASE("llama-prompt-bf16", AK_F32, 1, 512, 4608, 9, 3, 64, CAUSAL_BIAS, .k_type = AK_F16, .compute_type = AK_BF16),
    CASE("bias-swin", AK_F32, 256, 49, 49, 6, 6, 32, 0, .model_bias = BIAS_BY_HEAD),
    CASE("dropout-2k", AK_F32, 1, 2048, 2048, 32, 8, 128, CAUSAL, .dropout = 0.1f),
    CASE("backward-2k", AK_F32, 1, 2048, 2048, 32, 8, 128, CAUSAL, .backward = true),
    {0},
};

static const int documents[] = {6120, 350, 2900, 77, 1333, 4100, 815, 189, 2400, 640, 1710, 3050};

// A server's step has 64 sequences in pages, and packed queries. Sequence n has 300 + 977 n % 7700 keys.
#define KEYS(n) (300 + 977 * (n) % 7700)
#define KEYS_4(n) KEYS(n), KEYS((n) + 1), KEYS((n) + 2), KEYS((n) + 3)
#define KEYS_16(n) KEYS_4(n), KEYS_4((n) + 4), KEYS_4((n) + 8), KEYS_4((n) + 12)
static const int served_keys[64] = {KEYS_16(0), KEYS_16(16), KEYS_16(32), KEYS_16(48)};
#define SIXTY_TWO(x) SEVEN(SEVEN(x)), SEVEN(x), x, x, x, x, x, x
static const int one_token[64] = {SIXTY_TWO(1), 1, 1};
static const int four_tokens[64] = {SIXTY_TWO(4), 4, 4};
static const int two_chunks[64] = {SIXTY_TWO(1), 512, 1536};
#define SERVED(queries, page) CAUSAL | PACKED_Q, .q_lengths = (queries), .kv_lengths = served_keys, .page_size = (page)

// A quantised cache, and a bf16 one of as many bytes.
#define CACHE(name, cache, d, bf16_keys)                                                                               \
    CASE(name, AK_BF16, 32, 1, 8192, 32, 8, d, 0, .k_type = (cache)),                                                  \
        CASE(name "-as-bf16", AK_BF16, 32, 1, bf16_keys, 32, 8, d, 0)

static const scenario gpu_suite[] = {
    CASE("prefill-4k", AK_BF16, 4, 4096, 4096, 32, 8, 128, CAUSAL),
    CASE("prefill-16k", AK_BF16, 1, 16384, 16384, 32, 8, 128, CAUSAL),
    CASE("prefill-1k", AK_BF16, 1, 1024, 1024, 32, 8, 128, CAUSAL),
    CASE("prefill-8k-full", AK_BF16, 2, 8192, 8192, 16, 16, 128, 0),
    CASE("prefill-d64", AK_BF16, 4, 4096, 4096, 32, 32, 64, 0),
    CASE("prefill-d256", AK_BF16, 2, 8192, 8192, 16, 8, 256, CAUSAL),
    CASE("prefill-packed", AK_BF16, 12, 6120, 6120, 32, 8, 128, CAUSAL | PACKED, .q_lengths = documents,
         .kv_lengths = documents),
    CASE("prefill-d192", AK_BF16, 1, 8192, 8192, 16, 16, 192, CAUSAL, .value_size = 128),
    CASE("prefill-d72", AK_BF16, 8, 4096, 4096, 16, 16, 72, 0),
    CASE("prefill-d100", AK_BF16, 2, 4096, 4096, 32, 32, 100, CAUSAL),
    CASE("prefill-d160", AK_BF16, 2, 4096, 4096, 32, 32, 160, CAUSAL),
    CASE("prefill-f32", AK_F32, 2, 4096, 4096, 16, 16, 128, CAUSAL),
    CASE("fp8-4k", AK_FP8_E4M3, 4, 4096, 4096, 32, 8, 128, CAUSAL),
    CASE("fp8-16k", AK_FP8_E4M3, 1, 16384, 16384, 32, 8, 128, CAUSAL),
    CASE("fp8-8k-full", AK_FP8_E4M3, 2, 8192, 8192, 16, 16, 128, 0),
    CASE("short-512", AK_BF16, 32, 512, 512, 32, 32, 128, CAUSAL),
    CASE("short-vit", AK_BF16, 256, 197, 197, 12, 12, 64, 0),
    CASE("short-77-keys", AK_BF16, 8, 4096, 77, 10, 10, 64, 0),
    CASE("short-packed-16", AK_BF16, 256, 16, 16, 32, 8, 128, EACH_OF(sixteens)),
    CASE("short-packed-64", AK_BF16, 256, 64, 64, 32, 8, 128, EACH_OF(sixty_fours)),
    CASE("options-none", AK_BF16, 1, 4096, 4096, 32, 8, 128, CAUSAL),
    CASE("options-softcap", AK_BF16, 1, 4096, 4096, 32, 8, 128, CAUSAL, .softcap = 50),
    CASE("options-alibi", AK_BF16, 1, 4096, 4096, 32, 8, 128, CAUSAL | ALIBI),
    CASE("options-paged", AK_BF16, 1, 4096, 4096, 32, 8, 128, CAUSAL, .page_size = 16),
    CASE("options-bias", AK_BF16, 1, 4096, 4096, 32, 8, 128, CAUSAL_BIAS),
    CASE("window-1k", AK_BF16, 1, 16384, 16384, 16, 16, 128, CAUSAL | LEFT, .window_left = 1023),
    CASE("splash-1k", AK_BF16, 1, 16384, 16384, 16, 16, 128, 0, .splash_window = 1024),
    CASE("documents-1500", AK_BF16, 1, 16384, 16384, 16, 16, 128, CAUSAL, .document = 1500),
    CASE("blocks-none", AK_BF16, 1, 16384, 16384, 16, 16, 128, 0),
    CASE("blocks-1", AK_BF16, 1, 16384, 16384, 16, 16, 128, 0, BLOCKS(1)),
    CASE("blocks-10", AK_BF16, 1, 16384, 16384, 16, 16, 128, 0, BLOCKS(10)),
    CASE("blocks-25", AK_BF16, 1, 16384, 16384, 16, 16, 128, 0, BLOCKS(25)),
    CASE("blocks-50", AK_BF16, 1, 16384, 16384, 16, 16, 128, 0, BLOCKS(50)),
    CASE("blocks-100", AK_BF16, 1, 16384, 16384, 16, 16, 128, 0, BLOCKS(100)),
    CASE("blocks-64", AK_BF16, 1, 8192, 8192, 16, 16, 128, 0, .q_block = 64, .kv_block = 64, .block_percent = 10),
    GROWTH("long-documents", AK_BF16, 1048576, 16, 4, 128, 0, .document = 512),
    GROWTH("long-blocks", AK_BF16, 1048576, 16, 4, 128, 0, FOUR_BLOCKS),
    GROWTH("long-far-blocks", AK_BF16, 1048576, 16, 4, 128, 0, FOUR_BLOCKS, .block_percent = 100),
    GROWTH("long-splash", AK_BF16, 1048576, 16, 4, 128, 0, .splash_window = 384, .global_keys = 4),
    CASE("decode-1k", AK_BF16, 1, 1, 1024, 32, 8, 128, 0),
    CASE("decode-32k", AK_BF16, 1, 1, 32768, 32, 8, 128, 0),
    CASE("decode-128k", AK_BF16, 1, 1, 131072, 32, 8, 128, 0),
    CASE("decode-batch", AK_BF16, 64, 1, 4096, 32, 8, 128, 0),
    CASE("decode-128k-paged", AK_BF16, 1, 1, 131072, 32, 8, 128, 0, .page_size = 16),
    CASE("decode-128k-fp8", AK_BF16, 1, 1, 131072, 32, 8, 128, 0, .k_type = AK_FP8_E4M3),
    CASE("decode-128k-q8_0", AK_BF16, 1, 1, 131072, 32, 8, 128, 0, .k_type = AK_Q8_0),
    CASE("decode-128k-q4_0", AK_BF16, 1, 1, 131072, 32, 8, 128, 0, .k_type = AK_Q4_0),
    CASE("decode-128k-invariant", AK_BF16, 1, 1, 131072, 32, 8, 128, INVARIANT),
    CASE("decode-batch-paged", AK_BF16, 64, 1, 4096, 32, 8, 128, 0, .page_size = 16),
    CASE("decode-batch-fp8", AK_BF16, 64, 1, 4096, 32, 8, 128, 0, .k_type = AK_FP8_E4M3),
    CASE("decode-batch-q8_0", AK_BF16, 64, 1, 4096, 32, 8, 128, 0, .k_type = AK_Q8_0),
    CASE("decode-batch-invariant", AK_BF16, 64, 1, 4096, 32, 8, 128, INVARIANT),
    CASE("decode-even", AK_BF16, 64, 1, 2055, 32, 8, 128, 0, .page_size = 16),
    CASE("decode-ragged", AK_BF16, 64, 1, 100000, 32, 8, 128, 0, .page_size = 16, .kv_lengths = one_long),
    CASE("decode-8-tokens", AK_BF16, 16, 8, 8192, 32, 8, 128, CAUSAL),
    CASE("decode-8k", AK_BF16, 32, 1, 8192, 32, 8, 128, 0),
    CASE("decode-8k-f32-queries", AK_F32, 32, 1, 8192, 32, 8, 128, 0, .k_type = AK_BF16),
    CASE("decode-8k-clustered", AK_BF16, 32, 1, 8192, 32, 8, 128, 0, BLOCKS(25), .clusters_blocks = true,
         .layout_heads = SHARED_BY_GROUP),
    CASE("decode-short", AK_BF16, 4096, 1, 64, 32, 8, 128, 0, .page_size = 16),
    CACHE("cache-fp8", AK_FP8_E4M3, 128, 4096),
    CACHE("cache-q8_0", AK_Q8_0, 128, 4352),
    CACHE("cache-q4_0", AK_Q4_0, 128, 2304),
    CACHE("cache-fp8-d64", AK_FP8_E4M3, 64, 4096),
    CACHE("cache-q8_0-d64", AK_Q8_0, 64, 4352),
    CACHE("cache-q4_0-d64", AK_Q4_0, 64, 2304),
    CASE("decode-mla", AK_BF16, 64, 1, 4096, 16, 1, 576, V_IN_K, .value_size = 512, .page_size = 64),
    CASE("decode-mla-128", AK_BF16, 64, 1, 4096, 128, 1, 576, V_IN_K, .value_size = 512, .page_size = 64),
    CASE("decode-mla-2-tokens", AK_BF16, 64, 2, 4096, 128, 1, 576, V_IN_K | CAUSAL, .value_size = 512, .page_size = 64),
    CASE("decode-mla-32k", AK_BF16, 1, 1, 32768, 128, 1, 576, V_IN_K, .value_size = 512, .page_size = 64),
    CASE("listed-mla-prefill", AK_BF16, 1, 4096, 32768, 128, 1, 576, V_IN_K, .value_size = 512, TOP_K),
    CASE("listed-mla-128k", AK_BF16, 1, 128, 131072, 128, 1, 576, V_IN_K, .value_size = 512, TOP_K),
    CASE("prefill-d512", AK_BF16, 1, 4096, 4096, 16, 16, 512, CAUSAL),
    CASE("decode-2k-batch", AK_BF16, 16, 1, 2048, 32, 8, 128, 0, .page_size = 16),
    CASE("decode-listed", AK_BF16, 16, 1, 16384, 32, 8, 128, 0, .page_size = 16, TOP_K),
    CASE("serve-decode", AK_BF16, 64, 1, 8000, 32, 8, 128, SERVED(one_token, 16)),
    CASE("serve-decode-page-1", AK_BF16, 64, 1, 8000, 32, 8, 128, SERVED(one_token, 1)),
    CASE("serve-decode-h64", AK_BF16, 64, 1, 8000, 64, 4, 128, SERVED(one_token, 16)),
    CASE("serve-4-tokens", AK_BF16, 64, 4, 8000, 64, 8, 128, SERVED(four_tokens, 16)),
    CASE("serve-mixed", AK_BF16, 64, 1536, 8000, 32, 8, 128, SERVED(two_chunks, 16)),
    CASE("serve-mixed-page-1", AK_BF16, 64, 1536, 8000, 32, 8, 128, SERVED(two_chunks, 1)),
    CASE("serve-chunk", AK_BF16, 1, 128, 65536, 32, 8, 128, CAUSAL, .page_size = 16),
    CASE("llama-causal", AK_F32, 1, 4096, 4096, 32, 8, 128, CAUSAL, LLAMA(AK_F16)),
    CASE("llama-bias", AK_F32, 1, 4096, 4096, 32, 8, 128, CAUSAL_BIAS, LLAMA(AK_F16)),
    CASE("llama-bias-q8_0", AK_F32, 1, 4096, 4096, 32, 8, 128, CAUSAL_BIAS, LLAMA(AK_Q8_0)),
    CASE("llama-decode", AK_F32, 1, 1, 32768, 32, 8, 128, CAUSAL_BIAS, LLAMA(AK_F16)),
    CASE("dropout-4k", AK_BF16, 1, 4096, 4096, 32, 8, 128, CAUSAL, .dropout = 0.1f),
    CASE("dropout-batch", AK_BF16, 4, 4096, 4096, 16, 16, 128, CAUSAL, .dropout = 0.1f),
    CASE("bias-t5", AK_BF16, 4, 4096, 4096, 16, 16, 128, 0, .model_bias = BIAS_BY_HEAD),
    CASE("bias-keys", AK_BF16, 4, 4096, 4096, 16, 16, 128, 0, .model_bias = BIAS_BY_KEY),
    CASE("bias-swin", AK_BF16, 2048, 49, 49, 6, 6, 32, 0, .model_bias = BIAS_BY_HEAD),
    CASE("backward-4k", AK_BF16, 4, 4096, 4096, 32, 8, 128, CAUSAL, .backward = true),
    CASE("backward-8k-full", AK_BF16, 2, 8192, 8192, 16, 16, 128, 0, .backward = true),
    CASE("backward-d64", AK_BF16, 4, 4096, 4096, 32, 32, 64, 0, .backward = true),
    CASE("backward-d256", AK_BF16, 1, 4096, 4096, 16, 8, 256, CAUSAL, .backward = true),
    CASE("backward-d256-8k", AK_BF16, 2, 8192, 8192, 16, 8, 256, CAUSAL, .backward = true),
    CASE("backward-d192", AK_BF16, 1, 8192, 8192, 32, 32, 192, CAUSAL, .value_size = 128, .backward = true),
    CASE("backward-d512", AK_BF16, 1, 4096, 4096, 16, 16, 512, CAUSAL, .backward = true),
    CASE("backward-vit", AK_BF16, 256, 197, 197, 12, 12, 64, 0, .backward = true),
    CASE("backward-f32", AK_F32, 2, 4096, 4096, 16, 16, 128, CAUSAL, .backward = true),
    CASE("backward-bias", AK_BF16, 4, 4096, 4096, 16, 16, 128, 0, .model_bias = BIAS_BY_HEAD, .backward = true),
    CASE("backward-dropout", AK_BF16, 4, 4096, 4096, 16, 16, 128, CAUSAL, .dropout = 0.1f, .backward = true),
    {0},
};

int list_attention_suite(ak_backend backend, int longer, bench_case *cases) {
    static scenario scaled[MAX_CASES];
    int count = 0;
    for (const scenario *s = backend == AK_BACKEND_CPU ? cpu_suite : gpu_suite; s->name; s++) {
        // A table of lengths is not scaled, and a bias for each head or the longest prompts would outgrow the memory.
        if (longer > 1 && (s->kv_lengths || s->model_bias == BIAS_BY_HEAD || s->q_length >= 32768)) continue;
        scaled[count] = *s;
        scaled[count].kv_length *= longer;
        bool is_prefill = s->q_length == s->kv_length;
        if (is_prefill) scaled[count].q_length *= longer;
        cases[count] = attention_case(&scaled[count]);
        count++;
    }
    return count;
}
