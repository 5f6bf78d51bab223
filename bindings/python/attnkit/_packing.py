"""Packing, unpacking and padding batches of tokens, [B, S] or [B, S, ...] with up to two more axes."""

from . import _library
from ._arrays import Array, Call
from ._library import Error, PackArgs, PadArgs, Tensor
from ._values import count, real


def _tokens(call: Call, name: str, array: Array, leading: int) -> tuple[Tensor, tuple[int, ...]]:
    view = call.view(name, array)
    if view.rank < leading:
        raise Error(f"{name} has rank {view.rank}; expected [B, S, ...]")
    return view, view.extents


def pack(
    padded: Array, cu_seqlens: Array = None, *, valid: Array = None, total: int | None = None, checked: bool = False
) -> tuple[Array, Array]:
    """Returns (packed [total, ...], cu_seqlens), from each sequence's first tokens or from those that `valid` marks.

    `total` defaults to the number of tokens, for which a GPU call has to wait.
    """
    if (cu_seqlens is None) == (valid is None):
        raise Error("pack needs either cu_seqlens or valid")
    call = Call("padded", padded, checked=checked)
    view, (batch, _, *rest) = _tokens(call, "padded", padded, 2)
    args = PackArgs(view, stream=call.stream)
    starts = call.new((batch + 1,), "int32") if cu_seqlens is None else cu_seqlens
    call.fill(args, "int32", cu_seqlens=starts)
    call.fill(args, "bool", valid=valid)
    if total is None:
        total = int(call.native("valid", valid, "bool").sum() if cu_seqlens is None else max(starts, default=0))
    packed = call.new((count("total", total), *rest))
    args.packed = call.view("packed", packed, output=True)
    _library.call("ak_pack", call.context, args)
    return call.result(packed), call.result(starts) if cu_seqlens is None else cu_seqlens


def unpack(
    packed: Array, cu_seqlens: Array, length: int | None = None, *, valid: Array = None, checked: bool = False
) -> Array:
    """The inverse of `pack`: [B, length, ...], zero where there is no token. `valid` gives the length too."""
    call = Call("packed", packed, checked=checked)
    view, (_, *rest) = _tokens(call, "packed", packed, 1)
    args = PackArgs(packed=view, stream=call.stream)
    call.fill(args, "int32", cu_seqlens=cu_seqlens)
    call.fill(args, "bool", valid=valid)
    length = args.valid.shape[1] if length is None and valid is not None else count("length", length)
    padded = call.new((max(args.cu_seqlens.shape[0] - 1, 0), length, *rest))
    args.padded = call.view("padded", padded, output=True)
    _library.call("ak_unpack", call.context, args)
    return call.result(padded)


def pad_to_block(x: Array, block: int, value: float = 0) -> Array:
    """Extends the token axis to a multiple of `block`. Segment ids want a `value` of -1."""
    call = Call("x", x)
    view, (batch, length, *rest) = _tokens(call, "x", x, 2)
    out = call.new((batch, length + -length % count("block", block, least=1), *rest))
    args = PadArgs(view, call.view("out", out, output=True), real("value", value), call.stream)
    _library.call("ak_pad", call.context, args)
    return call.result(out)
