"""Writing to a KV cache, and merging partial results."""

from collections.abc import Sequence
from typing import Any

from . import _library
from ._arrays import Array, Call
from ._library import MAX_PARTS, CacheArgs, Error, MergeArgs, Tensor


def write_cache(
    k: Array,
    v: Array | None,
    k_cache: Array,
    v_cache: Array | None,
    slots: Array,
    *,
    k_type: Any = None,
    v_type: Any = None,
    k_scale: Array = None,
    v_scale: Array = None,
    threads: int | None = None,
    checked: bool = False,
) -> None:
    """Stores k and v, [T, Hkv, D] or [B, S, Hkv, D], at `slots` of caches [pages, page_size, Hkv, D], in place.

    Slot n is token n % page_size of page n // page_size, and a negative one is skipped. v and v_cache may be None.
    """
    call = Call("k", k, threads, checked)
    args = CacheArgs(call.view("k", k), stream=call.stream)
    args.k_cache = call.view("k_cache", k_cache, stored_as=k_type, output=True)
    args.slots = call.view("slots", slots, dtype="int32")
    if v_cache is not None:
        args.v_cache = call.view("v_cache", v_cache, stored_as=v_type, output=True)
    call.fill(args, None, v=v)
    call.fill(args, "float32", k_scale=k_scale, v_scale=v_scale)
    _library.call("ak_write_cache", call.context, args)


def _merge(call: Call, outs: list[Tensor], lses: list[Tensor], dtype: str | None) -> tuple[Array, Array]:
    shape = outs[0].extents
    out, lse = call.new(shape, dtype), call.new(shape[:-1], "float32")
    args = MergeArgs(len(outs), *((Tensor * len(outs))(*views) for views in (outs, lses)))
    args.out, args.lse, args.stream = call.view("outs[0]", out), call.view("lse", lse), call.stream
    _library.call("ak_merge_attention", call.context, args)
    return out, lse


def merge_attention(outs: Sequence[Array], lses: Sequence[Array], *, threads: int | None = None) -> tuple[Array, Array]:
    """Combines results over disjoint sets of keys into (out, lse) over them all. out has the first part's type."""
    if not len(outs) or len(outs) != len(lses):
        raise Error(f"outs has {len(outs)} parts and lses {len(lses)}; expected as many of each, and at least one")
    call = Call("outs[0]", outs[0], threads)
    out_views = [call.view(f"outs[{n}]", x) for n, x in enumerate(outs)]
    lse_views = [call.view(f"lses[{n}]", x, dtype="float32") for n, x in enumerate(lses)]
    while len(out_views) > MAX_PARTS:
        out, lse = _merge(call, out_views[:MAX_PARTS], lse_views[:MAX_PARTS], "float32")
        out_views[:MAX_PARTS], lse_views[:MAX_PARTS] = [call.view("out", out)], [call.view("lse", lse)]
    out, lse = _merge(call, out_views, lse_views, None)
    return call.result(out), call.result(lse)
