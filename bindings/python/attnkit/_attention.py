"""The attention calls, forward and backward."""

import ctypes
import functools
import secrets
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from . import _library
from ._arrays import Array, Call, is_torch
from ._library import TYPES, AttentionArgs, Error, GradientArgs
from ._options import AttentionOptions, read_options
from ._ring import Placement, Ring, Spans
from ._splash import SplashMask
from ._values import flag

if TYPE_CHECKING:
    from typing_extensions import Unpack

Prepared = tuple[Call, AttentionArgs, list[Array]]


def _prepare_forward(q: Array, k: Array, v: Array, options: AttentionOptions) -> Prepared:
    call, args = read_options(q, k, v, options)
    rows = args.q.extents[:-1]
    zeroed = bool(args.cu_seqlens_q.rank)  # the library leaves rows past the last sequence alone
    results = [options.get("out")]
    if results[0] is None:
        results[0] = call.new((*rows, args.v.extents[-1]), zeroed=zeroed)
    args.out = call.view("out", results[0], output=True)
    if flag("return_lse", options.get("return_lse") or False):
        results.append(call.new(rows, "float32", zeroed=zeroed))
        args.lse = call.view("lse", results[1], output=True)
    return call, args, results


def _prepare_backward(arrays: tuple[Array, ...], dsinks: bool, dbias: bool, options: AttentionOptions) -> Prepared:
    dout, dlse, q, k, v, out, lse = arrays
    call, args = read_options(q, k, v, options)
    if args.dropout and options.get("seed") is None:
        raise Error("seed is missing; a backward pass with dropout needs that of the forward one")
    gradients = GradientArgs(call.view("dout", dout))
    gradients.reproducible = flag("reproducible", options.get("reproducible") or False)
    call.fill(args, None, out=out, lse=lse)
    call.fill(gradients, None, dlse=dlse)
    narrow = {TYPES["f16"]: "float16", TYPES["bf16"]: "bfloat16"}
    zeroed = bool(args.cu_seqlens_q.rank or args.cu_seqlens_k.rank)
    results = {
        name: call.new(x.extents, narrow.get(x.type, "float32"), zeroed=zeroed)
        for name, x in (("dq", args.q), ("dk", args.k), ("dv", args.v))
    }
    if flag("return_dsinks", dsinks):
        results["dsinks"] = call.new(args.q.extents[-2:-1], "float32")
    if flag("return_dbias", dbias):
        results["dbias"] = call.new(args.bias.extents, "float32")
    call.fill(gradients, None, output=True, **results)
    args.gradients = ctypes.pointer(gradients)
    return call, args, list(results.values())


def _run(
    function: str, q: Array, prepare: Callable[[], Prepared], placement: Placement | None, given: Array = None
) -> Any:
    try:
        call, args, results = prepare()
        if placement:
            args.ring = ctypes.pointer(placement.args(call))
        call.lend_workspace(args, "ak_attention_query")
    except Exception:
        if placement:
            placement.refuse(q)
        raise
    _library.call(function, call.context, args)
    results = [x if x is given else call.result(x) for x in results]
    return tuple(results) if len(results) > 1 else results[0]


def _forward(q: Array, k: Array, v: Array, options: AttentionOptions, placement: Placement | None = None) -> Any:
    return _run("ak_flash_attention", q, lambda: _prepare_forward(q, k, v, options), placement, options.get("out"))


def _backward(
    arrays: tuple[Array, ...], dsinks: bool, dbias: bool, options: AttentionOptions, placement: Placement | None
) -> tuple[Array, ...]:
    return tuple(
        _run("ak_attention_backward", arrays[2], lambda: _prepare_backward(arrays, dsinks, dbias, options), placement)
    )


def _attend(q: Array, k: Array, v: Array, options: AttentionOptions, placement: Placement | None = None) -> Any:
    torch = sys.modules["torch"] if is_torch(q) else None
    if options.get("dropout") and options.get("seed") is None:
        # PyTorch's generators follow manual_seed, checkpointing and graph replays. Ranks must be given one seed.
        fresh = torch.randint(2**62, (1,), device="cpu" if placement else q.device) if torch else secrets.randbits(64)
        options = options | {"seed": fresh}
    tracked = any(getattr(x, "requires_grad", False) for x in (q, k, v, *options.values()))
    if not (torch and tracked and torch.is_grad_enabled()):
        return _forward(q, k, v, options, placement)
    from ._autograd import attend

    passes = (functools.partial(function, placement=placement) for function in (_forward, _backward))
    return attend(*passes, q=q, k=k, v=v, options=dict(options))


def flash_attention(q: Array, k: Array, v: Array, **options: "Unpack[AttentionOptions]") -> Array:
    """Exact attention of q [B, Sq, Hq, D] over k [B, Sk, Hkv, D] and v [B, Sk, Hkv, Dv].

    Returns out [B, Sq, Hq, Dv], or (out, lse) with `return_lse=True`. On a GPU it runs on PyTorch's current stream.
    """
    return _attend(q, k, v, options)


def splash_attention(q: Array, k: Array, v: Array, splash_mask: SplashMask, **options: Any) -> Array:
    """`flash_attention` under a mask that is known ahead."""
    if splash_mask is None:
        raise Error("splash_mask is None; expected a SplashMask")
    return flash_attention(q, k, v, splash_mask=splash_mask, **options)


def blocksparse_attention(
    q: Array, k: Array, v: Array, layout: Any, *, block_size: tuple[int, int], **options: Any
) -> Array:
    """`flash_attention` over the blocks of `layout`: booleans [B, H, rows, columns], or (counts, indices)."""
    if layout is None:
        raise Error("layout is None; expected booleans, or (counts, indices)")
    return flash_attention(q, k, v, layout=layout, block_size=block_size, **options)


def ring_attention(
    q: Array,
    k: Array,
    v: Array,
    ring: Ring,
    *,
    spans: Spans = (),
    kv_spans: Spans | None = None,
    shared_queries: bool = False,
    **options: "Unpack[AttentionOptions]",
) -> Array:
    """This rank's rows of the attention over all ranks' shards, which follow each other unless `spans` places them.

    `kv_spans` places K and V apart from q. With `shared_queries` all ranks give the same q, and get the same out.
    """
    return _attend(q, k, v, options, Placement(ring, spans, kv_spans, shared_queries))


def flash_attention_backward(
    dout: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    *,
    dlse: Array = None,
    return_dsinks: bool = False,
    return_dbias: bool = False,
    ring: Ring | None = None,
    spans: Spans = (),
    kv_spans: Spans | None = None,
    **options: Any,
) -> tuple[Array, ...]:
    """(dq, dk, dv) of any of the attention calls, given its options; then dsinks and dbias in f32, if asked for."""
    placement = None if ring is None else Placement(ring, spans, kv_spans)
    return _backward(
        (dout, dlse, q, k, v, out, lse), return_dsinks, return_dbias, cast(AttentionOptions, options), placement
    )


def attention_kernel(q: Array, k: Array, v: Array, **options: "Unpack[AttentionOptions]") -> str:
    """The name of the kernel that `flash_attention` would use."""
    call, args, _results = _prepare_forward(q, k, v, options)
    name = ctypes.c_char_p()
    _library.call("ak_attention_query", call.context, args, None, name)
    return (name.value or b"").decode()
