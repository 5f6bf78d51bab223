"""The cases of attnkit-bench, as PyTorch tensors."""

import functools
import itertools
import json
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch

from attnkit._library import library_path

Index = torch.Tensor | int
Visibility = Callable[[Index, Index, torch.Tensor, torch.Tensor], torch.Tensor]

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
TOLERANCES = {"f32": 1e-4, "f16": 2e-3, "bf16": 1e-2}


@dataclass(frozen=True)
class Case:
    name: str
    type: str
    cache_type: str
    batch: int
    q_length: int
    kv_length: int
    q_heads: int
    kv_heads: int
    head_size: int
    value_size: int
    page_size: int
    window: int
    softcap: float
    splash: bool
    document: int
    block_size: int
    block_percent: int
    q_lengths: list[int] | None
    kv_lengths: list[int] | None
    causal: bool
    causal_bias: bool
    alibi: bool
    packed: bool
    head_major: bool
    invariant: bool
    v_in_k: bool
    memory_bound: bool
    dropout: float
    backward: bool

    @classmethod
    def of(cls, row: dict[str, Any]) -> "Case":
        return cls(*(row[field.name] for field in fields(cls)))

    @property
    def comparable(self) -> bool:
        """Whether the peers are given this case. attnkit-bench times the others, beside their plain twins."""
        special = self.page_size or self.softcap or self.causal_bias or self.alibi or self.invariant or self.v_in_k
        special = special or self.dropout or (self.backward and (self.sparse or self.packed))
        return not special and self.cache_type == self.type and (self.packed or not self.kv_lengths)

    @property
    def sparse(self) -> bool:
        return bool(self.window or self.document or self.block_size)

    @functools.cached_property
    def blocks(self) -> torch.Tensor:
        """The layout, on the CPU. It has attnkit-bench's density, and other blocks."""
        rows, columns = (-(-length // self.block_size) for length in (self.q_length, self.kv_length))
        chosen = 100 * torch.rand(self.batch, self.q_heads, rows, columns) < self.block_percent
        return chosen | torch.eye(rows, columns, dtype=torch.bool)

    def visibility(self, device: torch.device | str) -> Visibility:
        """Whether query i sees key j, as FlexAttention asks it."""
        blocks = self.blocks.to(device) if self.block_size else None

        def visible(b: Index, h: Index, i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
            behind = i + self.kv_length - self.q_length - j
            seen = behind >= 0 if self.causal or self.window else behind == behind
            if self.window:
                seen = seen & (behind < self.window)
            if self.document:
                seen = seen & (i // self.document == j // self.document)
            return seen if blocks is None else seen & blocks[b, h, i // self.block_size, j // self.block_size]

        return visible


def list_cases(backend: str, flags: list[str]) -> list[dict[str, Any]]:
    bench = Path(library_path()).with_name("attnkit-bench")
    listing = subprocess.run([bench, "--backend", backend, "--list-cases", "--json", *flags], stdout=subprocess.PIPE)
    if listing.returncode:
        raise SystemExit(listing.returncode)
    return list(json.loads(listing.stdout)["cases"])


@dataclass(frozen=True)
class Inputs:
    """[B, S, H, D], or [T, H, D] with `starts` for a packed case."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    starts: torch.Tensor | None


def random_inputs(case: Case, device: str) -> Inputs:
    def rows(length: int, heads: int, size: int) -> torch.Tensor:
        leading = (sum(case.q_lengths or []),) if case.packed else (case.batch, length)
        tensor = torch.randn(*leading, heads, size, device=device).to(DTYPES[case.type])
        return tensor.transpose(-2, -3).contiguous().transpose(-2, -3) if case.head_major else tensor

    starts = torch.tensor([0, *itertools.accumulate(case.q_lengths or [])], dtype=torch.int32, device=device)
    return Inputs(
        rows(case.q_length, case.q_heads, case.head_size),
        rows(case.kv_length, case.kv_heads, case.head_size),
        rows(case.kv_length, case.kv_heads, case.value_size),
        starts if case.packed else None,
    )


def is_correct(case: Case, inputs: Inputs, out: torch.Tensor) -> bool:
    """Compares up to 64 rows of the last sequence's last head with float64."""
    last = slice(int(inputs.starts[-2]), None) if inputs.starts is not None else -1
    q, k, v, got = (x[last][:, -1].double() for x in (inputs.q, inputs.k, inputs.v, out))
    rows = torch.linspace(0, len(q) - 1, min(len(q), 64), device=q.device).long()
    scores = q[rows] @ k.T / case.head_size**0.5
    scores[~case.visibility(q.device)(-1, -1, rows[:, None], torch.arange(len(k), device=q.device))] = -torch.inf
    expected = scores.softmax(-1).nan_to_num() @ v
    return bool((got[rows] - expected).norm() <= TOLERANCES[case.type] * expected.norm())
