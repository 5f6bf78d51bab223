"""Writing to a KV cache, and merging partial results."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._arrays import Array
from .._header import MAX_PARTS
from .._kinds import Values
from .._library import Error
from .._operator import Unpack, checks_names, lists_options
from .._serving import MERGE, WRITE_CACHE, CacheOptions
from ._arrays import as_array
from ._call import Folding
from ._operators import read, run
from ._primitive import vary_alike


@lists_options(CacheOptions)
def write_cache(
    k: Array, v: Array | None, k_cache: Array, v_cache: Array | None, slots: Values, **options: Unpack[CacheOptions]
) -> tuple[jax.Array, jax.Array | None]:
    """Returns (k_cache, v_cache) with k and v, [T, Hkv, D] or [B, S, Hkv, D], stored at `slots`.

    The caches are [pages, page_size, Hkv, D], and are copied unless jit may reuse them, as it may donated ones. Slot n
    is token n % page_size of page n // page_size, and a negative one is skipped. v and v_cache may be None.
    """
    given = {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": slots, **options}
    results = run(WRITE_CACHE, *read(WRITE_CACHE, given))
    return results["k_cache"], results.get("v_cache")


def _merge(dtype: Any, threads: int | None, outs: list[jax.Array], lses: list[jax.Array]) -> tuple[jax.Array, ...]:
    """Merges up to MAX_PARTS parts."""
    given = {"outs": outs, "lses": lses, "count": len(outs), "out_dtype": dtype, "threads": threads}
    results = run(MERGE, *read(MERGE, given), folding=lambda arrays, _: Folding(frozenset(arrays)))
    return results["out"], results["lse"]


_differentiable_merge = jax.custom_vjp(_merge, nondiff_argnums=(0, 1))


def _forward_rule(dtype: Any, threads: int | None, outs: list[jax.Array], lses: list[jax.Array]) -> Any:
    return _merge(dtype, threads, outs, lses), (outs, lses)


def _backward_rule(_dtype: Any, _threads: int | None, saved: Any, cotangents: Any) -> Any:
    """out is the sum of weight * part, where the weights are softmax(lses), and d lse / d lses is the weights too."""
    outs, lses = saved
    dout, dlse = cotangents
    dout = dout.astype("float32")
    logits = jnp.stack(lses)
    counts = logits != -jnp.inf  # a part that drops out may hold anything
    weights = jax.nn.softmax(logits, axis=0, where=counts)
    dweights = jnp.where(counts, jnp.stack([(dout * part).sum(-1) for part in outs]), 0)
    dlses = weights * (dweights - (weights * dweights).sum(0) + dlse)
    douts = [(weights[n, ..., None] * dout).astype(part.dtype) for n, part in enumerate(outs)]
    return douts, list(jnp.where(counts, dlses, 0))


_differentiable_merge.defvjp(_forward_rule, _backward_rule)


@checks_names
def merge_attention(
    outs: Sequence[Array] | jax.Array, lses: Sequence[Array] | jax.Array, *, threads: int | None = None
) -> tuple[jax.Array, jax.Array]:
    """Combines results over disjoint sets of keys into (out, lse) over them all. out has the first part's type."""
    count = len(outs)
    if count == 0 or count != len(lses):
        raise Error(f"outs has {count} parts and lses {len(lses)}; expected as many of each, and at least one")
    arrays = {f"outs[{n}]": as_array(f"outs[{n}]", x) for n, x in enumerate(outs)}
    arrays |= {f"lses[{n}]": as_array(f"lses[{n}]", x, "float32") for n, x in enumerate(lses)}
    parts = list(vary_alike(arrays).values())
    out_parts, lse_parts = parts[:count], parts[count:]

    dtype = out_parts[0].dtype if count > MAX_PARTS else None
    while len(out_parts) > MAX_PARTS:  # the first parts become one, in f32 so that only the last result is rounded
        out, lse = _differentiable_merge("float32", threads, out_parts[:MAX_PARTS], lse_parts[:MAX_PARTS])
        out_parts[:MAX_PARTS] = [out]
        lse_parts[:MAX_PARTS] = [lse]
    out, lse = _differentiable_merge(dtype, threads, out_parts, lse_parts)
    return out, lse
