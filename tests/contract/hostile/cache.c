// Trials of writing to a KV cache.
#include "rows.h"
#include "trial.h"

#include <string.h>

enum { BATCH = 2, TOKENS = 5, HEADS = 3, HEAD_SIZE = 32, PAGES = 6, PAGE_SIZE = 4 };

static int slot_of(const ak_tensor *slots, int64_t token) {
    if (slots->rank == 1) return (int)value_at(slots, token, 0, 0, 0);
    return (int)value_at(slots, token / slots->shape[1], token % slots->shape[1], 0, 0);
}

// Where several tokens name one slot, any of them may win.
static bool is_contested(const ak_tensor *slots, int64_t tokens, int slot) {
    int writers = 0;
    for (int64_t token = 0; token < tokens; token++) {
        if (slot_of(slots, token) == slot) writers++;
    }
    return writers > 1;
}

// Whether the cache holds the rows in their slots, and nothing else. It wipes them.
static bool is_written(const arena *a, const ak_tensor *rows, const ak_tensor *cache, const ak_tensor *slots,
                       const ak_tensor *scale) {
    int leading = rows->rank - 2;
    int64_t heads = head_count(cache);
    int64_t count = row_count(rows, leading);
    for (int64_t n = 0; n < count; n++) {
        int slot = slot_of(slots, n / heads);
        if (slot < 0) continue;
        int64_t head = n % heads;
        int64_t b = leading == 2 ? n / heads / rows->shape[1] : 0;
        char *stored = row_at(cache, 2, slot * heads + head);
        bool is_right = is_contested(slots, count / heads, slot) ||
                        is_rounded((ak_type)rows->type, row_at(rows, leading, n), (ak_type)cache->type, stored,
                                   row_size(cache), kv_scale_at(scale, b, head));
        if (!is_right) return false;
        wipe_row(cache, stored);
    }
    return is_wiped(a, cache);
}

static ak_tensor any_cache(trial *t) {
    ak_type type = ONE_OF(t, ak_type, AK_F32, CACHE_TYPES);
    return arena_tensor(&t->arena, type, SHAPE(PAGES, PAGE_SIZE, HEADS, HEAD_SIZE));
}

void try_cache(trial *t) {
    static const int64_t padded_shape[] = {BATCH, TOKENS, HEADS, HEAD_SIZE};
    static const float k_scales[BATCH * HEADS] = {0.5f, 1, 3, 2, 0.25f, 5};
    bool is_packed = one_in(t, 2);
    int32_t rank = is_packed ? 3 : 4;
    const int64_t *shape = is_packed ? padded_shape + 1 : padded_shape;
    ak_cache_args a = {.struct_size = sizeof a};
    a.k = random_floats(t, any_float(t), rank, shape);
    a.v = random_floats(t, any_float(t), rank, shape);
    a.k_cache = any_cache(t);
    a.v_cache = any_cache(t);
    a.slots = random_integers(t, AK_I32, rank - 2, shape, -2, PAGES * PAGE_SIZE - 1);
    bool scales_by_sequence = !is_packed && one_in(t, 2);
    a.k_scale = scales_by_sequence ? arena_tensor(&t->arena, AK_F32, SHAPE(BATCH, HEADS))
                                   : arena_tensor(&t->arena, AK_F32, SHAPE(HEADS));
    memcpy(a.k_scale.data, k_scales, (size_t)buffer_of(&t->arena, a.k_scale.data)->bytes);
    mutate(t, (mutable_fields){.struct_sizes = LIST(uint64_t, &a.struct_size),
                               .inputs = LIST(ak_tensor, &a.k, &a.v, &a.slots, &a.k_scale),
                               .outputs = LIST(ak_tensor, &a.k_cache, &a.v_cache)});
    if (t->too_large) return;

    ak_cache_args passed = a;
    TO_DEVICE(&t->arena, &passed.k, &passed.v, &passed.slots, &passed.k_scale, &passed.k_cache, &passed.v_cache);
    bool accepted = ATTEMPT(t, ak_write_cache, as_sized(t, &passed, sizeof passed));
    if (!accepted || t->inexact) return;
    expect(t, is_written(&t->arena, &a.k, &a.k_cache, &a.slots, &a.k_scale), "the keys in their slots");
    if (a.v.type) expect(t, is_written(&t->arena, &a.v, &a.v_cache, &a.slots, &a.v_scale), "the values in their slots");
}
