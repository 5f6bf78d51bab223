#include "matrix.h"

#include <attnkit/attnkit.h>

extern "C" {
#include "harness/numbers.h"
}

#include <vector>

namespace emulator {
namespace {

std::vector<float> all_values(ak_type type) {
    std::vector<float> values;
    for (uint32_t code = 0; code < 65536; code++) {
        uint16_t bits = code;
        double x;
        decode_row(type, &bits, 1, &x);
        values.push_back(x);
    }
    return values;
}

} // namespace

template <typename Layout, bool kBrainFloat> void multiply(void *const *lanes) {
    static const std::vector<float> value_of = all_values(kBrainFloat ? AK_BF16 : AK_F16);
    constexpr int kColumns = Layout::kD * Layout::kLanes / 16, kDistinctLanes = 256 / Layout::kA;
    float a[16][16], b[16][kColumns], d[16][kColumns] = {};
    for (int lane = 0; lane < Layout::kLanes; lane++) {
        const Product &own = *static_cast<Product *>(lanes[lane]),
                      &twin = *static_cast<Product *>(lanes[lane % kDistinctLanes]);
        if (&own != &twin && (memcmp(own.a, twin.a, 2 * Layout::kA) || memcmp(own.b, twin.b, 2 * Layout::kB)))
            fault("the halves of a wave disagree on an operand");
        for (int n = 0; n < Layout::kA; n++)
            a[Layout::a(lane, n).row][Layout::a(lane, n).column] = value_of[static_cast<const uint16_t *>(own.a)[n]];
        for (int n = 0; n < Layout::kB; n++)
            b[Layout::b(lane, n).row][Layout::b(lane, n).column] = value_of[static_cast<const uint16_t *>(own.b)[n]];
    }
    for (int i = 0; i < 16; i++)
        for (int k = 0; k < 16; k++)
            for (int j = 0; j < kColumns; j++) d[i][j] += a[i][k] * b[k][j];
    for (int lane = 0; lane < Layout::kLanes; lane++)
        for (int n = 0; n < Layout::kD; n++)
            static_cast<Product *>(lanes[lane])->d[n] += d[Layout::d(lane, n).row][Layout::d(lane, n).column];
}

template void multiply<Mfma, false>(void *const *);
template void multiply<Mfma, true>(void *const *);
template void multiply<Wmma, false>(void *const *);
template void multiply<Wmma, true>(void *const *);
template void multiply<Mma, false>(void *const *);
template void multiply<Mma, true>(void *const *);

} // namespace emulator
