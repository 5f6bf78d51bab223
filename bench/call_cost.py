#!/usr/bin/env python3
"""Times tiny calls against PyTorch's SDPA in one process, which shows what a call costs the host.

On a GPU the kernels are shorter than their launches, so the queue never fills and the host's time is all that counts.
"""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

import attnkit

CALLS_IN_A_ROUND = 20
LAYERS = 16  # as in a Llama of 1B parameters

Call = Callable[[], object]
Options = dict[str, Any]


def microseconds(calls: list[Call], device: str, rounds: int) -> list[float]:
    """Each call's best round. The calls take turns, so that they meet the same machine."""
    best = [float("inf")] * len(calls)
    for _ in range(rounds):
        for n, call in enumerate(calls):
            if device == "cuda":
                torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(CALLS_IN_A_ROUND):
                call()
            best[n] = min(best[n], (time.perf_counter() - start) / CALLS_IN_A_ROUND * 1e6)
    return best


def dtype_on(device: str) -> torch.dtype:
    return torch.bfloat16 if device == "cuda" else torch.float32


def timed(function: Callable[..., Any], inputs: list[torch.Tensor], options: Options, gradients: str | None) -> Call:
    """`gradients` is "tracked", or "computed" by a backward pass."""
    inputs = [x.detach().requires_grad_(gradients is not None) for x in inputs]
    if gradients != "computed":
        return lambda: function(*inputs, **options)
    dout = torch.ones_like(inputs[0])
    return lambda: torch.autograd.grad(function(*inputs, **options), inputs, dout)


def pair(device: str, queries: int, *, padded: bool = False, gradients: str | None = None) -> list[Call]:
    """attnkit's call and SDPA's, on 16 keys."""
    ours = [torch.randn(1, n, 2, 64, device=device, dtype=dtype_on(device)) for n in (queries, 16, 16)]
    theirs = [x.transpose(1, 2) for x in ours]
    valid = torch.ones(1, 16, dtype=torch.bool, device=device)
    our_options: Options = {"kv_valid": valid} if padded else {"causal": queries > 1}
    their_options: Options = {"attn_mask": valid[None, None]} if padded else {"is_causal": queries > 1}
    return [
        timed(attnkit.flash_attention, ours, our_options, gradients),
        timed(scaled_dot_product_attention, theirs, their_options, gradients),
    ]


def drop_in_pair(device: str, queries: int, gradients: str | None = None) -> list[Call]:
    """The drop-in and PyTorch's own function."""
    inputs = [torch.randn(1, 2, n, 64, device=device, dtype=dtype_on(device)) for n in (queries, 16, 16)]
    options = {"is_causal": True} if queries > 1 else {}
    functions = (attnkit.scaled_dot_product_attention, scaled_dot_product_attention)
    return [timed(function, inputs, options, gradients) for function in functions]


def transformers_pair(device: str, layers: int | None, padded: bool = False) -> list[Call]:
    """Decode with GQA under "attnkit" and "sdpa": one layer's call, or a forward pass's mask and so many layers."""
    from transformers import AttentionInterface, AttentionMaskInterface

    import attnkit.transformers

    module: Any = torch.nn.Module()
    module.is_causal = True
    module.num_key_value_groups = 2
    dtype = dtype_on(device)
    q, k, v = [torch.randn(2, heads, n, 64, device=device, dtype=dtype) for heads, n in ((4, 1), (2, 16), (2, 16))]
    valid = (torch.arange(16) >= torch.tensor([[0], [5]])).to(device) if padded else None
    request = {"batch_size": 2, "q_length": 1, "kv_length": 16, "q_offset": 15, "dtype": dtype, "device": q.device}

    def under(name: str) -> Call:
        attention = AttentionInterface()[name]
        create_mask = functools.partial(AttentionMaskInterface()[name], attention_mask=valid, **request)
        ready_mask = create_mask()

        @torch.no_grad()
        def forward_pass() -> None:
            mask = create_mask()
            for _ in range(layers or 0):
                attention(module, q, k, v, mask, dropout=0.0, scaling=0.125, use_cache=True)

        if layers is None:
            return lambda: attention(module, q, k, v, ready_mask, dropout=0.0, scaling=0.125, use_cache=True)
        return forward_pass

    return [under(attnkit.transformers.NAME), under("sdpa")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--threads", type=int, default=1, help="CPU threads of both")
    parser.add_argument("--transformers", action="store_true", help="also time Transformers' layers and masks")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    cases = {
        "decode": pair(args.device, 1),
        "decode, padded": pair(args.device, 1, padded=True),
        "prefill": pair(args.device, 16),
        "prefill, requires_grad": pair(args.device, 16, gradients="tracked"),
        "prefill and backward": pair(args.device, 16, gradients="computed"),
        "decode, drop-in": drop_in_pair(args.device, 1),
        "drop-in and backward": drop_in_pair(args.device, 16, "computed"),
    }
    if args.transformers:
        cases["Transformers, a layer"] = transformers_pair(args.device, None)
        cases[f"a mask and {LAYERS} layers"] = transformers_pair(args.device, LAYERS)
        cases["the same, padded"] = transformers_pair(args.device, LAYERS, padded=True)
    print(f"{'µs on the host':24}{'attnkit':>9}{'SDPA':>9}{'ratio':>9}")
    for name, calls in cases.items():
        ours, theirs = microseconds(calls, args.device, args.rounds)
        print(f"{name:24}{ours:9.1f}{theirs:9.1f}{ours / theirs:9.2f}")


if __name__ == "__main__":
    main()
