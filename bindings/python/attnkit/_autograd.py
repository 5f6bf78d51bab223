"""Keeps PyTorch from dropping gradients in silence."""

from typing import Any

import torch

from ._library import Error


class WithoutBackward(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, boxed: list[torch.Tensor], *_inputs: torch.Tensor) -> torch.Tensor:
        return boxed[0]  # in a list, or autograd would take it for an input and forbid changing it in place

    @staticmethod
    def backward(_context: Any, *_gradients: torch.Tensor) -> None:
        raise Error("attnkit has no backward pass")
