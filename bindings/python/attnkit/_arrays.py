"""Zero-copy views of the caller's arrays, and new arrays of the same kind."""

import ctypes
import sys
from typing import Any

import numpy as np

from . import _library
from ._library import MAX_RANK, TYPES, Error, Tensor
from ._values import flag, integer, type_code

Array = Any

_DLPACK_CPU = 1
_BLOCK_VALUES = 32
_BLOCK_BYTES = {TYPES["q8_0"]: 34, TYPES["q4_0"]: 18}


def is_torch(array: Array) -> bool:
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def _native(array: Array) -> Array:
    """The same memory as a NumPy array or a PyTorch tensor."""
    if isinstance(array, np.ndarray) or is_torch(array):
        return array
    if (
        array.__dlpack_device__()[0] == _DLPACK_CPU
        and "float8" not in (kind := str(array.dtype))
        and "bfloat" not in kind
    ):
        return np.from_dlpack(array)
    from torch.utils.dlpack import from_dlpack  # NumPy reaches neither GPUs nor these types

    return from_dlpack(array)


def _device(array: Array) -> str:
    return str(array.device) if is_torch(array) else "cpu"


class Call:
    """The arrays of one call, all on the device of the first. It keeps copies alive until the call is made."""

    def __init__(self, name: str, first: Array, threads: int | None = None, checked: bool | None = None) -> None:
        if not hasattr(first, "__dlpack__"):
            raise Error(f"{name} is a {type(first).__name__}; expected a NumPy array or an array with DLPack")
        self._given = first
        self._first = _native(first)
        self.device = _device(self._first)
        self._inputs: list[Array] = []
        backend, _, index = self.device.partition(":")
        if backend not in ("cpu", "cuda"):
            raise Error(f"{name} is on {self.device}; expected the CPU or a CUDA device")
        if backend == "cuda" and sys.modules["torch"].version.hip:  # PyTorch calls AMD's GPUs so too
            backend = "hip"
        self.on_gpu = backend != "cpu"
        self.stream = sys.modules["torch"].cuda.current_stream(int(index)).cuda_stream if self.on_gpu else None
        self.context = _library.context(
            backend, int(index or 0), integer("threads", threads or 0), flag("checked", checked or False)
        )

    def _from_python(self, name: str, value: Any, dtype: str | None) -> Array:
        try:
            array = np.atleast_1d(value).astype(dtype, casting="same_kind") if dtype else None
        except (TypeError, ValueError):
            array = None
        if array is None or (dtype == "int32" and not np.array_equal(array, np.atleast_1d(value))):
            raise Error(f"{name} is a {type(value).__name__}; expected an array" + (f" of {dtype}" if dtype else ""))
        return sys.modules["torch"].from_numpy(array).to(self.device) if self.on_gpu else array

    def native(self, name: str, value: Any, dtype: str | None = None) -> Array:
        return _native(value) if hasattr(value, "__dlpack__") else self._from_python(name, value, dtype)

    def view(
        self, name: str, value: Any, *, dtype: str | None = None, stored_as: Any = None, output: bool = False
    ) -> Tensor:
        """Numbers and lists become arrays of `dtype`. `stored_as` gives the type that an array of bytes holds."""
        array = self.native(name, value, dtype)
        if _device(array) != self.device:
            raise Error(f"{name} is on {_device(array)}; expected {self.device}, like the call's first array")
        if array.ndim == 0:
            array = array.reshape(1)
        if array.ndim > MAX_RANK:
            raise Error(f"{name} has rank {array.ndim}; expected at most {MAX_RANK}")
        size, of_torch = array.itemsize, is_torch(array)
        strides = [size * step for step in array.stride()] if of_torch else list(array.strides)
        dense_rows = dtype is not None or strides[-1] == size or array.shape[-1] <= 1
        if output and not (of_torch or array.flags.writeable):
            raise Error(f"{name} is read-only")
        if not output and (not dense_rows or min(strides) < 0) and 0 not in array.shape:
            return self.view(name, array.contiguous() if of_torch else array.copy(), dtype=dtype, stored_as=stored_as)
        self._inputs.append(array)

        shape = list(array.shape)
        code = type_code(name, array.dtype if stored_as is None else stored_as)
        if stored_as is not None and (size != 1 or code not in (TYPES["fp8_e4m3"], *_BLOCK_BYTES)):
            code = type_code(name, array.dtype)
            if code != type_code(name, stored_as):
                raise Error(
                    f"{name} has type {array.dtype}; expected {stored_as}, or bytes for fp8_e4m3, q8_0 and q4_0"
                )
        if block := _BLOCK_BYTES.get(code):
            if shape[-1] % block:
                raise Error(f"{name} has rows of {shape[-1]} bytes; {stored_as} needs a multiple of {block}")
            shape[-1], strides[-1] = shape[-1] // block * _BLOCK_VALUES, block * strides[-1]
        data = array.data_ptr() if of_torch else array.ctypes.data
        return Tensor(data, code, array.ndim, tuple(shape), tuple(strides))

    def fill(self, args: ctypes.Structure, dtype: str | None, *, output: bool = False, **values: Any) -> None:
        """Sets the fields of optional arrays."""
        for name, value in values.items():
            if value is not None:
                setattr(args, name, self.view(name, value, dtype=dtype, output=output))

    def new(self, shape: tuple[int, ...], dtype: str | None = None, *, zeroed: bool = False) -> Array:
        """A result, by default of the first array's type."""
        if not is_torch(self._first):
            if dtype == "bfloat16":
                raise Error("NumPy has no bfloat16; pass PyTorch tensors")
            return (np.zeros if zeroed else np.empty)(shape, dtype or self._first.dtype)
        make = self._first.new_zeros if zeroed else self._first.new_empty
        return make(shape, dtype=getattr(sys.modules["torch"], dtype) if dtype else None)

    def lend_workspace(self, args: ctypes.Structure, query: str) -> None:
        """On a GPU the workspace comes from PyTorch's allocator, which knows about its streams and graphs."""
        args.stream = self.stream
        if not self.on_gpu:
            return
        size = ctypes.c_uint64()
        _library.call(query, self.context, args, size, None)
        if size.value:
            self._inputs.append(self.new((size.value,), "uint8"))
            args.workspace, args.workspace_size = self._inputs[-1].data_ptr(), size.value

    def result(self, array: Array) -> Array:
        """A new array, as the kind of array that the caller gave."""
        if self._given is not self._first:
            namespace = getattr(self._given, "__array_namespace__", None)
            module = namespace() if namespace else sys.modules[type(self._given).__module__.partition(".")[0]]
            return module.from_dlpack(array) if hasattr(module, "from_dlpack") else array
        if is_torch(array) and (tracked := [x for x in self._inputs if getattr(x, "requires_grad", False)]):
            from ._autograd import WithoutBackward

            return WithoutBackward.apply([array], *tracked)
        return array
