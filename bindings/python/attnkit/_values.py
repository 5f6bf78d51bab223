"""Python values as the C fields take them. ctypes alone would truncate a bad one in silence."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from ._library import TYPES, Error

INT32_MAX = 2**31 - 1

_ALIASES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "float8_e4m3fn": "fp8_e4m3", "int32": "i32"}
_TYPES = TYPES | {alias: TYPES[name] for alias, name in _ALIASES.items()}


def integer(name: str, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise Error(f"{name} is {value!r}; expected an integer") from None
    if abs(number) > INT32_MAX:
        raise Error(f"{name} is {number}; expected an integer of 32 bits")
    return number


def count(name: str, value: Any, least: int = 0) -> int:
    if (number := integer(name, value)) < least:
        raise Error(f"{name} is {number}; expected {least} or more")
    return number


def window_side(window: Any, side: int) -> int:
    if not isinstance(window, Sequence) or len(window) != 2:
        raise Error(f"window is {window!r}; expected (left, right), with None or -1 for no bound")
    return -1 if window[side] is None or real("window", window[side]) > INT32_MAX else integer("window", window[side])


def real(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise Error(f"{name} is {value!r}; expected a number") from None


def flag(name: str, value: Any) -> bool:
    if getattr(value, "ndim", 0) or value not in (True, False):
        raise Error(f"{name} is {value!r}; expected True or False")
    return bool(value)


def choice(name: str, value: Any, choices: Mapping[str, int]) -> int:
    try:
        return choices[str(value).lower()]
    except KeyError:
        raise Error(f"{name} is {value!r}; expected one of {', '.join(choices)}") from None


def type_code(name: str, dtype: Any) -> int:
    """The ak_type of a NumPy or PyTorch dtype, or of a type's name."""
    text = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.").lower()
    if text not in _TYPES:
        raise Error(f"{name} has type {text}; attnkit takes {', '.join(_ALIASES)}, bool and q8_0 or q4_0 bytes")
    return _TYPES[text]
