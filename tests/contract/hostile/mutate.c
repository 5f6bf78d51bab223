// Mutates a valid call's shapes, strides, types, index tables, numbers and struct sizes.
#include "backing.h"

#include <math.h>
#include <string.h>

enum { MAX_TENSORS = 40, MAX_STRUCT_BYTES = 1 << 16 };
enum { GROWTH_IN_ZEROS = 8, GROWTH_WITH_NEW_FIELD = 16 }; // the bytes that a later version might add to a struct

typedef struct tensor_list {
    mutated_tensor tensors[MAX_TENSORS];
    int count;
} tensor_list;

// Chooses from a list that ends with NULL.
#define CHOOSE_FROM(t, list)                                                                                           \
    __extension__({                                                                                                    \
        int length = 0;                                                                                                \
        while ((list)[length]) length++;                                                                               \
        (list)[choose(t, length)];                                                                                     \
    })

// ---- Tensors ----

static int64_t hostile_extent(trial *t) {
    return ONE_OF(t, int64_t, 0, 0, 1, 1, 2, 3, 7, 17, 32, 33, 65, 129, 256, 257, 576, 577, 1 << 20, INT32_MAX,
                  INT64_C(1) << 31, INT64_MAX, -1, INT64_MIN);
}

static void make_dense(ak_tensor *x) { *x = ak_dense_tensor(x->data, (ak_type)x->type, x->rank, x->shape); }

// Changing an extent wherever it occurs keeps the shapes in agreement, so the call gets past their checks.
static void resize_all(const tensor_list *all, int64_t from, int64_t to) {
    for (int n = 0; n < all->count; n++) {
        ak_tensor *x = all->tensors[n].view;
        for (int axis = 0; axis < x->rank && axis < AK_MAX_RANK; axis++) {
            if (x->shape[axis] != from) continue;
            x->shape[axis] = to;
            make_dense(x);
        }
    }
}

static void mutate_stride(trial *t, ak_tensor *x, int axis) {
    int64_t old = x->stride[axis] % (1 << 20);
    x->stride[axis] = ONE_OF(t, int64_t, 0, 0, old + 1, old + 2, old + 4, old + 16, old - 4, 2 * old, 700 * old, -old,
                             INT64_C(1) << 31, (INT64_C(1) << 32) + 16, INT64_C(1) << 56, INT64_MAX - 3, INT64_MIN);
    if (is_quantised(x->type)) t->inexact = true; // blocks that overlap have arbitrary scales
}

static void mutate_view(trial *t, tensor_list *all) {
    enum { ALL_EXTENTS, STRIDE, EXTENT, TYPE, RANK, ALIGNMENT, NO_DATA, ABSENT, ALIAS };
    mutated_tensor *tensor = &all->tensors[choose(t, all->count)];
    ak_tensor *x = tensor->view;
    int axis = choose(t, tensor->original.rank);
    int mutation = ONE_OF(t, int, ALL_EXTENTS, ALL_EXTENTS, ALL_EXTENTS, ALL_EXTENTS, STRIDE, STRIDE, STRIDE, EXTENT,
                          TYPE, RANK, ALIGNMENT, NO_DATA, ABSENT, ALIAS);
    switch (mutation) {
    case ALL_EXTENTS: resize_all(all, x->shape[axis], hostile_extent(t)); break;
    case STRIDE: mutate_stride(t, x, axis); break;
    case EXTENT:
        x->shape[axis] = hostile_extent(t);
        make_dense(x);
        break;
    case TYPE:
        x->type = choose(t, AK_INT8 + 4) - 1;
        make_dense(x);
        break;
    case RANK: x->rank = choose(t, 8) - 1; break;
    case ALIGNMENT: tensor->misalignment = ONE_OF(t, int, 1, 2, 4, 8); break;
    case NO_DATA: x->data = NULL; break;
    case ABSENT: *x = (ak_tensor){0}; break;
    default: {
        const mutated_tensor *other = &all->tensors[choose(t, all->count)];
        *x = *other->view;
        tensor->original = other->original;
        t->inexact = true;
    }
    }
}

// A tensor of i32 or bool, or NULL if the call has none.
static const ak_tensor *choose_table(trial *t, const tensor_list *all) {
    int first = choose(t, all->count);
    for (int n = 0; n < all->count; n++) {
        const ak_tensor *candidate = &all->tensors[(first + n) % all->count].original;
        if (is_integer(candidate->type)) return candidate;
    }
    return NULL;
}

static void mutate_table_entry(trial *t, const tensor_list *all) {
    const ak_tensor *table = choose_table(t, all);
    const buffer *b = table ? buffer_of(&t->arena, table->data) : NULL;
    if (!b || !b->bytes) return;
    int64_t at = choose(t, 256) % (b->bytes / bytes_of((ak_type)table->type, 1));
    int32_t *entries = table->data;
    if (table->type == AK_BOOL) {
        b->host[at] = (char)choose(t, 256);
    } else if (one_in(t, 2)) {
        entries[at] = hostile_int(t);
    } else {
        entries[at] = entries[at] % 1000 + choose(t, 5) - 2;
    }
}

static void list_tensors(tensor_list *all, const mutable_fields *fields) {
    ak_tensor *const *lists[] = {fields->inputs, fields->outputs};
    for (size_t n = 0; n < COUNT(lists); n++) {
        if (!lists[n]) continue;
        for (ak_tensor *const *x = lists[n]; *x; x++) {
            if (!(*x)->data) continue;
            bool is_output = lists[n] == fields->outputs;
            all->tensors[all->count++] = (mutated_tensor){.view = *x, .original = **x, .is_output = is_output};
        }
    }
}

// Views that are equal go on sharing their memory.
static void give_memory_to_all(trial *t, const tensor_list *all) {
    ak_tensor views[MAX_TENSORS];
    for (int n = 0; n < all->count; n++) {
        views[n] = *all->tensors[n].view;
        int first_equal = 0;
        while (memcmp(&views[first_equal], &views[n], sizeof *views) != 0) first_equal++;
        if (first_equal < n) {
            all->tensors[n].view->data = all->tensors[first_equal].view->data;
        } else if (views[n].data) {
            give_memory(t, &all->tensors[n]);
        }
    }
}

// ---- Numbers and struct sizes ----

static void mutate_int(trial *t, int32_t *const *ints) {
    int32_t *field = CHOOSE_FROM(t, ints);
    *field = hostile_int(t);
}

static void mutate_float(trial *t, float *const *floats) {
    float x = ONE_OF(t, float, 0, -0.0f, 0.5f, 1, -1, 1e-45f, 2e-38f, 3e38f, -3e38f, INFINITY, NAN);
    float *field = CHOOSE_FROM(t, floats);
    *field = x;
    if (x != 0 && x != 0.5f) t->inexact = true;
}

static void mutate_struct_size(trial *t, uint64_t *size) {
    uint64_t old = *size;
    uint64_t shorter = (uint64_t)choose(t, 256) * old / 256 / 8 * 8;
    *size = ONE_OF(t, uint64_t, shorter, shorter, old - 8, old + GROWTH_IN_ZEROS, old + GROWTH_WITH_NEW_FIELD, old + 1,
                   MAX_STRUCT_BYTES, UINT64_MAX - 7);
    // The library must take the fields that are cut off as zeros, and so must the reference.
    if (*size >= sizeof *size && *size < old) memset((char *)size + *size, 0, old - *size);
}

void *as_sized(trial *t, const void *args, size_t size) {
    if (!args) return NULL;
    uint64_t claimed = *(const uint64_t *)args;
    uint64_t bytes = claimed < sizeof claimed || claimed > MAX_STRUCT_BYTES ? sizeof claimed : claimed;
    bool sets_new_field = bytes == size + GROWTH_WITH_NEW_FIELD;
    return resize_struct(arena_struct(&t->arena, bytes), bytes, args, size, sets_new_field);
}

void mutate(trial *t, mutable_fields fields) {
    enum { VIEW, ENTRY, INT, FLOAT };
    tensor_list all = {0};
    list_tensors(&all, &fields);
    int mutations = ONE_OF(t, int, 0, 1, 1, 1, 2, 2, 3, 6);
    for (int n = 0; n < mutations; n++) {
        int target = ONE_OF(t, int, VIEW, VIEW, VIEW, VIEW, VIEW, ENTRY, ENTRY, INT, INT, FLOAT);
        if (target == VIEW && all.count) mutate_view(t, &all);
        if (target == ENTRY && all.count) mutate_table_entry(t, &all);
        if (target == INT && fields.ints) mutate_int(t, fields.ints);
        if (target == FLOAT && fields.floats) mutate_float(t, fields.floats);
    }
    if (one_in(t, 8)) mutate_struct_size(t, CHOOSE_FROM(t, fields.struct_sizes));
    give_memory_to_all(t, &all);
}
