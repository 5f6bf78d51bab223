"""From the attention calls' options to the library's arguments. docs/attention.md defines every option."""

import ctypes
import operator
from collections.abc import Sequence
from typing import Any, Literal, TypedDict

import numpy as np

from ._arrays import Array, Call
from ._library import AttentionArgs, Error, LayoutArgs
from ._splash import SplashMask
from ._values import choice, flag, integer, real, type_code, window_side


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
    dropout: float | None
    seed: Any
    reproducible: bool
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
    _each(real, "scale softcap dropout")
    | _each(flag, "causal batch_invariant")
    | _each(integer, "q_offset causal_block chunk max_q_length max_kv_length")
    | {"compute_type": type_code, "align": lambda name, value: choice(name, value, {"end": 0, "start": 1})}
)


def _layout_args(call: Call, layout: Any, block_size: Any) -> LayoutArgs:
    if not isinstance(block_size, Sequence) or len(block_size) != 2:
        raise Error(f"block_size is {block_size!r}; a layout needs (queries, keys)")
    args = LayoutArgs(*(integer("block_size", size) for size in block_size))
    if isinstance(layout, tuple | list) and len(layout) == 2 and hasattr(layout[0], "__dlpack__"):
        call.fill(args, "int32", counts=layout[0], indices=layout[1])
    else:
        call.fill(args, "bool", blocks=layout)
    return args


def _set_seed(call: Call, args: AttentionArgs, seed: Any) -> None:
    if call.on_gpu and getattr(seed, "is_cuda", False) and seed.numel() == 1 and not seed.is_floating_point():
        import torch  # the seed is its tensor

        call.fill(args, "int32", seed_offset=seed.reshape(1).long().view(torch.int32))
        return
    try:
        args.seed = operator.index(seed.item() if isinstance(seed, np.ndarray) else seed)
    except (TypeError, ValueError):
        raise Error(f"seed is {seed!r}; expected an integer, or an array of one") from None


def read_options(q: Array, k: Array, v: Array, options: AttentionOptions) -> tuple[Call, AttentionArgs]:
    """All the arguments but out and lse."""
    call = Call("q", q, options.get("threads"), options.get("checked"))
    args = AttentionArgs(call.view("q", q))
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
        elif name == "seed":
            _set_seed(call, args, value)
        elif name == "layout":
            args.layout = ctypes.pointer(_layout_args(call, value, options.get("block_size")))
        elif name == "splash_mask":
            if not isinstance(value, SplashMask):
                raise Error(f"splash_mask is a {type(value).__name__}; expected a SplashMask")
            args.splash_mask = value._on(call)
    args.has_scale = options.get("scale") is not None
    return call, args
