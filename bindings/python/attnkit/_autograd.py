"""PyTorch's side of the gradients. Where attnkit has none, asking for them is an error and not a silent zero."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from ._library import Error
from ._values import flag

Pass = Callable[..., Any]


class WithoutBackward(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, boxed: list[torch.Tensor], *_inputs: torch.Tensor) -> torch.Tensor:
        return boxed[0]  # in a list, or autograd would take it for an input and forbid changing it in place

    @staticmethod
    def backward(_context: Any, *_gradients: torch.Tensor) -> None:
        raise Error("this attnkit call has no backward pass; only the attention calls do")


class _Attention(torch.autograd.Function):
    """`tensors` are q, k, v and the options' own, which are saved so that autograd notices a change in place."""

    @staticmethod
    def forward(
        context: Any, passes: tuple[Pass, Pass], constants: dict[str, Any], names: list[str], *tensors: torch.Tensor
    ) -> Any:
        given = constants | dict(zip(names, tensors, strict=True))
        results = passes[0](*(given.pop(name) for name in "qkv"), given | {"return_lse": True})
        context.call = passes[1], constants, names
        context.save_for_backward(*results, *tensors)
        return results

    @staticmethod
    @once_differentiable
    def backward(context: Any, dout: torch.Tensor, dlse: torch.Tensor) -> Any:
        (differentiate, constants, names), (out, lse, *tensors) = context.call, context.saved_tensors
        inputs = dict(zip(names, tensors, strict=True))
        wanted = [name for name, needed in zip(names, context.needs_input_grad[3:], strict=True) if needed]
        if others := set(wanted) - {*"qkv", "sinks", "bias"}:
            raise Error(f"{others.pop()} requires a gradient; only q, k, v, sinks and bias get one")
        given = constants | inputs
        arrays = (dout, dlse, *(given.pop(name) for name in "qkv"), out, lse)
        results = differentiate(arrays, "sinks" in wanted, "bias" in wanted, given)
        found = dict(zip([*"qkv", *(name for name in ("sinks", "bias") if name in wanted)], results, strict=True))
        return None, None, None, *(found[x].sum_to_size(inputs[x].shape) if x in wanted else None for x in names)


def attend(*passes: Pass, q: Any, k: Any, v: Any, options: dict[str, Any]) -> Any:
    """The forward pass, with the backward one attached."""
    given_out, return_lse = options.pop("out", None), flag("return_lse", options.pop("return_lse", None) or False)
    constants = {"q": q, "k": k, "v": v} | options
    tensors = {name: constants.pop(name) for name, x in list(constants.items()) if isinstance(x, torch.Tensor)}
    out, lse = _Attention.apply(passes, constants, list(tensors), *tensors.values())
    if given_out is not None:
        if not isinstance(given_out, torch.Tensor) or given_out.shape != out.shape:
            raise Error(f"out is no tensor of shape {list(out.shape)}")
        out = given_out.copy_(out)
    return (out, lse) if return_lse else out
