"""Checks Python values for the C fields that take them. ctypes alone would truncate a bad one in silence.

Each function takes the argument's name, for the error message, and its value.
"""

import enum
import operator
import sys
from collections.abc import Sequence
from typing import Any

from ._header import Type
from ._library import Error

INT32_MAX = 2**31 - 1

# What NumPy and PyTorch call our types.
FLOAT_DTYPES: dict[int, str] = {Type.F32: "float32", Type.F16: "float16", Type.BF16: "bfloat16"}
_DTYPES: dict[int, str] = FLOAT_DTYPES | {Type.FP8_E4M3: "float8_e4m3fn", Type.I32: "int32"}

_TYPES_BY_NAME: dict[str, Type] = {kind.name.lower(): kind for kind in Type if kind != Type.NONE}
_TYPES_BY_NAME |= {dtype: Type(code) for code, dtype in _DTYPES.items()}


def integer(name: str, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise Error(f"{name} is {value!r}; expected an integer") from None
    if abs(number) > INT32_MAX:
        raise Error(f"{name} is {number}; expected an integer of 32 bits")
    return number


def count(name: str, value: Any, minimum: int = 0) -> int:
    number = integer(name, value)
    if number < minimum:
        raise Error(f"{name} is {number}; expected {minimum} or more")
    return number


def real(name: str, value: Any) -> float:
    if getattr(value, "requires_grad", False) and sys.modules["torch"].is_grad_enabled():
        raise Error(f"{name} requires a gradient, which a number does not get; detach it")
    try:
        return float(value)
    except (TypeError, ValueError):
        raise Error(f"{name} is {value!r}; expected a number") from None


def flag(name: str, value: Any) -> bool:
    is_array = getattr(value, "ndim", 0) > 0
    if is_array or value not in (True, False):
        raise Error(f"{name} is {value!r}; expected True or False")
    return bool(value)


def choice(name: str, value: Any, choices: type[enum.IntEnum]) -> int:
    """The member of a C enum that `value` names, in any letter case."""
    members = {member.name.lower(): member for member in choices}
    try:
        return members[str(value).lower()]
    except KeyError:
        raise Error(f"{name} is {value!r}; expected one of {', '.join(members)}") from None


def _unknown_type(name: str, text: str) -> Error:
    blocks = "q8_0, q4_0, q4_1, q5_0, q5_1 or iq4_nl"
    return Error(f"{name} has type {text}; attnkit takes {', '.join(_DTYPES.values())}, bool and bytes of {blocks}")


def type_code(name: str, dtype: Any) -> Type:
    """The ak_type of a NumPy or PyTorch dtype, or of a type's name."""
    text = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.").lower()
    if text not in _TYPES_BY_NAME:
        raise _unknown_type(name, text)
    return _TYPES_BY_NAME[text]


def array_type(name: str, dtype: Any) -> Type:
    """The same for an array's dtype, which cannot be int8: that is only a compute_type."""
    code = type_code(name, dtype)
    if code == Type.INT8:
        raise _unknown_type(name, "int8")
    return code


def is_pair(value: Any) -> bool:
    return (type(value) is tuple or isinstance(value, Sequence)) and len(value) == 2  # the first test is faster


def _window_side(side: Any) -> int:
    if type(side) is int and abs(side) <= INT32_MAX:  # under torch.compile it may be symbolic, and stays so
        return side
    is_unbounded = side is None or real("window", side) > INT32_MAX
    return -1 if is_unbounded else integer("window", side)


def window_sides(window: Any) -> tuple[int, int]:
    """(left, right), with -1 for no bound."""
    if not is_pair(window):
        raise Error(f"window is {window!r}; expected (left, right), with None or -1 for no bound")
    return _window_side(window[0]), _window_side(window[1])
