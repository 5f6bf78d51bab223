"""The attention calls. docs/attention.md defines every option."""

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from . import _library
from ._arrays import Array, Call
from ._library import AttentionArgs, Error, LayoutArgs
from ._ring import Ring, Spans
from ._splash import SplashMask
from ._values import choice, flag, integer, real, type_code, window_side

if TYPE_CHECKING:
    from typing_extensions import Unpack


class AttentionOptions(TypedDict, total=False):
    """None leaves any option off."""

    return_lse: bool
    out: Array
    scale: float | None
    softcap: float | None
    bias: Array
    bias_scale: Array
    alibi_slopes: Array
    sinks: Array
    causal: bool
    align: Literal["end", "start"]
    q_offset: int
    causal_block: int | None
    window: tuple[int | None, int | None] | None
    chunk: int | None
    q_positions: Array
    kv_positions: Array
    q_segment_ids: Array
    kv_segment_ids: Array
    q_valid: Array
    kv_valid: Array
    key_limits: Array
    mask: Array
    splash_mask: SplashMask | None
    layout: Any
    block_size: tuple[int, int] | None
    q_lengths: Array
    kv_lengths: Array
    cu_seqlens_q: Array
    cu_seqlens_k: Array
    page_table: Array
    max_q_length: int | None
    max_kv_length: int | None
    k_type: Any
    v_type: Any
    k_scale: Array
    v_scale: Array
    compute_type: Any
    batch_invariant: bool
    threads: int | None
    checked: bool


def _each(value: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), value)


_TENSORS = (
    _each("float32", "bias bias_scale alibi_slopes sinks k_scale v_scale")
    | _each("int32", "q_positions kv_positions q_segment_ids kv_segment_ids key_limits")
    | _each("int32", "q_lengths kv_lengths cu_seqlens_q cu_seqlens_k page_table")
    | _each("bool", "q_valid kv_valid mask")
)
_SCALARS = (
    _each(real, "scale softcap")
    | _each(flag, "causal batch_invariant")
    | _each(integer, "q_offset causal_block chunk max_q_length max_kv_length")
    | {"compute_type": type_code, "align": lambda name, value: choice(name, value, {"end": 0, "start": 1})}
)


def _layout_args(call: Call, layout: Any, block_size: Any) -> LayoutArgs:
    if not isinstance(block_size, Sequence) or len(block_size) != 2:
        raise Error(f"block_size is {block_size!r}; a layout needs (queries, keys)")
    args = LayoutArgs(ctypes.sizeof(LayoutArgs), *(integer("block_size", size) for size in block_size))
    if isinstance(layout, tuple | list) and len(layout) == 2 and hasattr(layout[0], "__dlpack__"):
        call.fill(args, "int32", counts=layout[0], indices=layout[1])
    else:
        call.fill(args, "bool", blocks=layout)
    return args


def _prepare(q: Array, k: Array, v: Array, options: AttentionOptions) -> tuple[Call, AttentionArgs, list[Array]]:
    call = Call("q", q, options.get("threads"), options.get("checked"))
    args = AttentionArgs(ctypes.sizeof(AttentionArgs), call.view("q", q))
    args.k = call.view("k", k, stored_as=options.get("k_type"))
    args.v = call.view("v", v, stored_as=options.get("v_type"))
    for name, value in options.items():
        if name not in AttentionOptions.__annotations__:
            raise Error(f"{name} is no option; expected one of {', '.join(AttentionOptions.__annotations__)}")
        if value is None:
            continue
        if name in _TENSORS:
            setattr(args, name, call.view(name, value, dtype=_TENSORS[name]))
        elif name in _SCALARS:
            setattr(args, name, _SCALARS[name](name, value))
        elif name == "window":
            args.window_left, args.window_right = window_side(value, 0), window_side(value, 1)
            args.has_window_left = args.has_window_right = True
        elif name == "layout":
            args.layout = ctypes.pointer(_layout_args(call, value, options.get("block_size")))
        elif name == "splash_mask":
            if not isinstance(value, SplashMask):
                raise Error(f"splash_mask is a {type(value).__name__}; expected a SplashMask")
            args.splash_mask = value._on(call)
    args.has_scale = options.get("scale") is not None

    rows = tuple(args.q.shape[: args.q.rank - 1])
    zeroed = bool(args.cu_seqlens_q.rank)  # the library leaves rows past the last sequence alone
    results = [options.get("out")]
    if results[0] is None:
        results[0] = call.new((*rows, args.v.shape[args.v.rank - 1]), zeroed=zeroed)
    args.out = call.view("out", results[0], output=True)
    if flag("return_lse", options.get("return_lse") or False):
        results.append(call.new(rows, "float32", zeroed=zeroed))
        args.lse = call.view("lse", results[1], output=True)
    return call, args, results


def flash_attention(q: Array, k: Array, v: Array, **options: "Unpack[AttentionOptions]") -> Array:
    """Exact attention of q [B, Sq, Hq, D] over k [B, Sk, Hkv, D] and v [B, Sk, Hkv, Dv].

    Returns out [B, Sq, Hq, Dv], or (out, lse) with `return_lse=True`. On a GPU it runs on PyTorch's current stream.
    """
    return _run(*_prepare(q, k, v, options), options.get("out"))


def _run(call: Call, args: AttentionArgs, results: list[Array], given_out: Array) -> Array:
    call.lend_workspace(args, "ak_attention_query")
    _library.call("ak_flash_attention", call.context, args)
    results = [x if x is given_out else call.result(x) for x in results]
    return tuple(results) if len(results) > 1 else results[0]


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
    if not isinstance(ring, Ring):
        raise Error(f"ring is a {type(ring).__name__}; expected a Ring")
    try:
        call, args, results = _prepare(q, k, v, options)
        args.ring = ctypes.pointer(
            ring._args(call, () if shared_queries else spans, spans if kv_spans is None else kv_spans, shared_queries)
        )
        call.lend_workspace(args, "ak_attention_query")
    except Exception:
        # A call without tensors is refused on every rank, so none waits for this one.
        _library.load().ak_flash_attention(
            None, AttentionArgs(ctypes.sizeof(AttentionArgs), ring=ctypes.pointer(ring._args(None)))
        )
        raise
    return _run(call, args, results, options.get("out"))


def attention_kernel(q: Array, k: Array, v: Array, **options: "Unpack[AttentionOptions]") -> str:
    """The name of the kernel that `flash_attention` would use."""
    call, args, _results = _prepare(q, k, v, options)
    name = ctypes.c_char_p()
    _library.call("ak_attention_query", call.context, args, None, name)
    return (name.value or b"").decode()
