"""The Mamba-2 scan and step. docs/ssd.md defines every option."""

from collections.abc import Sequence
from typing import Any

from . import _library
from ._arrays import Array, Call
from ._library import TYPES, Error, SsdArgs
from ._values import flag, integer, real, type_code

_FLOATS = {TYPES["f32"]: "float32", TYPES["f16"]: "float16", TYPES["bf16"]: "bfloat16"}


def _prepare(call: Call, dt_softplus: bool, dt_limit: Any, **arrays: Array) -> SsdArgs:
    args = SsdArgs(stream=call.stream, dt_softplus=flag("dt_softplus", dt_softplus))
    call.fill(args, None, **{name: arrays.pop(name) for name in ("x", "B", "C", "z")})
    call.fill(args, "float32", **arrays)
    if dt_limit is not None:
        if not isinstance(dt_limit, Sequence) or len(dt_limit) != 2:
            raise Error(f"dt_limit is {dt_limit!r}; expected (least, most)")
        args.dt_min, args.dt_max, args.has_dt_max = real("dt_limit", dt_limit[0]), real("dt_limit", dt_limit[1]), True
    return args


def ssd_scan(
    x: Array,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    *,
    D: Array = None,
    z: Array = None,
    dt_bias: Array = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] | None = None,
    cu_seqlens: Array = None,
    chunk_size: int | None = None,
    cu_chunk_seqlens: Array = None,
    seq_idx: Array = None,
    last_chunk_indices: Array = None,
    initial_states: Array = None,
    state_indices: Array = None,
    final_states: Array = None,
    final_state_indices: Array = None,
    return_raw_states: bool = False,
    state_dtype: Any = None,
    compute_type: Any = None,
    out: Array = None,
    threads: int | None = None,
    checked: bool = False,
) -> tuple[Array, ...]:
    """Scans x [T, H, P] with dt [T, H], A [H], and B and C [T, G, N].

    Returns out and the final states [batch, H, P, N], and with `return_raw_states` the state after every chunk.
    `out` and `final_states` may be arrays to fill; `final_state_indices` alone writes into `initial_states`.
    """
    call = Call("x", x, threads, checked)
    args = _prepare(call, dt_softplus, dt_limit, x=x, dt=dt, A=A, B=B, C=C, D=D, z=z, dt_bias=dt_bias)
    call.fill(args, None, initial_states=initial_states)
    call.fill(
        args,
        "int32",
        cu_seqlens=cu_seqlens,
        cu_chunk_seqlens=cu_chunk_seqlens,
        seq_idx=seq_idx,
        last_chunk_indices=last_chunk_indices,
    )
    call.fill(args, "int32", state_indices=state_indices, final_state_indices=final_state_indices)
    args.chunk_size = integer("chunk_size", chunk_size or 0)
    args.compute_type = 0 if compute_type is None else type_code("compute_type", compute_type)
    dtype = _FLOATS.get(type_code("state_dtype", "f32" if state_dtype is None else state_dtype))
    if dtype is None:
        raise Error(f"state_dtype is {state_dtype}; expected float32, float16 or bfloat16")
    if args.x.rank != 3 or args.B.rank != 3:
        raise Error(f"x has rank {args.x.rank} and B {args.B.rank}; expected [T, H, P] and [T, G, N]")

    state = (*args.x.shape[1:3], args.B.shape[2])
    batch = (
        args.last_chunk_indices.shape[0]
        if seq_idx is not None
        else 1
        if cu_seqlens is None
        else args.cu_seqlens.shape[0] - 1
    )
    given = {
        "out": out,
        "final_states": initial_states if final_states is None and final_state_indices is not None else final_states,
    }
    results = dict(given)
    if out is None:  # the library leaves rows past the last sequence alone
        results["out"] = call.new(tuple(args.x.shape[:3]), zeroed=cu_seqlens is not None or seq_idx is not None)
    if results["final_states"] is None and final_state_indices is None:
        results["final_states"] = call.new((max(batch, 0), *state), dtype)
    if flag("return_raw_states", return_raw_states):
        results["raw_states"] = call.new((args.seq_idx.shape[0], *state), dtype)
    call.fill(args, None, output=True, **results)
    call.lend_workspace(args, "ak_ssd_query")
    _library.call("ak_ssd_scan", call.context, args)
    return tuple(array if array is given.get(name) else call.result(array) for name, array in results.items())


def ssd_step(
    states: Array,
    x: Array,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    *,
    D: Array = None,
    z: Array = None,
    dt_bias: Array = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] | None = None,
    state_indices: Array = None,
    final_state_indices: Array = None,
    out: Array = None,
    threads: int | None = None,
    checked: bool = False,
) -> Array:
    """Takes `states` [slots, H, P, N] through x [batch, H, P] or [batch, tokens, H, P], in place. Returns out."""
    call = Call("x", x, threads, checked)
    args = _prepare(call, dt_softplus, dt_limit, x=x, dt=dt, A=A, B=B, C=C, D=D, z=z, dt_bias=dt_bias)
    call.fill(args, "int32", state_indices=state_indices, final_state_indices=final_state_indices)
    result = call.new(args.x.extents) if out is None else out
    call.fill(args, None, output=True, states=states, out=result)
    _library.call("ak_ssd_step", call.context, args)
    return call.result(result) if out is None else out
