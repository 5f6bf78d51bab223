"""Packing, unpacking and padding batches of tokens, [B, S] or [B, S, ...] with up to two more axes."""

from typing import Any

from ._arrays import Arguments, ArrayT, new
from ._kinds import BOOLEANS, FLAG, INDICES, INTEGER, REAL, ROWS, Values
from ._library import Error
from ._operator import Operator, checks_names
from ._values import count


def _check_rank(name: str, array: Any, min_rank: int) -> None:
    if array.ndim < min_rank:
        raise Error(f"{name} has rank {array.ndim}; expected {min_rank} or more")


def _extent(name: str, arguments: Arguments, minimum: int = 0) -> Any:
    """A size that the caller gave. A symbolic one is checked when the graph runs."""
    value = arguments.get(name)
    return count(name, value, minimum) if value is None or type(value) is int else value


def _allocate_packed(padded: Any, arguments: Arguments) -> Arguments:
    _check_rank("padded", padded, 2)
    batch, _, *token_shape = padded.shape
    if "total" in arguments:
        total = _extent("total", arguments)
    elif "valid" in arguments:
        total = (arguments["valid"] != 0).sum().item()
    else:
        total = arguments["cu_seqlens"].reshape(-1)[-1:].clip(0).sum().item()
    results = {"packed": new(padded, (total, *token_shape))}
    if "valid" in arguments:
        results["cu_seqlens"] = new(padded, (batch + 1,), "int32")
    return results


def _allocate_padded(packed: Any, arguments: Arguments) -> Arguments:
    _check_rank("packed", packed, 1)
    _check_rank("cu_seqlens", arguments["cu_seqlens"], 1)
    batch = max(arguments["cu_seqlens"].shape[0] - 1, 0)
    if "length" not in arguments and "valid" in arguments:
        _check_rank("valid", arguments["valid"], 2)
        length = arguments["valid"].shape[1]
    else:
        length = _extent("length", arguments)
    return {"padded": new(packed, (batch, length, *packed.shape[1:]))}


def _allocate_blocks(x: Any, arguments: Arguments) -> Arguments:
    _check_rank("x", x, 2)
    batch, length, *token_shape = x.shape
    block = _extent("block", arguments, minimum=1)
    return {"out": new(x, (batch, (length + block - 1) // block * block, *token_shape))}


PACK = Operator(
    "pack",
    "ak_pack",
    inputs={"padded": ROWS},
    options={"cu_seqlens": INDICES, "valid": BOOLEANS, "total": INTEGER, "checked": FLAG},
    results=("packed", "cu_seqlens"),
    allocate=_allocate_packed,
    query="ak_pack_query",
)
UNPACK = Operator(
    "unpack",
    "ak_unpack",
    inputs={"packed": ROWS, "cu_seqlens": INDICES},
    options={"length": INTEGER, "valid": BOOLEANS, "checked": FLAG},
    results=("padded",),
    allocate=_allocate_padded,
    query="ak_unpack_query",
)
PAD = Operator(
    "pad_to_block",
    "ak_pad",
    inputs={"x": ROWS, "block": INTEGER, "value": REAL},
    options={},
    results=("out",),
    allocate=_allocate_blocks,
)


@checks_names
def pack(
    padded: ArrayT, cu_seqlens: Values = None, *, valid: Values = None, total: int | None = None, checked: bool = False
) -> tuple[ArrayT, Any]:
    """Returns (packed [total, ...], cu_seqlens), from each sequence's first tokens or from those that `valid` marks.

    `total` defaults to the number of tokens, for which a GPU call has to wait.
    """
    if (cu_seqlens is None) == (valid is None):
        raise Error("pack needs either cu_seqlens or valid")
    given = {"padded": padded, "cu_seqlens": cu_seqlens, "valid": valid, "total": total, "checked": checked}
    results = PACK.call(padded, given)
    return results["packed"], results["cu_seqlens"] if cu_seqlens is None else cu_seqlens


@checks_names
def unpack(
    packed: ArrayT, cu_seqlens: Values, length: int | None = None, *, valid: Values = None, checked: bool = False
) -> ArrayT:
    """The inverse of `pack`: [B, length, ...], zero where there is no token. `valid` gives the length too."""
    given = {"packed": packed, "cu_seqlens": cu_seqlens, "length": length, "valid": valid, "checked": checked}
    padded: ArrayT = UNPACK.call(packed, given)["padded"]
    return padded


@checks_names
def pad_to_block(x: ArrayT, block: int, value: float = 0) -> ArrayT:
    """Extends the token axis to a multiple of `block`. Segment ids want a `value` of -1."""
    out: ArrayT = PAD.call(x, {"x": x, "block": block, "value": value})["out"]
    return out
