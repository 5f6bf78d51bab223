"""Chooses how a call on PyTorch tensors reaches the library.

An eager call on ordinary tensors runs the operator directly, which spares it the dispatcher's cost. Whatever else is in
play (a tracer, a transform, a mode or a tensor subclass) gets the registered operator. Both end in `Operator.run`.
"""

from typing import Any

import torch
from torch.autograd import forward_ad

from .._arrays import Arguments, dtype_of
from .._library import Error
from .._operator import Operator
from ._autocast import CAST_OPERATORS, autocast
from ._autograd import differentiate
from ._registration import call_registered

# Looking these up in each call would take as long as calling them.
_state: Any = torch._C
_is_compiling = torch.compiler.is_dynamo_compiling
_is_autocast_enabled = _state._is_any_autocast_enabled
_dispatch_mode_count = _state._len_torch_dispatch_stack
_is_transformed = _state._are_functorch_transforms_active
_is_jit_tracing = _state._is_tracing
_has_function_mode = _state._is_torch_function_mode_enabled

_ORDINARY_CLASSES = (torch.Tensor, torch.nn.Parameter)
_SCALAR_CLASSES = (bool, int, float, str)


def is_intercepted() -> bool:
    """Whether anything is watching or transforming the operators that this thread calls."""
    if _dispatch_mode_count() or _is_transformed() or _is_jit_tracing() or forward_ad._current_level >= 0:
        return True
    if not _has_function_mode():
        return False
    return bool(_state._dispatch_tls_is_dispatch_key_included(_state.DispatchKey.PreDispatch))


def _is_batched_gradient(dout: Any) -> bool:
    """`is_grads_batched` and vectorised Jacobians use an older vmap, of which only the tensor itself tells."""
    return isinstance(dout, torch.Tensor) and bool(_state._functorch.is_legacy_batchedtensor(dout))


def _into_destination(operator: Operator, name: str, first: torch.Tensor, arguments: Arguments) -> Arguments:
    """Makes a new result and copies it, so that PyTorch knows what became of the destination."""
    destination = arguments.pop(name)
    if not isinstance(destination, torch.Tensor) or destination.device != first.device:
        raise Error(f"{name} is no tensor on {first.device}; expected one, like the call's first array")
    if "out_dtype" in operator.kinds and arguments.setdefault("out_dtype", dtype_of(destination)) != dtype_of(
        destination
    ):
        raise Error(f"{name} has type {dtype_of(destination)}; expected out_dtype, {arguments['out_dtype']}")
    results = dispatch(operator, first, arguments)
    result = results.pop(name)
    if result.shape != destination.shape:
        raise Error(f"{name} has shape {list(destination.shape)}; expected {list(result.shape)}")
    destination.copy_(result)
    return results


def dispatch(operator: Operator, first: torch.Tensor, arguments: Arguments) -> Arguments:
    """`Operator.run`, as PyTorch expects an operator to behave."""
    is_direct = not _is_compiling() and not first.is_meta and not is_intercepted()
    if is_direct and "dout" in arguments and _is_batched_gradient(arguments["dout"]):
        is_direct = False
    needs_gradient = False
    if is_direct:
        values = [x for name in operator.lists for x in arguments[name]] if operator.lists else arguments.values()
        for value in values:
            if type(value) in _ORDINARY_CLASSES:
                needs_gradient = needs_gradient or value.requires_grad
            elif type(value) not in _SCALAR_CLASSES and isinstance(value, torch.Tensor):
                is_direct = False
        if is_direct and not (needs_gradient and torch.is_grad_enabled()):
            return operator.run(first, arguments)

    if operator.destination in arguments:
        return _into_destination(operator, operator.destination, first, arguments)
    if not is_direct:
        return call_registered(operator, first, arguments)
    arguments.pop("return_lse", None)  # the backward pass needs it
    return differentiate(operator, operator.run, first, arguments)


def call(operator: Operator, first: torch.Tensor, arguments: Arguments) -> Arguments:
    if _is_autocast_enabled() and operator.name in CAST_OPERATORS:
        autocast(first, arguments)
        first = arguments["q"]
    return dispatch(operator, first, arguments)
