"""libattnkit as attnkit.h declares it."""

import ctypes
import functools
import os
import sys
from ctypes import POINTER, c_char_p, c_float, c_int32, c_int64, c_uint64, c_void_p
from pathlib import Path
from typing import Any, ClassVar

TYPES = {"f32": 1, "f16": 2, "bf16": 3, "fp8_e4m3": 4, "q8_0": 5, "q4_0": 6, "i32": 7, "bool": 8}
BACKENDS = {"cpu": 1, "cuda": 2, "hip": 3}
MAX_RANK = 4
MAX_PARTS = 32
MAX_SPANS = 8


class Error(Exception):
    """A call was refused or failed. The message names the cause."""


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Tensor(ctypes.Structure):
    _fields_ = (("data", c_void_p), *_fields(c_int32, "type rank"), *_fields(c_int64 * MAX_RANK, "shape stride"))

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple(self.shape[: self.rank])


class Args(ctypes.Structure):
    _fields_: ClassVar[Any] = (("struct_size", c_uint64),)

    def __init__(self, *values: Any, **named: Any) -> None:
        super().__init__(ctypes.sizeof(self), *values, **named)


class ContextArgs(Args):
    _fields_ = (
        *_fields(c_int32, "backend device threads checked"),
        *_fields(c_void_p, "parallel_for user"),
        *_fields(c_int32, "products reserved"),
    )


MaskCallback = ctypes.CFUNCTYPE(c_int32, c_void_p, *[c_int32] * 5, POINTER(ctypes.c_uint8))


class MaskPiece(Args):
    owner: Any  # of the dense array


MaskPiece._fields_ = (
    *_fields(c_int32, "kind offset left right size reserved"),
    ("dense", Tensor),
    ("callback", MaskCallback),
    ("user", c_void_p),
    *_fields(POINTER(MaskPiece), "first second"),
)


class SplashArgs(Args):
    _fields_ = (
        *_fields(c_int32, "q_length kv_length"),
        ("heads", c_int64),
        ("pieces", POINTER(POINTER(MaskPiece))),
    )


class LayoutArgs(Args):
    _fields_ = (
        *_fields(c_int32, "q_block kv_block"),
        *_fields(Tensor, "blocks counts indices"),
    )


class Span(ctypes.Structure):
    _fields_ = tuple(_fields(c_int32, "start length"))


class RingArgs(Args):
    _fields_ = (
        ("transport", c_void_p),
        *_fields(Span * MAX_SPANS, "q_spans kv_spans"),
        *_fields(c_int32, "shared_queries reserved"),
    )


class ShardArgs(Args):
    _fields_ = (
        *_fields(Tensor, "whole shard"),
        ("spans", Span * MAX_SPANS),
        ("stream", c_void_p),
    )


class GradientArgs(Args):
    _fields_ = (
        *_fields(Tensor, "dout dlse dq dk dv dsinks dbias"),
        *_fields(c_int32, "reproducible reserved"),
    )


class AttentionArgs(Args):
    _fields_ = (
        *_fields(Tensor, "q k v out lse"),
        *_fields(c_void_p, "stream workspace"),
        ("workspace_size", c_uint64),
        *_fields(Tensor, "cu_seqlens_q cu_seqlens_k page_table q_lengths kv_lengths"),
        *_fields(c_int32, "max_q_length max_kv_length"),
        ("scale", c_float),
        ("has_scale", c_int32),
        ("softcap", c_float),
        ("compute_type", c_int32),
        *_fields(Tensor, "bias bias_scale alibi_slopes sinks k_scale v_scale"),
        *_fields(c_int32, "align q_offset"),
        *_fields(Tensor, "q_positions kv_positions"),
        *_fields(c_int32, "causal causal_block window_left has_window_left window_right has_window_right"),
        *_fields(c_int32, "chunk batch_invariant"),
        *_fields(Tensor, "q_segment_ids kv_segment_ids q_valid kv_valid key_limits mask"),
        ("splash_mask", c_void_p),
        ("layout", POINTER(LayoutArgs)),
        ("ring", POINTER(RingArgs)),
        ("dropout", c_float),
        ("reserved", c_int32),
        ("seed", c_uint64),
        ("seed_offset", Tensor),
        ("gradients", POINTER(GradientArgs)),
        ("team", c_void_p),
    )


class CacheArgs(Args):
    _fields_ = (
        *_fields(Tensor, "k v k_cache v_cache slots k_scale v_scale"),
        *_fields(c_void_p, "stream team"),
    )


class MergeArgs(Args):
    _fields_ = (
        ("count", c_int64),
        *_fields(POINTER(Tensor), "outs lses"),
        *_fields(Tensor, "out lse"),
        *_fields(c_void_p, "stream team"),
    )


class SsdArgs(Args):
    _fields_ = (
        *_fields(Tensor, "x dt A B C out D z dt_bias"),
        *_fields(c_void_p, "stream workspace"),
        ("workspace_size", c_uint64),
        ("dt_softplus", c_int32),
        *_fields(c_float, "dt_min dt_max"),
        *_fields(c_int32, "has_dt_max compute_type chunk_size"),
        *_fields(Tensor, "cu_seqlens cu_chunk_seqlens seq_idx last_chunk_indices"),
        *_fields(Tensor, "initial_states final_states raw_states states state_indices final_state_indices"),
        ("team", c_void_p),
    )


class PackArgs(Args):
    _fields_ = (*_fields(Tensor, "padded packed cu_seqlens valid"), ("stream", c_void_p))


class PadArgs(Args):
    _fields_ = (*_fields(Tensor, "x out"), ("value", ctypes.c_double), ("stream", c_void_p))


_SIGNATURES: dict[str, list[Any]] = {
    "ak_context_create": [POINTER(ContextArgs), POINTER(c_void_p)],
    "ak_flash_attention": [c_void_p, POINTER(AttentionArgs)],
    "ak_attention_backward": [c_void_p, POINTER(AttentionArgs)],
    "ak_attention_query": [c_void_p, POINTER(AttentionArgs), POINTER(c_uint64), POINTER(c_char_p)],
    "ak_write_cache": [c_void_p, POINTER(CacheArgs)],
    "ak_merge_attention": [c_void_p, POINTER(MergeArgs)],
    "ak_splash_mask_create": [c_void_p, POINTER(SplashArgs), POINTER(c_void_p)],
    "ak_splash_mask_destroy": [c_void_p],
    "ak_splash_mask_density": [c_void_p],
    "ak_splash_mask_draw": [c_void_p, c_int32, c_int32, c_int32, c_void_p],
    "ak_ssd_scan": [c_void_p, POINTER(SsdArgs)],
    "ak_ssd_step": [c_void_p, POINTER(SsdArgs)],
    "ak_ssd_query": [c_void_p, POINTER(SsdArgs), POINTER(c_uint64), POINTER(c_char_p)],
    "ak_shard_spans": [*[c_int32] * 4, POINTER(Span), POINTER(c_int32)],
    "ak_shard": [c_void_p, POINTER(ShardArgs)],
    "ak_unshard": [c_void_p, POINTER(ShardArgs)],
    "ak_pack": [c_void_p, POINTER(PackArgs)],
    "ak_unpack": [c_void_p, POINTER(PackArgs)],
    "ak_pad": [c_void_p, POINTER(PadArgs)],
}


def library_path() -> str:
    """ATTNKIT_LIBRARY, else the wheel's own, else the build of the checkout that holds this package."""
    installed = (Path(part) / "lib" for part in sys.modules["attnkit"].__path__)  # an editable package has two parts
    folder = next(filter(Path.is_dir, installed), (Path(__file__).parent / "../../../build").resolve())
    return os.environ.get("ATTNKIT_LIBRARY") or str(folder / "libattnkit.so.0")


@functools.cache
def load() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(library_path())
    except OSError as error:
        raise Error(f"libattnkit did not load ({error}); build it, or name it in ATTNKIT_LIBRARY") from None
    library.ak_last_error.restype = c_char_p
    library.ak_splash_mask_density.restype = ctypes.c_double
    for name, arguments in _SIGNATURES.items():
        getattr(library, name).argtypes = arguments
    return library


def call(function: str, *arguments: object) -> None:
    library = load()
    if getattr(library, function)(*arguments):
        raise Error(library.ak_last_error().decode(errors="replace"))


@functools.cache
def context(backend: str, device: int, threads: int, checked: bool) -> c_void_p:
    made = c_void_p()
    call("ak_context_create", ContextArgs(BACKENDS[backend], device, threads, checked), made)
    return made
