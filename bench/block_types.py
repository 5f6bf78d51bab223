"""Caches in ggml's blocks of 32 values, each of which is an f16 scale and then its integers."""

from dataclasses import replace

import torch

import attnkit
from cases import BLOCK_BYTES, Case, Inputs

BLOCK_VALUES = 32
SCALE_BYTES = 2


def _quantise(rows: torch.Tensor, case: Case) -> torch.Tensor:
    batch, tokens, heads, size = rows.shape
    row_bytes = size // BLOCK_VALUES * BLOCK_BYTES[case.cache_type]
    cache = torch.empty(batch, tokens, heads, row_bytes, dtype=torch.uint8)
    slots = torch.arange(batch * tokens, dtype=torch.int32).view(batch, tokens)
    attnkit.write_cache(rows, None, cache, None, slots, k_type=case.cache_type)
    return cache.transpose(1, 2).contiguous().transpose(1, 2) if case.head_major else cache


def _dequantise(cache: torch.Tensor, case: Case) -> torch.Tensor:
    blocks = cache.unflatten(-1, (-1, BLOCK_BYTES[case.cache_type]))
    scales = blocks[..., :SCALE_BYTES].view(torch.float16).float()
    integers = blocks[..., SCALE_BYTES:].view(torch.int8)
    if case.cache_type == "q4_0":  # the low nibbles are the block's first half
        integers = torch.cat([integers & 15, integers >> 4 & 15], -1) - 8
    return torch.flatten(scales * integers, -2)


def stored_and_exact(case: Case, inputs: Inputs) -> tuple[Inputs, Inputs]:
    """The inputs with k and v as bytes, and with the values that those bytes stand for."""
    k, v = _quantise(inputs.k, case), _quantise(inputs.v, case)
    return replace(inputs, k=k, v=v), replace(inputs, k=_dequantise(k, case), v=_dequantise(v, case))
