// ak_pad: lengthens every sequence with tokens of one value. It is an unpacking of sequences that have one length.
#include "dispatch/packing/args.h"

typedef struct pad_request {
    ak_request base;
    ak_packing problem;
} pad_request;

// Gives four bytes that repeat the value in the type.
static ak_status encode_value(int32_t type, double value, uint32_t *pattern) {
    const uint32_t twice = 0x00010001;
    const uint32_t four_times = 0x01010101;
    switch ((ak_type)type) {
    case AK_F32: *pattern = ak_bits_of_float((float)value); break;
    case AK_F16: *pattern = ak_to_f16((float)value) * twice; break;
    case AK_BF16: *pattern = ak_to_bf16((float)value) * twice; break;
    case AK_FP8_E4M3: *pattern = ak_to_fp8((float)value) * four_times; break;
    case AK_BOOL: *pattern = value != 0 ? four_times : 0; break;
    case AK_I32:
        AK_REQUIRE(value >= INT32_MIN && value <= INT32_MAX && value == floor(value),
                   "value is %g; expected an integer of 32 bits", value);
        *pattern = (uint32_t)(int32_t)value;
        break;
    case AK_NONE:
    case AK_Q8_0:
    case AK_Q4_0:
    case AK_Q4_1:
    case AK_Q5_0:
    case AK_Q5_1:
    case AK_IQ4_NL:
    case AK_INT8: break; // already refused
    }
    return AK_OK;
}

static ak_status read_pad(ak_request *base, const void *given) {
    ak_packing *p = &((pad_request *)base)->problem;
    ak_pad_args args;
    AK_TRY(ak_read_struct(&args, sizeof args, given));
    AK_TRY(ak_read_padded(&base->operands, "out", &args.out, AK_OUTPUT, p));
    AK_TRY(ak_read_packed(&base->operands, "x", &args.x, AK_REQUIRED, AK_SHAPE(p->batch, AK_ANY), &args.out, p));
    p->sequences.max_length = (int32_t)args.x.shape[1];
    AK_REQUIRE(p->sequences.max_length <= p->tokens, "out has %d tokens; expected x's %d or more", p->tokens,
               p->sequences.max_length);
    AK_TRY(encode_value(args.out.type, args.value, &p->fill));
    base->operation = (ak_operation){.op = AK_OP_REPACK, .problem = p, .stream = args.stream};
    return AK_OK;
}

ak_status ak_pad(const ak_context *context, const ak_pad_args *args) {
    static const ak_entry_point entry = {.read = read_pad};
    pad_request request;
    return ak_enter(&entry, &request.base, context, args);
}
