// One query over two keys, on the best device that is here, without linking a GPU runtime.
#include <attnkit/attnkit.h>

#include <cmath>
#include <cstdio>
#include <memory>
#include <stdexcept>

static void check(ak_status status) {
    if (status != AK_OK) throw std::runtime_error(ak_last_error());
}

int main() try {
    ak_context *context;
    check(ak_context_create(nullptr, &context));
    std::unique_ptr<ak_context, decltype(&ak_context_destroy)> owner(context, ak_context_destroy);

    float host[] = {/* q */ 1, /* k */ 0, std::log(3.0f), /* v */ 4, 8, /* out */ 0}, *device;
    check(ak_allocate(context, sizeof host, reinterpret_cast<void **>(&device)));
    check(ak_copy(context, device, host, sizeof host, nullptr));
    auto tokens = [&](int first, int64_t count) {
        const int64_t shape[] = {1, count, 1, 1}; // batch, tokens, heads, channels
        return ak_dense_tensor(device + first, AK_F32, 4, shape);
    };
    ak_attention_args args = {};
    args.struct_size = sizeof args;
    args.q = tokens(0, 1), args.k = tokens(1, 2), args.v = tokens(3, 2), args.out = tokens(5, 1);
    check(ak_flash_attention(context, &args));
    check(ak_copy(context, host, device, sizeof host, nullptr));
    ak_free(context, device);

    std::printf("%.2f on %s\n", host[5], ak_context_description(context));
    return !(std::abs(host[5] - 7) < 1e-5f); // the weights are 1/4 and 3/4
} catch (const std::exception &error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}
