// The inputs of attention that ggml has no tensor for.
#pragma once

#include <attnkit/attnkit.h>
#include <ggml.h>

namespace attention {

struct tables {
    int32_t *key_limits; // [B, Sq], where the heads share a mask
    int32_t *kv_lengths; // [B], with kv_rows
    float *slopes;       // [Hq], with ALiBi
};

size_t table_bytes(const ggml_tensor *node);
tables tables_in(char *memory, const ggml_tensor *node);
// Fills this member's share. Where key_limits has a NO_KEY_LIMIT, its other entries may be unset.
void fill_tables(const ggml_tensor *node, const ak_team &team, const tables &tables);

} // namespace attention
