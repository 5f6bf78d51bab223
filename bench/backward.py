"""Each library's backward pass, through autograd where that is how it is called."""

import functools
from collections.abc import Callable
from typing import Any

import torch

import attnkit
from cases import TOLERANCES, Case, Inputs
from peers import Runner


def contenders(case: Case, inputs: Inputs, runners: dict[str, Runner]) -> dict[str, Callable[[], Any]]:
    """Every peer's gradients must agree with ours, which attnkit-bench checks against float64."""
    q, k, v = inputs.q, inputs.k, inputs.v
    options: dict[str, Any] = {"causal": case.causal, "threads": torch.get_num_threads()}
    out, lse = attnkit.flash_attention(q, k, v, return_lse=True, **options)
    dout = torch.randn_like(out)
    own = functools.partial(attnkit.flash_attention_backward, dout, q, k, v, out, lse, **options)
    found: dict[str, Callable[[], Any]] = {"attnkit": own}
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    for name in [name for name in runners if name != "attnkit"]:
        result = runners[name](Inputs(leaves[0], leaves[1], leaves[2], None))
        found[name] = functools.partial(torch.autograd.grad, result, leaves, dout, retain_graph=True)
        for ours, theirs in zip(own(), found[name](), strict=True):
            if not (ours.float() - theirs).norm() <= 2 * TOLERANCES[case.type] * theirs.float().norm():
                raise SystemExit(f"{case.name}: the gradients of attnkit and {name} differ")
    return found
