"""Each library's fastest way to run a case. A runner takes the inputs and returns out in their layout."""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import attnkit
from cases import Case, Inputs

Runner = Callable[[Inputs], torch.Tensor]


def _window(case: Case) -> tuple[int, int]:
    return (case.window - 1, 0) if case.window else (-1, -1)


def ours(case: Case, device: str) -> Runner:
    options = attnkit.AttentionOptions(
        causal=case.causal, max_q_length=case.q_length, max_kv_length=case.kv_length, threads=torch.get_num_threads()
    )
    if case.splash:
        options["splash_mask"] = attnkit.SplashMask.local(
            (case.q_length, case.kv_length), _window(case), case.kv_length - case.q_length
        )
    else:
        options["window"] = _window(case)
    if case.document:
        ids = torch.arange(case.q_length, dtype=torch.int32, device=device) // case.document
        options["q_segment_ids"] = options["kv_segment_ids"] = ids.expand(case.batch, -1)
    if case.block_size:
        options["layout"], options["block_size"] = case.blocks.to(device), (case.block_size, case.block_size)

    def run(x: Inputs) -> torch.Tensor:
        options["cu_seqlens_q"] = options["cu_seqlens_k"] = x.starts
        options["out"] = x.q.new_empty(*x.q.shape[:-1], case.value_size)
        out: torch.Tensor = attnkit.flash_attention(x.q, x.k, x.v, **options)
        del options["out"]
        return out

    return run


def _sdpa(case: Case, backend: SDPBackend) -> Runner | None:
    one_token = case.q_length == 1
    if case.sparse or case.packed or (case.causal and not one_token and case.q_length != case.kv_length):
        return None

    def run(x: Inputs) -> torch.Tensor:
        k, v = x.k.transpose(1, 2), x.v.transpose(1, 2)
        with sdpa_kernel(backend):
            if one_token and not k.is_cuda:  # a head group as query rows is three times as fast as enable_gqa
                q = x.q.reshape(case.batch, case.kv_heads, -1, case.head_size)
                return scaled_dot_product_attention(q, k, v).reshape(case.batch, 1, case.q_heads, -1)
            causal, grouped = case.causal and not one_token, case.q_heads != case.kv_heads
            return scaled_dot_product_attention(
                x.q.transpose(1, 2), k, v, is_causal=causal, enable_gqa=grouped
            ).transpose(1, 2)

    return run


def _flash_attention_2(case: Case) -> Runner | None:
    if not case.packed:
        return _sdpa(case, SDPBackend.FLASH_ATTENTION)

    def run(x: Inputs) -> Any:
        lengths = (x.starts, x.starts, case.q_length, case.kv_length)
        return torch.ops.aten._flash_attention_forward(x.q, x.k, x.v, *lengths, 0.0, case.causal, False)[0]

    return run


def _flash_attention_3(case: Case) -> Runner | None:
    if case.document or case.block_size or not importlib.util.find_spec("flash_attn_interface"):
        return None
    from flash_attn_interface import flash_attn_func, flash_attn_varlen_func

    options = {"causal": case.causal, "window_size": _window(case), "num_splits": 0 if case.memory_bound else 1}
    if case.packed:
        return lambda x: flash_attn_varlen_func(
            x.q, x.k, x.v, x.starts, x.starts, case.q_length, case.kv_length, **options
        )
    return lambda x: flash_attn_func(x.q, x.k, x.v, **options)


def _flex(case: Case, device: str) -> Runner | None:
    if not case.sparse:
        return None
    batch, heads = (case.batch, case.q_heads) if case.block_size else (None, None)
    if case.block_size and not (case.causal or case.window):  # whole blocks need no function
        blocks = case.blocks.to(device)
        counts, indices = blocks.sum(-1).int(), blocks.int().argsort(dim=-1, descending=True, stable=True).int()
        lengths = (case.q_length, case.kv_length)
        mask = BlockMask.from_kv_blocks(0 * counts, indices, counts, indices, case.block_size, seq_lengths=lengths)
    else:
        mask = create_block_mask(case.visibility(device), batch, heads, case.q_length, case.kv_length, device=device)
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    grouped = case.q_heads != case.kv_heads
    return lambda x: compiled(
        *(t.transpose(1, 2) for t in (x.q, x.k, x.v)), block_mask=mask, enable_gqa=grouped
    ).transpose(1, 2)


def peers(case: Case, device: str) -> dict[str, Runner]:
    """Those that are installed and offer this case."""
    if device == "cpu":
        runners = {"PyTorch": _sdpa(case, SDPBackend.FLASH_ATTENTION)}
    else:
        runners = {
            "FA2": _flash_attention_2(case),
            "cuDNN": _sdpa(case, SDPBackend.CUDNN_ATTENTION),
            "FA3": _flash_attention_3(case),
        }
    runners["FlexAttention"] = _flex(case, device)
    return {name: runner for name, runner in runners.items() if runner}
