#include "numbers.h"

#include <math.h>
#include <string.h>

enum { POOL = 1 << 16 };

typedef struct format {
    int exponent_bits, mantissa_bits;
} format;

static const format formats[] = {[AK_F16] = {5, 10}, [AK_BF16] = {8, 7}, [AK_FP8_E4M3] = {4, 3}};

// Decoding by table and drawing from a pool keep the bench's large cases quick.
static float decoded[AK_FP8_E4M3 + 1][POOL];
static unsigned char normals[AK_FP8_E4M3 + 1][POOL][4];

const char *type_name(ak_type type) {
    static const char *const names[] = {"none", "f32", "f16", "bf16", "fp8", "q8_0", "q4_0", "i32", "bool"};
    return names[type];
}

int64_t bytes_of(ak_type type, int64_t count) {
    static const int per_32_values[] = {0, 128, 64, 64, 32, 34, 18, 128, 32};
    return count * per_32_values[type] / 32;
}

static double decode_code(ak_type type, int code) {
    format f = formats[type];
    int top = (1 << f.exponent_bits) - 1, one = 1 << f.mantissa_bits;
    int exponent = code / one & top, mantissa = code % one;
    double magnitude = ldexp(exponent ? one + mantissa : 2 * mantissa, exponent - top / 2 - f.mantissa_bits);
    if (exponent == top && type != AK_FP8_E4M3) magnitude = mantissa ? NAN : INFINITY;
    if (exponent == top && type == AK_FP8_E4M3 && mantissa == 7) magnitude = NAN;
    return code >> (f.exponent_bits + f.mantissa_bits) & 1 ? -magnitude : magnitude;
}

static int encode_code(ak_type type, double x) {
    format f = formats[type];
    int bits = f.exponent_bits + f.mantissa_bits, top = (1 << f.exponent_bits) - 1, least = 1 - top / 2;
    if (isnan(x)) return (1 << bits) - 1;
    int exponent = x == 0 ? least : (int)fmin(fmax(logb(x), least), top);
    double code = ldexp(exponent - least, f.mantissa_bits) + rint(ldexp(fabs(x), f.mantissa_bits - exponent));
    return (int)fmin(code, type == AK_FP8_E4M3 ? 0x7e : top << f.mantissa_bits) | (signbit(x) ? 1 << bits : 0);
}

void encode(ak_type type, void *to, double x) {
    switch (type) {
    case AK_F32: *(float *)to = (float)x; break;
    case AK_I32: *(int32_t *)to = (int32_t)x; break;
    case AK_BOOL: *(uint8_t *)to = x != 0; break;
    case AK_FP8_E4M3: *(uint8_t *)to = (uint8_t)encode_code(type, x); break;
    default: *(uint16_t *)to = (uint16_t)encode_code(type, x); break;
    }
}

static double decode_quantised(ak_type type, const uint8_t *row, int i) {
    const uint8_t *block = row + bytes_of(type, i - i % 32), *codes = block + 2;
    int n = i % 32, code = type == AK_Q8_0 ? (int8_t)codes[n] : (n < 16 ? codes[n] % 16 : codes[n - 16] / 16) - 8;
    return (double)decoded[AK_F16][block[0] + 256 * block[1]] * code;
}

#define EACH(value)                                                                                                    \
    for (int i = 0; i < count; i++) values[i] = (value);                                                               \
    break

void decode_row(ak_type type, const void *row, int count, double *values) {
    switch (type) {
    case AK_F32: EACH(((const float *)row)[i]);
    case AK_I32: EACH(((const int32_t *)row)[i]);
    case AK_BOOL: EACH(((const uint8_t *)row)[i] != 0);
    case AK_F16:
    case AK_BF16: EACH(decoded[type][((const uint16_t *)row)[i]]);
    case AK_FP8_E4M3: EACH(decoded[type][((const uint8_t *)row)[i]]);
    default: EACH(decode_quantised(type, row, i));
    }
}

// The reference spends its time here, and one sum would wait for every addition.
double dot(const double *a, const double *b, int count) {
    double sums[8] = {0};
    int i = 0;
    for (; i + 8 <= count; i += 8)
        for (int n = 0; n < 8; n++) sums[n] += a[i + n] * b[i + n];
    for (; i < count; i++) *sums += a[i] * b[i];
    return sums[0] + sums[1] + (sums[2] + sums[3]) + (sums[4] + sums[5] + (sums[6] + sums[7]));
}

// Within half a step of the cache's type; q4_0's far end is a whole step from its last code.
bool is_rounded(ak_type type, const void *row, ak_type cache_type, const void *cache_row, int count, double scale) {
    static const double steps[] = {[AK_F32] = 0x1p-22, 0x1p-11, 0x1p-8, 0x1p-4, 0.5 / 127 + 1e-3, 1.0 / 8 + 1e-3};
    double given[AK_MAX_HEAD_SIZE] = {0}, stored[AK_MAX_HEAD_SIZE];
    decode_row(type, row, count, given), decode_row(cache_type, cache_row, count, stored);
    for (int i = 0; i < count; i++) {
        double largest = fmax(fabs(given[i] / scale), 0x1p-6);
        for (int j = 0; j < 32 && cache_type >= AK_Q8_0; j++)
            largest = fmax(largest, fabs(given[i / 32 * 32 + j] / scale));
        if (!(fabs(stored[i] - given[i] / scale) <= 1.001 * steps[cache_type] * largest)) return false;
    }
    return true;
}

// SplitMix64.
uint64_t random_bits(rng *r) {
    uint64_t z = r->state += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
}

int random_int(rng *r, int low, int high) { return low + (int)(random_bits(r) % (uint64_t)(high - low + 1)); }

bool random_chance(rng *r, int percent) { return random_int(r, 0, 99) < percent; }

void fill_random(rng *r, ak_type type, void *row, int count) {
    unsigned char *bytes = row;
    if (type == AK_Q8_0 || type == AK_Q4_0) {
        for (int64_t i = 0; i < bytes_of(type, count); i++) bytes[i] = (unsigned char)random_bits(r);
        for (int i = 0; i < count; i += 32)
            encode(AK_F16, bytes + bytes_of(type, i), random_int(r, -200, 200) / (type == AK_Q8_0 ? 8500.0 : 530.0));
        return;
    }
    for (int64_t i = 0, size = bytes_of(type, 1); i < count; i++) {
        const unsigned char *value = normals[type][random_bits(r) % POOL];
        for (int byte = 0; byte < size; byte++) *bytes++ = value[byte];
    }
}

__attribute__((constructor)) static void fill_tables(void) {
    rng r = {1};
    for (int i = 0; i < POOL; i++) {
        double radius = sqrt(-2 * log((i + 0.5) / POOL)), normal = radius * cos(random_int(&r, 0, POOL) * M_PI / POOL);
        for (ak_type type = AK_F32; type <= AK_FP8_E4M3; type++) {
            encode(type, normals[type][i], normal);
            if (type != AK_F32) decoded[type][i] = (float)decode_code(type, i);
        }
    }
}
