// Stores new keys and values in a KV cache: cache[slots[b, i]] = quantise(rows[b, i] / scale).
#include "core/util/cache.h"
#include "cpu/runtime/isa.h"
#include "cpu/runtime/tasks.h"

// Comparisons leave NaN out, and keep the first of equal values.
static ak_quantiser choose_quantiser(int32_t type, const float *values) {
    if (!ak_has_minimum(type)) {
        float extreme = 0;
        for (int i = 0; i < AK_QUANT_BLOCK; i++) extreme = fabsf(values[i]) > fabsf(extreme) ? values[i] : extreme;
        return ak_quantiser_of_extreme(type, extreme);
    }
    float least = INFINITY;
    float greatest = -INFINITY;
    for (int i = 0; i < AK_QUANT_BLOCK; i++) {
        if (values[i] < least) least = values[i];
        if (values[i] > greatest) greatest = values[i];
    }
    return ak_quantiser_of_range(type, least, greatest);
}

static float fit_scale(const float *values, const uint8_t *codes, float first_scale) {
    ak_scale_fit sums = {0};
    for (int i = 0; i < AK_QUANT_BLOCK; i++) {
        ak_scale_fit terms = ak_scale_fit_terms(values[i], codes[i]);
        sums.numerator += terms.numerator;
        sums.denominator += terms.denominator;
    }
    return ak_fitted_scale(sums, first_scale);
}

static void store_codes(int32_t type, uint8_t *block, const uint8_t *codes) {
    uint8_t *to = block + ak_codes_offset(type);
    if (type == AK_Q8_0) {
        memcpy(to, codes, AK_QUANT_BLOCK);
        return;
    }
    for (int i = 0; i < AK_NIBBLE_BYTES; i++) to[i] = (uint8_t)((codes[i] & 15) | codes[AK_NIBBLE_BYTES + i] << 4);
    if (!ak_has_fifth_bits(type)) return;
    uint32_t fifth_bits = 0;
    for (int i = 0; i < AK_QUANT_BLOCK; i++) fifth_bits |= (uint32_t)(codes[i] >> 4) << i;
    memcpy(block + ak_fifth_bits_offset(type), &fifth_bits, sizeof fifth_bits);
}

static void quantise_block(int32_t type, char *block, const float *values) {
    ak_quantiser quantiser = choose_quantiser(type, values);
    uint8_t codes[AK_QUANT_BLOCK];
    for (int i = 0; i < AK_QUANT_BLOCK; i++) codes[i] = ak_block_code(type, values[i], quantiser);
    if (type == AK_IQ4_NL) quantiser.scale = fit_scale(values, codes, quantiser.scale);
    ak_store_quantiser(type, block, quantiser);
    store_codes(type, (uint8_t *)block, codes);
}

static void store_row(const ak_cache_tensor *tensor, ak_cache_row row) {
    int32_t type = tensor->to.type;
    int32_t size = tensor->size;
    float values[AK_MAX_HEAD_SIZE] = {0};
    for (int i = 0; i < size; i++) values[i] = ak_read_float(tensor->from.type, row.from, i) / row.scale;
    if (ak_is_quantised(type)) {
        for (int i = 0; i < size; i += AK_QUANT_BLOCK) quantise_block(type, row.to + ak_row_bytes(type, i), values + i);
    } else {
        for (int i = 0; i < size; i++) ak_store_saturated(type, row.to, i, values[i]);
    }
}

static void store_rows(const void *problem, int64_t first, int64_t end) {
    const ak_cache_write *p = problem;
    for (int64_t n = first; n < end; n++) {
        ak_row_index at = ak_unflatten_row(n, p->tokens, p->heads);
        for (int i = 0; i < p->tensor_count; i++) {
            ak_cache_row row = ak_cache_row_at(p, &p->tensors[i], at);
            if (row.to) store_row(&p->tensors[i], row);
        }
    }
}

static ak_status launch(const ak_kernel *kernel, const ak_call *call, const void *problem) {
    const ak_cache_write *p = problem;
    int64_t rows = (int64_t)p->batch * p->tokens * p->heads;
    int64_t k_and_v_bytes = 2 * ak_row_bytes(AK_F32, p->tensors[0].size);
    ak_run_ranges(call, rows, ak_grain_size(k_and_v_bytes), store_rows, p);
    return AK_OK;
}

AK_DEFINE_PORTABLE_OPERATOR(ak_cpu_write_cache, "write-cache", launch);
