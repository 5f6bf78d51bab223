// Allocates and fills the memory that a mutated tensor describes.
#include "backing.h"

#include <math.h>
#include <stdlib.h>

enum {
    MAX_ELEMENTS = 1 << 17,
    MAX_DENSE_BYTES = 1 << 21, // a larger view is touched only in segments, one for each step of its widest stride
    MAX_SEGMENT_BYTES = MAX_DENSE_BYTES / 16,
    NO_AXIS = -1,
};

// Counts a quantised block as one element.
static int64_t elements_along(const ak_tensor *x, int axis) {
    if (axis >= x->rank) return 1;
    if (axis == x->rank - 1 && is_quantised(x->type)) return x->shape[axis] / QUANT_BLOCK;
    return x->shape[axis];
}

static int values_per_element(const ak_tensor *x) { return is_quantised(x->type) ? QUANT_BLOCK : 1; }

// From the first byte to the last, leaving out one axis. Infinite where the view makes no sense.
static double extent_in_bytes(const ak_tensor *x, int skipped_axis) {
    if (x->type < AK_F32 || x->type >= AK_INT8 || x->rank < 1 || x->rank > AK_MAX_RANK) return INFINITY;
    double bytes = (double)bytes_of((ak_type)x->type, values_per_element(x));
    for (int axis = 0; axis < x->rank; axis++) {
        if (x->shape[axis] < 0 || x->shape[axis] > INT32_MAX) return INFINITY;
        int64_t elements = elements_along(x, axis);
        if (elements <= 1) continue;
        if (x->stride[axis] < 0) return INFINITY;
        if (axis != skipped_axis) bytes += (double)(elements - 1) * (double)x->stride[axis];
    }
    return bytes;
}

static bool can_copy_values(const trial *t, const ak_tensor *to, const ak_tensor *from) {
    if (is_quantised(to->type) || is_quantised(from->type) || !buffer_of(&t->arena, from->data)->bytes) return false;
    for (int axis = 0; axis < from->rank; axis++) {
        if (from->shape[axis] <= 0) return false;
    }
    return true;
}

// Values repeat the original's, and those that it left as NaN become numbers.
static void fill(trial *t, const ak_tensor *x, const ak_tensor *original) {
    int64_t elements = 1;
    for (int axis = 0; axis < x->rank; axis++) elements *= elements_along(x, axis);
    bool copies = can_copy_values(t, x, original);
    for (int64_t n = 0; n < elements; n++) {
        int64_t index[AK_MAX_RANK] = {0};
        int64_t old[AK_MAX_RANK] = {0};
        int64_t rest = n;
        for (int axis = x->rank - 1; axis >= 0; axis--) {
            index[axis] = rest % elements_along(x, axis);
            rest /= elements_along(x, axis);
            if (copies && axis < original->rank) old[axis] = index[axis] % original->shape[axis];
        }
        char *to = address_of(x, index[0], index[1], index[2], index[3]);
        double value = copies ? value_at(original, old[0], old[1], old[2], old[3]) : NAN;
        if (isnan(value)) {
            ak_type type = is_integer(x->type) ? AK_FP8_E4M3 : (ak_type)x->type; // for an integer, one random byte
            fill_random(&t->random, type, to, values_per_element(x));
        } else if (x->type == AK_BOOL && original->type == AK_BOOL) {
            *to = *address_of(original, old[0], old[1], old[2], old[3]); // which may be neither 0 nor 1
        } else {
            encode((ak_type)x->type, to, value);
        }
    }
}

// One axis may stride over gigabytes that the host never touches. A GPU must really have them.
static double max_extent(const trial *t) {
    if (getenv("EMULATED_GPU")) return MAX_DENSE_BYTES;
    return t->unchecked ? 0x1p33 : 0x1p38;
}

void give_memory(trial *t, const mutated_tensor *tensor) {
    ak_tensor *x = tensor->view;
    double elements = 1;
    double loop_count = 1; // the reference loops over the other axes of an empty tensor too
    int widest = 0;        // the axis with the largest stride
    for (int axis = 0; axis < x->rank && axis < AK_MAX_RANK; axis++) {
        elements *= (double)elements_along(x, axis);
        loop_count *= fmax((double)x->shape[axis], 1);
        bool is_wider = elements_along(x, widest) < 2 || x->stride[axis] > x->stride[widest];
        if (elements_along(x, axis) > 1 && is_wider) widest = axis;
    }
    if (loop_count > MAX_ELEMENTS) t->inexact = true;

    double extent = extent_in_bytes(x, NO_AXIS);
    double segment = extent_in_bytes(x, widest);
    bool is_dense = extent <= MAX_DENSE_BYTES;
    bool needs_none = elements == 0 || extent >= 0x1p57; // no address space is so large, so the library must refuse it
    bool fits = loop_count <= MAX_ELEMENTS && extent <= max_extent(t) && (is_dense || segment <= MAX_SEGMENT_BYTES);
    if (!needs_none && !fits) t->too_large = true;
    if (needs_none || !fits) {
        x->data = arena_bytes(&t->arena, 0);
        return;
    }

    int64_t bytes = (int64_t)(is_dense ? extent : segment) + tensor->misalignment;
    char *data = is_dense ? arena_bytes(&t->arena, bytes)
                          : arena_segments(&t->arena, (int)elements_along(x, widest), x->stride[widest], bytes);
    x->data = data + tensor->misalignment;
    if (!tensor->is_output) fill(t, x, &tensor->original);
}
