#include <attnkit/attnkit.h>
#include <stdio.h>

int main(void) {
    float q[3][2] = {{1, 0}, {0, 1}, {1, 1}}, k[3][2] = {{1, 0}, {0, 1}, {1, 1}};
    float v[3][2] = {{10, 0}, {0, 10}, {5, 5}}, out[3][2];
    const int64_t shape[] = {1, 3, 1, 2}; // batch, tokens, heads, channels
    ak_attention_args args = {.struct_size = sizeof args,
                              .q = ak_dense_tensor(q, AK_F32, 4, shape),
                              .k = ak_dense_tensor(k, AK_F32, 4, shape),
                              .v = ak_dense_tensor(v, AK_F32, 4, shape),
                              .out = ak_dense_tensor(out, AK_F32, 4, shape),
                              .causal = 1};
    if (ak_flash_attention(NULL, &args) != AK_OK) { // NULL is the CPU
        fprintf(stderr, "%s\n", ak_last_error());
        return 1;
    }
    for (int i = 0; i < 3; i++) printf("%.2f %.2f\n", out[i][0], out[i][1]);
}
