"""Makes each library's contender in an attention case, forward or backward, and checks its results."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from block_types import stored_and_exact
from cases import DTYPES, Case, Inputs, random_inputs, with_copied_cache
from peers import LIBRARIES, Library, Runner
from reference import Reference
from timing import Contender, Entries

# A memory-bound CPU case rotates through copies of K and V, so that they come from memory and not from the caches.
ROTATED_BYTES = 2**30
MAX_COPIES = 256


def _training_forward(run: Runner, inputs: Inputs) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """out, and q, k and v as autograd's leaves. A leaf keeps its first stream, so a capture needs new ones."""
    q, k, v = (x.detach().requires_grad_() for x in (inputs.q, inputs.k, inputs.v))
    return run(replace(inputs, q=q, k=k, v=v)), [q, k, v]


def _both_passes(run: Runner, inputs: Inputs, dout: torch.Tensor) -> tuple[torch.Tensor, ...]:
    out, leaves = _training_forward(run, inputs)
    return torch.autograd.grad(out, leaves, dout)


def _backward_contender(case: Case, run: Runner, inputs: Inputs, reference: Reference) -> Contender:
    """A backward pass runs on its forward pass's stream, so a graph can only capture the two together."""
    dout = torch.randn(*inputs.q.shape[:-1], case.value_size, dtype=DTYPES[case.type], device=inputs.q.device)
    reference.check_gradients(dout, functools.partial(_both_passes, run, inputs))
    return Contender(call=lambda: _both_passes(run, inputs, dout), less=lambda: _training_forward(run, inputs))


def _rotation(case: Case, inputs: Inputs, cache_bytes: int) -> Iterator[Inputs]:
    is_rotated = case.memory_bound and not inputs.k.is_cuda
    count = min(math.ceil(ROTATED_BYTES / cache_bytes), MAX_COPIES) if is_rotated else 1
    return itertools.cycle([inputs, *(with_copied_cache(case, inputs) for _ in range(count - 1))])


def entries(row: dict[str, Any], device: str) -> Entries:
    case = Case.from_json(row)
    if not case.comparable or (case.quantised and device != "cpu"):  # only ggml's CPU kernels take blocks
        return {}
    inputs = exact_inputs = random_inputs(case, device)
    if case.quantised:
        inputs, exact_inputs = stored_and_exact(case, inputs)
    reference = Reference(case, exact_inputs)
    rotation = _rotation(case, inputs, row["bytes"])

    def contender(library: Library) -> Contender | None:
        run = library(case, device)
        if run is None:
            return None
        reference.check_out(run(inputs))
        if case.backward:
            return _backward_contender(case, run, inputs, reference)
        return Contender(lambda: run(next(rotation)))

    return {name: functools.partial(contender, library) for name, library in LIBRARIES[device].items()}
