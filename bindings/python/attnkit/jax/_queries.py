"""Asks the library about a call before its arrays exist: whether it is valid, and how much workspace it needs."""

import ctypes
from collections.abc import Sequence
from typing import Any

from .._header import ContextArgs
from . import _module
from ._call import Call
from ._structs import WORD_BYTES, WordKind


def _host_args(call: Call, operands: Sequence[Any], where: ContextArgs) -> ctypes.Array[ctypes.c_int64]:
    """The arguments as the handler would make them, but with NULL for the address of every array."""
    words = call.words(operands)
    args = (ctypes.c_int64 * len(words))()
    for index, (kind, value) in enumerate(words):
        if kind == WordKind.CONSTANT:
            args[index] = value
        elif kind == WordKind.NESTED:
            args[index] = ctypes.addressof(args) + value * WORD_BYTES
        elif kind == WordKind.SPLASH_MASK and call.mask:
            args[index] = call.mask.compiled_for(where)
    return args


def _query(call: Call, operands: Sequence[Any], where: ContextArgs) -> int:
    size = ctypes.c_uint64()
    args = _host_args(call, operands, where)
    _module.call(call.operator.query or "", _module.context(where), args, ctypes.byref(size), None)
    return size.value


def check(call: Call, operands: Sequence[Any]) -> None:
    """Raises the library's message for whatever the shapes, types and options show to be wrong."""
    _query(call, operands, _module.context_args("cpu", threads=call.setting("threads")))


def workspace_size(call: Call, operands: Sequence[Any], platform: str) -> int | None:
    """The bytes that serve on every local GPU, or None if the call has to borrow them when it runs.

    A CPU call borrows, because its need depends on the machine's threads, and a program may move to another machine.
    """
    if not call.operator.has_workspace:
        return 0
    if platform == "cpu":
        return None
    one_of_each_kind = {device.device_kind: device for device in reversed(_module.local_devices(platform))}
    sizes = [_query(call, operands, _module.context_args(platform, device)) for device in one_of_each_kind.values()]
    return max(sizes, default=None)
