"""The caller's arrays: NumPy's, PyTorch's, and others that DLPack turns into one of those.

PyTorch is reached through sys.modules, so that a program that does not use it never imports it.
"""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from ._header import MAX_RANK, Tensor, Type
from ._library import Error
from ._values import array_type


class Array(Protocol):
    """A NumPy array, a PyTorch tensor, or any other array with DLPack."""

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any: ...


# Results are of the kind of a call's first array.
ArrayT = TypeVar("ArrayT", bound=Array)

# A call's arguments or results by name. The first entry of its arguments is its first array, or a list of arrays.
Arguments = dict[str, Any]

_DLPACK_CPU = 1  # kDLCPU

# Types that have no dtype everywhere, so an array of bytes may hold them. ggml's store 32 values in a block.
_BLOCK_VALUES = 32
BLOCK_BYTES = {Type.Q8_0: 34, Type.Q4_0: 18, Type.Q4_1: 20, Type.Q5_0: 22, Type.Q5_1: 24, Type.IQ4_NL: 18}
_TYPES_IN_BYTES = (Type.FP8_E4M3, *BLOCK_BYTES)
_BYTE_DTYPES = ("uint8", "int8", "|V1", "|S1")  # an fp8 dtype is not among them: its bytes already have a meaning


class Planned(NamedTuple):
    """Stands for an array that XLA will make."""

    shape: tuple[int, ...]
    dtype: Any
    zeroed: bool = False

    @property
    def ndim(self) -> int:
        return len(self.shape)


def is_torch(array: Any) -> bool:
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def first_of(arguments: Arguments) -> Any:
    """The array that decides a call's device, and the kind of its results."""
    first = next(iter(arguments.values()))
    return first[0] if isinstance(first, list) else first


def device_of(array: Any) -> str:
    return str(array.device) if is_torch(array) else "cpu"


def dtype_of(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.")


def package_of(array: Any) -> str:
    return type(array).__module__.partition(".")[0]


def as_native(array: Any) -> Any:
    """The same memory as a NumPy array or a PyTorch tensor."""
    if is_torch(array) or isinstance(array, np.ndarray):
        return array
    on_cpu = array.__dlpack_device__()[0] == _DLPACK_CPU
    if on_cpu and not any(name in str(array.dtype) for name in ("float8", "bfloat")):
        return np.from_dlpack(array)
    from torch.utils.dlpack import from_dlpack  # NumPy reaches neither GPUs nor these types

    return from_dlpack(array)


def as_kind_of(model: Any, array: Any) -> Any:
    """The inverse of `as_native`."""
    namespace = getattr(model, "__array_namespace__", None)
    module = namespace() if namespace else sys.modules[package_of(model)]
    return module.from_dlpack(array) if hasattr(module, "from_dlpack") else array


def as_dtype(array: Any, dtype: str) -> Any:
    return array.to(getattr(sys.modules["torch"], dtype)) if is_torch(array) else array.astype(dtype)


def with_batch(array: Any, batch: int) -> Any:
    """A view that repeats a first axis of 1."""
    shape = (batch, *array.shape[1:])
    if is_torch(array):
        return array.expand(shape)
    return (np if isinstance(array, np.ndarray) else array.__array_namespace__()).broadcast_to(array, shape)


def new(first: Any, shape: Sequence[int], dtype: str | None = None, zeroed: bool = False) -> Any:
    """An array for a result, by default of the first array's type."""
    shape = shape or (1,)  # as in `view`; it comes only from an input that the library will refuse
    if not hasattr(first, "new_empty"):
        if isinstance(first, Planned):
            return Planned(tuple(shape), dtype or first.dtype, zeroed)
        if dtype == "bfloat16":
            raise Error("NumPy has no bfloat16; pass PyTorch tensors")
        return (np.zeros if zeroed else np.empty)(shape, dtype or first.dtype)
    make = first.new_zeros if zeroed else first.new_empty
    if dtype is None:
        return make(*shape)
    return make(*shape, dtype=getattr(sys.modules["torch"], dtype))


def stored_type(name: str, array: Any, stated_type: int | None) -> Type:
    """The array's own type, or `stated_type` where the array holds that type's bytes."""
    if stated_type is None:
        return array_type(name, array.dtype)
    stated = Type(stated_type)
    holds_its_bytes = dtype_of(array) in _BYTE_DTYPES and stated in _TYPES_IN_BYTES
    if not holds_its_bytes and array_type(name, array.dtype) != stated:
        expected = stated.name.lower()
        raise Error(f"{name} has type {array.dtype}; expected {expected}, or bytes for fp8_e4m3 and ggml's types")
    return stated


def _check_memory(name: str, tensor: Any) -> None:
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided or tensor.is_nested:
        raise Error(f"{name} is a sparse or nested tensor; expected a strided one")
    if not torch._C._has_storage(tensor) or (tensor.numel() and not tensor.data_ptr()):
        raise Error(f"{name} is a {type(tensor).__name__} without memory of its own; expected a plain tensor")


def _byte_strides(array: Any) -> list[int]:
    return [array.itemsize * step for step in array.stride()] if is_torch(array) else list(array.strides)


def view(
    name: str, array: Any, *, has_dense_rows: bool = True, is_output: bool = False, stated_type: int | None = None
) -> tuple[Tensor, Any]:
    """An ak_tensor, and the array that owns its memory. An input is copied only if the library cannot take it."""
    of_torch = is_torch(array)
    if of_torch:
        _check_memory(name, array)
    if array.ndim == 0:
        array = array.reshape(1)
    if array.ndim > MAX_RANK:
        raise Error(f"{name} has rank {array.ndim}; expected at most {MAX_RANK}")
    if is_output and (array.is_neg() if of_torch else not array.flags.writeable):
        raise Error(f"{name} is {'a negated view' if of_torch else 'read-only'}")
    if of_torch:
        array = array.resolve_neg()

    shape = list(array.shape)
    strides = _byte_strides(array)
    last_axis_fits = not has_dense_rows or strides[-1] == array.itemsize or shape[-1] <= 1
    strides_fit = last_axis_fits and min(strides) >= 0
    if not is_output and not strides_fit and 0 not in shape:
        array = array.contiguous() if of_torch else array.copy()
        strides = _byte_strides(array)

    element_type = stored_type(name, array, stated_type)
    if element_type in BLOCK_BYTES:  # the last axis counts values, and steps from block to block
        block_bytes = BLOCK_BYTES[element_type]
        if shape[-1] % block_bytes:
            type_name = element_type.name.lower()
            raise Error(f"{name} has rows of {shape[-1]} bytes; {type_name} needs a multiple of {block_bytes}")
        shape[-1] = row_length(shape[-1], element_type)
        strides[-1] *= block_bytes
    data = array.data_ptr() if of_torch else array.ctypes.data
    return Tensor(data=data, type=element_type, rank=len(shape), shape=tuple(shape), stride=tuple(strides)), array


def row_length(extent: int, stated_type: Any) -> int:
    """The values that a last axis holds."""
    return extent // BLOCK_BYTES[stated_type] * _BLOCK_VALUES if stated_type in BLOCK_BYTES else extent
