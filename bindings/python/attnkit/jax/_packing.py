"""Packing, unpacking and padding batches of tokens, [B, S] or [B, S, ...] with up to two more axes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays import Array
from .._kinds import Values
from .._library import Error
from .._operator import Operator, checks_names
from .._packing import PACK, UNPACK
from .._values import count, real
from ._arrays import as_array, static
from ._call import Settings
from ._operators import Arrays, read, run
from ._primitive import vary_alike


def _copy(operator: Operator, settings: Settings, arrays: Arrays) -> jax.Array:
    """Packs or unpacks. Given `valid`, the library's pack would write cu_seqlens, and not read it."""
    if operator is PACK and "valid" in arrays:
        arrays = {name: array for name, array in arrays.items() if name != "cu_seqlens"}
    return run(operator, settings, arrays)[operator.results[0]]


_differentiable_copy = jax.custom_vjp(_copy, nondiff_argnums=(0, 1))


def _forward_rule(operator: Operator, settings: Settings, arrays: Arrays) -> Any:
    tables = {name: array for name, array in arrays.items() if name in ("cu_seqlens", "valid")}
    return _copy(operator, settings, arrays), tables


def _backward_rule(operator: Operator, settings: Settings, tables: Arrays, cotangent: jax.Array) -> Any:
    """Each of the two is the other's transpose."""
    transpose = UNPACK if operator is PACK else PACK
    gradient = _copy(transpose, settings, tables | {operator.results[0]: cotangent})
    return (dict.fromkeys(tables) | {transpose.results[0]: gradient},)


_differentiable_copy.defvjp(_forward_rule, _backward_rule)


def _tokens(name: str, value: Array) -> jax.Array:
    array = as_array(name, value)
    if array.ndim < 2:
        raise Error(f"{name} has rank {array.ndim}; expected [B, S, ...]")
    return array


@checks_names
def pack(
    padded: Array, cu_seqlens: Values = None, *, valid: Values = None, total: int | None = None, checked: bool = False
) -> tuple[jax.Array, jax.Array]:
    """Returns (packed [total, ...], cu_seqlens), from each sequence's first tokens or from those that `valid` marks.

    `total` defaults to the number of tokens, and must be given if `cu_seqlens` or `valid` is traced.
    """
    if (cu_seqlens is None) == (valid is None):
        raise Error("pack needs either cu_seqlens or valid")
    if total is None:
        try:
            total = int(np.asarray(cu_seqlens).max(initial=0) if valid is None else np.asarray(valid).sum())
        except jax.errors.TracerArrayConversionError:
            raise Error("total is missing; the result's shape cannot depend on a traced array") from None
    x = _tokens("padded", padded)
    given = {"padded": x, "cu_seqlens": cu_seqlens, "valid": valid, "total": total, "checked": checked}
    settings, arrays = read(PACK, given)
    if valid is not None:
        lengths = jnp.atleast_2d(arrays["valid"]).sum(1, dtype=jnp.int32)
        arrays["cu_seqlens"] = jnp.cumulative_sum(lengths.ravel(), include_initial=True)
    settings += (("length", x.shape[1]),)  # for the gradient
    return _differentiable_copy(PACK, settings, vary_alike(arrays)), arrays["cu_seqlens"]


@checks_names
def unpack(
    packed: Array, cu_seqlens: Values, length: int | None = None, *, valid: Values = None, checked: bool = False
) -> jax.Array:
    """The inverse of `pack`: [B, length, ...], zero where there is no token. `valid` gives the length too."""
    given = {"packed": packed, "cu_seqlens": cu_seqlens, "length": length, "valid": valid, "checked": checked}
    settings, arrays = read(UNPACK, given)
    settings += (("total", len(arrays["packed"])),)  # for the gradient
    return _differentiable_copy(UNPACK, settings, vary_alike(arrays))


@checks_names
def pad_to_block(x: Array, block: int, value: float = 0) -> jax.Array:
    """Extends the token axis to a multiple of `block`. Segment ids want a `value` of -1."""
    array = _tokens("x", x)
    padding = -array.shape[1] % count("block", static("block", block), minimum=1)
    number = real("value", static("value", value))
    with np.errstate(invalid="ignore"):
        filler = np.array(number).astype(array.dtype)
    if not jnp.issubdtype(array.dtype, jnp.floating) and filler != number:
        raise Error(f"value is {value}; expected one that {array.dtype} holds")
    widths = [(0, padding if axis == 1 else 0) for axis in range(array.ndim)]
    return jnp.pad(array, widths, constant_values=filler)  # XLA fuses and differentiates its own
