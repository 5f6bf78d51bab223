"""The SSD cases of attnkit-bench, and their peers."""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch

import attnkit
from cases import DTYPES, TOLERANCES

Contenders = dict[str, Callable[[], Any]]

CHECKED_TOKENS = 300


def _megatron(inputs: dict[str, torch.Tensor], batch: int, length: int, size: int) -> Callable[[], Any]:
    from megatron.core.ssm.ops.mamba2.ssd_combined import mamba_chunk_scan_combined_varlen

    each = length // size
    chunks = torch.arange(batch * each + 1, dtype=torch.int32, device="cuda")
    tables = {
        "cu_chunk_seqlens": chunks * size,
        "last_chunk_indices": chunks[1 : batch + 1] * each - 1,
        "seq_idx": chunks[:-1] // each,
    }

    def run() -> torch.Tensor:
        out = torch.empty_like(inputs["x"])
        mamba_chunk_scan_combined_varlen(**inputs, **tables, chunk_size=size, out=out, dt_softplus=True)
        return out

    return run


def _last_head(inputs: dict[str, torch.Tensor], state: torch.Tensor, tokens: range) -> torch.Tensor:
    x, dt, B, C = (inputs[name][tokens.start : tokens.stop, -1].double() for name in ("x", "dt", "B", "C"))
    steps = torch.nn.functional.softplus(dt + inputs["dt_bias"][-1])
    outputs = []
    for t, step in enumerate(steps):
        state = (step * inputs["A"][-1]).exp() * state + step * x[t, :, None] * B[t]
        outputs.append(state @ C[t] + inputs["D"][-1] * x[t])
    return torch.stack(outputs)


def contenders(case: dict[str, Any], device: str) -> Contenders:
    """Each side's call, already checked against float64. A step's peer is a plain copy of its states."""
    batch, length, heads, channels, size = (
        case[key] for key in ("batch", "length", "heads", "head_size", "state_size")
    )
    shapes = {"x": (heads, channels), "dt": (heads,), "B": (case["groups"], size), "C": (case["groups"], size)}
    inputs = {
        name: torch.randn(batch * length, *shape, device=device).to(DTYPES[case["type"]])
        for name, shape in shapes.items()
    }
    inputs |= {
        name: -scale * torch.rand(heads, device=device) for name, scale in {"A": 2, "D": 1, "dt_bias": 4}.items()
    }
    options: dict[str, Any] = {**inputs, "dt_softplus": True, "threads": torch.get_num_threads()}
    states = torch.randn(batch, heads, channels, size, device=device) * (case["operation"] == "step")
    checked = range((batch - 1) * length, (batch - 1) * length + min(length, CHECKED_TOKENS))
    expected = _last_head(inputs, states[-1, -1].double(), checked)

    runners: Contenders
    if case["operation"] == "step":
        runners = {"attnkit": lambda: attnkit.ssd_step(states, **options)}
    else:
        starts = torch.arange(batch + 1, dtype=torch.int32, device=device) * length
        out = torch.empty_like(inputs["x"])
        runners = {"attnkit": lambda: attnkit.ssd_scan(**options, cu_seqlens=starts, out=out)[0]}
        if device != "cpu" and importlib.util.find_spec("megatron"):
            runners |= {f"Triton {chunk}": _megatron(inputs, batch, length, chunk) for chunk in (128, 256)}
    for name, run in runners.items():
        error = (run()[checked.start : checked.stop, -1] - expected).norm()
        if not error <= TOLERANCES[case["type"]] * expected.norm():
            raise SystemExit(f"{case['name']}: {name}'s result is wrong")
    if case["operation"] == "step":
        target = torch.empty_like(states)
        runners["copy"] = lambda: target.copy_(states)
    return runners
