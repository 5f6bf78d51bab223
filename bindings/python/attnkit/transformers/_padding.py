"""Gives padding as lengths where it can: on a GPU, `kv_valid` costs a tile map and a slower kernel in every layer."""

from typing import Any

import numpy as np
import torch

# Options that mean the same for a sequence wherever it starts.
SHIFT_INVARIANT = frozenset(["causal", "window"])


class LeftPadding:
    """Views left-padded K and V as a packed batch with gaps, in which each sequence starts after its padding."""

    def __init__(self, lengths: list[int], options: dict[str, Any], device: torch.device) -> None:
        self._device_type = device.type
        self._lengths = lengths
        self._options = options
        self._options_by_spacing: dict[int, dict[str, Any]] = {}

    def _packed_options(self, spacing: int, kv_length: int, tokens: int, device: torch.device) -> dict[str, Any]:
        batch = len(self._lengths)
        starts = [n * spacing + kv_length - length for n, length in enumerate(self._lengths)]
        both = torch.from_numpy(np.array([*self._lengths, *starts, tokens], dtype=np.int32))
        lengths, cu_seqlens = both.to(device, non_blocking=True).split_with_sizes([batch, batch + 1])
        bound = spacing + kv_length  # it covers a sequence and the gap that follows it
        return self._options | {"kv_lengths": lengths, "cu_seqlens_k": cu_seqlens, "max_kv_length": bound}

    def pack(self, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]] | None:
        """Views [T, Hkv, D] of key and value [B, Hkv, Sk, D], and their options; or None if the strides allow none."""
        if torch.is_grad_enabled() or torch.is_autocast_enabled(self._device_type) or torch.compiler.is_compiling():
            return None  # each would copy the view, which overlaps itself and is Hkv times too large
        batch, heads, kv_length, head_size = key.shape
        k_batch, k_head, k_token, k_channel = key.stride()
        v_batch, v_head, v_token, v_channel = value.stride()
        spacing = k_batch // max(k_token, 1)  # rows from one sequence to the next
        if spacing < kv_length or k_batch != spacing * k_token or v_batch != spacing * v_token:
            return None
        if k_channel != 1 or v_channel != 1:
            return None
        tokens = (batch - 1) * spacing + kv_length
        options = self._options_by_spacing.get(spacing)
        if options is None:
            options = self._packed_options(spacing, kv_length, tokens, key.device)
            self._options_by_spacing[spacing] = options
        k = key.as_strided((tokens, heads, head_size), (k_token, k_head, 1))
        v = value.as_strided((tokens, heads, value.shape[3]), (v_token, v_head, 1))
        return k, v, options


def padding_options(
    options: dict[str, Any], valid: torch.Tensor, q_length: int
) -> tuple[dict[str, Any], LeftPadding | None]:
    """Adds the padding of valid [B, Sk] to the options. It waits for the device once."""
    on_host = valid.cpu().numpy()
    if on_host.all():
        return options, None
    earlier = on_host[:, :-1]
    later = on_host[:, 1:]
    if SHIFT_INVARIANT.issuperset(options) and (earlier <= later).all():  # on the left
        return options | {"kv_valid": valid}, LeftPadding(on_host.sum(1).tolist(), options, valid.device)
    if not (earlier >= later).all():
        return options | {"kv_valid": valid}, None
    if not SHIFT_INVARIANT.isdisjoint(options) and "q_positions" not in options:
        # By default the queries would move to each sequence's last valid key.
        options = {"align": "start", "q_offset": valid.shape[1] - q_length} | options
    return options | {"kv_lengths": valid.sum(1, dtype=torch.int32)}, None
