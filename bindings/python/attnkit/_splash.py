"""Splash masks: the algebra, and their compiled form on each device."""

import ctypes
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import _library
from ._arrays import Array, Call
from ._library import Error, MaskCallback, MaskPiece, SplashArgs
from ._values import integer, window_side

_CAUSAL, _LOCAL, _CHUNKED, _PREFIX_LM, _KEYS, _QUERIES, _DENSE, _CALLBACK, _NOT, _AND, _OR = range(1, 12)

Shape = tuple[int, int]


def _piece(kind: int, **fields: Any) -> MaskPiece:
    return MaskPiece(kind, **fields)


class SplashMask:
    """An immutable mask of `shape` (Sq, Sk), for all heads or for each. Join masks with `&`, `|` and `~`.

    Query i stands at i + offset. A mask is compiled once for each device that it is used on.
    """

    def __init__(self, shape: Shape, pieces: list[MaskPiece], failures: Sequence[list[Exception]] = ()) -> None:
        if not isinstance(shape, Sequence) or len(shape) != 2:
            raise Error(f"shape is {shape!r}; expected (q_length, kv_length)")
        self.shape = (integer("shape", shape[0]), integer("shape", shape[1]))
        self._pieces = pieces
        self._failures = failures  # where callbacks leave their exceptions, which cannot pass through C
        self._compiled: dict[str, ctypes.c_void_p] = {}

    @classmethod
    def _structured(cls, shape: Shape, kind: int, **numbers: int) -> "SplashMask":
        return cls(shape, [_piece(kind, **{name: integer(name, x) for name, x in numbers.items()})])

    @classmethod
    def causal(cls, shape: Shape, offset: int = 0) -> "SplashMask":
        return cls._structured(shape, _CAUSAL, offset=offset)

    @classmethod
    def local(cls, shape: Shape, window: tuple[int | None, int | None], offset: int = 0) -> "SplashMask":
        """Keys from window[0] before the query to window[1] after it. None is no bound."""
        left, right = (window_side(window, side) for side in range(2))
        return cls._structured(shape, _LOCAL, left=left, right=right, offset=offset)

    @classmethod
    def chunked(cls, shape: Shape, size: int, offset: int = 0) -> "SplashMask":
        """The keys of the query's own chunk, later ones too."""
        return cls._structured(shape, _CHUNKED, size=size, offset=offset)

    @classmethod
    def prefix_lm(cls, shape: Shape, size: int, offset: int = 0) -> "SplashMask":
        return cls._structured(shape, _PREFIX_LM, size=size, offset=offset)

    @classmethod
    def first_keys(cls, shape: Shape, size: int) -> "SplashMask":
        """Every query sees the first `size` keys."""
        return cls._structured(shape, _KEYS, size=size)

    @classmethod
    def first_queries(cls, shape: Shape, size: int) -> "SplashMask":
        """The first `size` queries see every key."""
        return cls._structured(shape, _QUERIES, size=size)

    @classmethod
    def from_dense(cls, visible: Array) -> "SplashMask":
        """From a copy of booleans [Sq, Sk] or [Hq or 1, Sq, Sk]."""
        array = np.array(visible.cpu().numpy() if hasattr(visible, "cpu") else visible)
        if array.dtype != bool or array.ndim not in (2, 3):
            raise Error(f"the mask is {array.dtype} of shape {array.shape}; expected bool [Hq or 1, Sq, Sk]")
        pieces = []
        for plane in array if array.ndim == 3 else [array]:
            pieces.append(_piece(_DENSE, dense=Call("dense", plane).view("dense", plane)))
            pieces[-1].owner = plane
        return cls((array.shape[-2], array.shape[-1]), pieces)

    @classmethod
    def from_callback(cls, shape: Shape, visible: Callable[[int, Array, Array], Array], heads: int = 1) -> "SplashMask":
        """visible(head, i, j) gets a column of query indices and a row of key indices, and returns booleans."""
        failures: list[Exception] = []

        def draw(_user: None, head: int, i: int, j: int, queries: int, keys: int, to: Any) -> bool:
            try:
                np.ctypeslib.as_array(to, (queries, keys))[:] = np.asarray(
                    visible(head, *np.ogrid[i : i + queries, j : j + keys]), bool
                )
            except Exception as error:
                failures.append(error)
            return bool(failures)

        return cls(shape, [_piece(_CALLBACK, callback=MaskCallback(draw))] * integer("heads", heads), [failures])

    @classmethod
    def per_head(cls, masks: Sequence["SplashMask"]) -> "SplashMask":
        """The heads of these masks, one after another."""
        if not masks:
            raise Error("masks is empty; expected one for each head")
        return masks[0]._with(masks, [piece for mask in masks for piece in mask._pieces])

    def _with(self, others: Sequence["SplashMask"], pieces: list[MaskPiece]) -> "SplashMask":
        if other := next((mask for mask in others if mask.shape != self.shape), None):
            raise Error(f"masks of shapes {self.shape} and {other.shape} do not go together")
        return SplashMask(self.shape, pieces, [failures for mask in (self, *others) for failures in mask._failures])

    def _join(self, kind: int, other: "SplashMask") -> "SplashMask":
        if not isinstance(other, SplashMask):
            raise Error(f"a SplashMask does not join with a {type(other).__name__}; see SplashMask.from_dense")
        if self.heads != other.heads and 1 not in (self.heads, other.heads):
            raise Error(f"masks of {self.heads} and {other.heads} heads do not go together")
        firsts, seconds = (map(ctypes.pointer, mask._pieces * max(self.heads, other.heads)) for mask in (self, other))
        pairs = zip(range(max(self.heads, other.heads)), firsts, seconds, strict=False)
        return self._with([other], [_piece(kind, first=first, second=second) for _, first, second in pairs])

    def __and__(self, other: "SplashMask") -> "SplashMask":
        return self._join(_AND, other)

    def __or__(self, other: "SplashMask") -> "SplashMask":
        return self._join(_OR, other)

    def __invert__(self) -> "SplashMask":
        return self._with([], [_piece(_NOT, first=ctypes.pointer(piece)) for piece in self._pieces])

    def _on(self, call: Call | None = None) -> ctypes.c_void_p:
        device = call.device if call else next(iter(self._compiled), "cpu")
        if device not in self._compiled:
            made = ctypes.c_void_p()
            pieces = (ctypes.POINTER(MaskPiece) * self.heads)(*map(ctypes.pointer, self._pieces))
            try:
                args = SplashArgs(*self.shape, self.heads, pieces)
                _library.call("ak_splash_mask_create", call and call.context, args, made)
            except Error as error:
                raise error from next((failures.pop() for failures in self._failures if failures), None)
            weakref.finalize(self, _library.load().ak_splash_mask_destroy, made)
            self._compiled.setdefault(device, made)
        return self._compiled[device]

    @property
    def heads(self) -> int:
        return len(self._pieces)

    @property
    def density(self) -> float:
        """The share of pairs that are visible."""
        return float(_library.load().ak_splash_mask_density(self._on()))

    def picture(self, head: int = 0, size: int = 1024) -> Array:
        """Up to size x size bytes: the visible share of each one's pairs, in 255ths, rounded up."""
        pixels = np.empty([min(length, max(integer("size", size), 0)) for length in self.shape], np.uint8)
        _library.call("ak_splash_mask_draw", self._on(), integer("head", head), *pixels.shape, pixels.ctypes.data)
        return pixels

    def save_picture(self, path: str | os.PathLike[str], head: int = 0, size: int = 1024) -> None:
        """Writes `picture` in the format that the suffix names. It needs Pillow."""
        from PIL import Image

        Image.fromarray(self.picture(head, size)).save(path)
