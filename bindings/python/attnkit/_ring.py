"""Rings of processes that share a sequence."""

import ctypes
import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import _library
from ._arrays import Array, Call
from ._library import MAX_SPANS, AttentionArgs, Error, RingArgs, ShardArgs, Span
from ._values import choice, count, flag, integer

Spans = Sequence[tuple[int, int]]


@functools.cache
def _mpi() -> ctypes.CDLL:
    _library.load()
    try:
        library = ctypes.CDLL(str(Path(_library.library_path()).with_name("libattnkit_mpi.so.0")))
    except OSError as error:
        raise Error(f"the MPI transport did not load ({error}); build attnkit where MPI is installed") from None
    library.ak_mpi_transport_create_f.restype = ctypes.c_char_p
    return library


def _fill_spans(to: Any, name: str, spans: Spans) -> None:
    if not isinstance(spans, Sequence) or len(spans) > MAX_SPANS or any(len(span) != 2 for span in spans):
        raise Error(f"{name} is {spans!r}; expected up to {MAX_SPANS} of (start, length)")
    to[: len(spans)] = [Span(integer(name, start), integer(name, length)) for start, length in spans]


class Ring:
    """The ranks of an mpi4py communicator, or this process alone. All ranks make the same calls on it."""

    def __init__(self, comm: Any = None, *, gpu_aware: bool = False) -> None:
        if comm is not None and not hasattr(comm, "py2f"):
            raise Error(f"comm is a {type(comm).__name__}; expected an mpi4py communicator")
        self.rank: int = 0 if comm is None else comm.Get_rank()
        self.size: int = 1 if comm is None else comm.Get_size()
        self._comm = comm
        self._gpu_aware = flag("gpu_aware", gpu_aware)
        self._transports: dict[str, ctypes.c_void_p] = {}

    def spans(self, length: int, sharding: str = "contiguous", rank: int | None = None) -> list[tuple[int, int]]:
        """A rank's (start, length) spans of a sequence, "contiguous" or "zigzag"."""
        spans, kind = (Span * MAX_SPANS)(), choice("sharding", sharding, {"contiguous": 0, "zigzag": 1})
        rank = self.rank if rank is None else integer("rank", rank)
        _library.call("ak_shard_spans", kind, integer("length", length), rank, self.size, spans, ctypes.c_int32())
        return [(span.start, span.length) for span in spans[: kind + 1]]

    def _args(self, call: Call | None, q_spans: Spans = (), kv_spans: Spans = (), shared: bool = False) -> RingArgs:
        device = call.device if call else next(iter(self._transports), "cpu")
        if self._comm is not None and device not in self._transports:
            made = ctypes.c_void_p()
            if trouble := _mpi().ak_mpi_transport_create_f(
                call and call.context, self._comm.py2f(), self._gpu_aware, ctypes.byref(made)
            ):
                raise Error(trouble.decode(errors="replace"))
            weakref.finalize(self, _mpi().ak_mpi_transport_destroy, made)
            self._transports[device] = made
        args = RingArgs(self._transports.get(device))
        args.shared_queries = flag("shared_queries", shared)
        _fill_spans(args.q_spans, "q_spans", q_spans)
        _fill_spans(args.kv_spans, "kv_spans", kv_spans)
        return args


@dataclass(frozen=True)
class Placement:
    """Where a call's shards lie in a ring."""

    ring: Ring
    spans: Spans
    kv_spans: Spans | None
    shared_queries: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.ring, Ring):
            raise Error(f"ring is a {type(self.ring).__name__}; expected a Ring")

    def args(self, call: Call) -> RingArgs:
        kv_spans = self.spans if self.kv_spans is None else self.kv_spans
        return self.ring._args(call, () if self.shared_queries else self.spans, kv_spans, self.shared_queries)

    def refuse(self, q: Array) -> None:
        """Makes a call without tensors, which is refused on every rank, so that none waits for this one."""
        try:
            call = Call("q", q)  # the others are at the transport for their q's device
        except Error:
            call = None
        args = AttentionArgs(ring=ctypes.pointer(self.ring._args(call)))
        _library.load().ak_flash_attention(call and call.context, args)


def _shard_args(call: Call, spans: Spans) -> ShardArgs:
    args = ShardArgs(stream=call.stream)
    _fill_spans(args.spans, "spans", spans)
    return args


def shard(whole: Array, spans: Spans) -> Array:
    """The spans' tokens of [B, S, ...], one after another."""
    call = Call("whole", whole)
    args = _shard_args(call, spans)
    args.whole = call.view("whole", whole)
    tokens = sum(count("a span's length", span.length) for span in args.spans)
    part = call.new((args.whole.shape[0], min(tokens, MAX_SPANS * args.whole.shape[1]), *args.whole.extents[2:]))
    args.shard = call.view("shard", part, output=True)
    _library.call("ak_shard", call.context, args)
    return call.result(part)


def unshard(part: Array, spans: Spans, whole: Array) -> Array:
    """Copies a shard to its places in `whole`, and returns that."""
    call = Call("shard", part)
    args = _shard_args(call, spans)
    args.shard, args.whole = call.view("shard", part), call.view("whole", whole, output=True)
    _library.call("ak_unshard", call.context, args)
    return whole
