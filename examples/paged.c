// A serving loop over a paged fp8 cache: one prefill, then decode steps. ATTNKIT_BACKEND picks where it runs.
#include <attnkit/attnkit.h>
#include <stdio.h>
#include <stdlib.h>

enum { BATCH = 2, HEADS = 4, KV_HEADS = 2, SIZE = 64, PAGE = 16, PAGES_EACH = 4, MOST_TOKENS = 64, STEPS = 4 };

static ak_context *context;

static void check(ak_status status) {
    if (status == AK_OK) return;
    fprintf(stderr, "%s\n", ak_last_error());
    exit(1);
}

static ak_tensor allocate(ak_type type, int32_t rank, const int64_t *shape) {
    ak_tensor t = ak_dense_tensor(NULL, type, rank, shape);
    check(ak_allocate(context, (uint64_t)(t.shape[0] * t.stride[0]), &t.data));
    return t;
}

// Fills the first `count` entries of a tensor, and returns a view of them.
static ak_tensor upload(ak_tensor t, int64_t count, const void *values) {
    check(ak_copy(context, t.data, values, (uint64_t)(count * t.stride[0]), NULL));
    t.shape[0] = count;
    return t;
}

int main(void) {
    check(ak_context_create(NULL, &context));
    const int64_t cache[] = {BATCH * PAGES_EACH, PAGE, KV_HEADS, SIZE}, rows[] = {MOST_TOKENS, HEADS, SIZE};
    ak_tensor k_cache = allocate(AK_FP8_E4M3, 4, cache), v_cache = allocate(AK_FP8_E4M3, 4, cache);
    ak_tensor q = allocate(AK_F32, 3, rows), out = allocate(AK_F32, 3, rows);
    ak_tensor kv = allocate(AK_F32, 3, (int64_t[]){MOST_TOKENS, KV_HEADS, SIZE});
    ak_tensor table = allocate(AK_I32, 2, (int64_t[]){BATCH, PAGES_EACH}), slots = allocate(AK_I32, 1, rows);
    ak_tensor starts = allocate(AK_I32, 1, rows), lengths = allocate(AK_I32, 1, rows);

    const int32_t pages[BATCH][PAGES_EACH] = {{5, 2, 7, 0}, {3, 6, 1, 4}}, prompts[BATCH] = {13, 30};
    int32_t length[BATCH] = {0};
    upload(table, BATCH, pages);
    for (int step = 0; step <= STEPS; step++) {
        // A model would compute these. With queries of 0, a result is the mean of its sequence's values.
        static float queries[MOST_TOKENS][HEADS][SIZE], values[MOST_TOKENS][KV_HEADS * SIZE];
        int32_t slot[MOST_TOKENS], start[BATCH + 1] = {0}, tokens = 0;
        for (int b = 0; b < BATCH; start[++b] = tokens)
            for (int n = step ? 1 : prompts[b]; n; n--, tokens++, length[b]++) {
                slot[tokens] = pages[b][length[b] / PAGE] * PAGE + length[b] % PAGE;
                for (int i = 0; i < KV_HEADS * SIZE; i++) values[tokens][i] = step ? 16 : 0;
            }

        ak_cache_args write = {.struct_size = sizeof write,
                               .k = upload(kv, tokens, values),
                               .k_cache = k_cache,
                               .v_cache = v_cache,
                               .slots = upload(slots, tokens, slot)};
        write.v = write.k;
        check(ak_write_cache(context, &write));

        out.shape[0] = tokens;
        ak_attention_args attend = {.struct_size = sizeof attend,
                                    .q = upload(q, tokens, queries),
                                    .k = k_cache,
                                    .v = v_cache,
                                    .out = out,
                                    .cu_seqlens_q = upload(starts, BATCH + 1, start),
                                    .page_table = table,
                                    .kv_lengths = upload(lengths, BATCH, length),
                                    .max_q_length = step ? 1 : 0,
                                    .compute_type = AK_F16,
                                    .causal = 1};
        check(ak_flash_attention(context, &attend));
        check(ak_copy(context, values, (char *)out.data + (tokens - 1) * out.stride[0], sizeof(float), NULL));
        printf("%d tokens: %.2f\n", length[BATCH - 1], values[0][0]);
    }
    const ak_tensor all[] = {k_cache, v_cache, q, out, kv, table, slots, starts, lengths};
    for (size_t i = 0; i < sizeof all / sizeof *all; i++) ak_free(context, all[i].data);
    ak_context_destroy(context);
}
