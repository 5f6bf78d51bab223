// Gathers the kernels of the ISA that this file is compiled for.
#include "cpu/kernels.h"
#include "cpu/rows.h"

extern const ak_cpu_kernel AK_FOR_ISA(ak_prefill), AK_FOR_ISA(ak_decode);
extern const ak_ssd_kernel AK_FOR_ISA(ak_ssd);

static void add_row(float *sums, float factor, int32_t type, const char *row, int count) {
    float values[AK_MAX_HEAD_SIZE];
    read_row(type, values, row, count);
    for (int i = 0; i < count; i++) sums[i] += factor * values[i];
}

const ak_cpu_isa AK_FOR_ISA(ak_isa) = {
    AK_ISA_NAME, &AK_FOR_ISA(ak_prefill), &AK_FOR_ISA(ak_decode), &AK_FOR_ISA(ak_ssd), {add_row, write_row}};
