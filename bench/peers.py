"""Each library's attention call, as a runner that takes the inputs and returns out in their layout.

A peer is imported only for a case that it offers, so the import's error says that it is absent.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import attnkit
import ggml
from cases import Case, Inputs

Runner = Callable[[Inputs], torch.Tensor]
Library = Callable[[Case, str], Runner | None]  # given the case and the device; None if it does not offer the case

_MAX_FLASH_HEAD_SIZE = 256  # of FlashAttention, and of cuDNN
_FLEX_TILE = 128  # FlexAttention's queries and keys, unless it is told of smaller ones


def _window(case: Case) -> tuple[int, int]:
    """(left, right) as FlashAttention counts them. The case's window includes the query's own key."""
    return (case.window - 1, 0) if case.window else (-1, -1)


def _attnkit(case: Case, device: str) -> Runner:
    options = attnkit.AttentionOptions(
        causal=case.causal,
        dropout=case.dropout,
        max_q_length=case.q_length,
        max_kv_length=case.kv_length,
        threads=torch.get_num_threads(),
    )
    if case.quantised:
        options["k_type"] = options["v_type"] = case.cache_type
        options["compute_type"] = case.compute_type
    if case.splash:
        shape = (case.q_length, case.kv_length)
        options["splash_mask"] = attnkit.SplashMask.local(shape, _window(case), offset=case.kv_length - case.q_length)
    elif case.window:
        options["window"] = _window(case)
    if case.document:
        ids = torch.arange(case.q_length, dtype=torch.int32, device=device) // case.document
        options["q_segment_ids"] = ids.expand(case.batch, -1)
        options["kv_segment_ids"] = ids.expand(case.batch, -1)
    if case.block_size:
        options["layout"] = case.blocks.to(device)
        options["block_size"] = (case.block_size, case.block_size)

    def run(inputs: Inputs) -> torch.Tensor:
        tensors = dict(vars(inputs))  # the fields are named as attnkit's arguments are
        if case.packed:  # attnkit would zero an out of its own
            tensors["out"] = inputs.q.new_empty(*inputs.q.shape[:-1], case.value_size)
        out: torch.Tensor = attnkit.flash_attention(**tensors, **options)
        return out

    return run


def _head_major(inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Views of q, k and v as [B, H, S, D], which PyTorch's calls take."""
    return inputs.q.transpose(1, 2), inputs.k.transpose(1, 2), inputs.v.transpose(1, 2)


def _sdpa(backend: SDPBackend, case: Case, device: str) -> Runner | None:
    is_decode = case.q_length == 1
    is_causal = case.causal and not is_decode
    if case.sparse or case.packed or case.page_size or case.v_in_k or case.quantised:
        return None
    if is_causal and case.q_length != case.kv_length:  # SDPA aligns the mask at the start, and the cases at the end
        return None
    takes_f32 = device == "cpu" or backend == SDPBackend.EFFICIENT_ATTENTION
    if case.type == "fp8" or (case.type == "f32" and not takes_f32):
        return None
    if backend == SDPBackend.CUDNN_ATTENTION and (case.head_size % 8 or case.head_size > _MAX_FLASH_HEAD_SIZE):
        return None
    if backend == SDPBackend.FLASH_ATTENTION and case.value_size != case.head_size:
        return None
    is_grouped = case.q_heads != case.kv_heads

    def run(inputs: Inputs) -> torch.Tensor:
        q, k, v = _head_major(inputs)
        attend = functools.partial(scaled_dot_product_attention, attn_mask=inputs.bias, dropout_p=case.dropout)
        with sdpa_kernel(backend):
            if is_decode and not k.is_cuda:  # a head group as query rows is three times as fast as enable_gqa
                q = inputs.q.reshape(case.batch, case.kv_heads, -1, case.head_size)
                return attend(q, k, v).reshape(case.batch, 1, case.q_heads, -1)
            return attend(q, k, v, is_causal=is_causal, enable_gqa=is_grouped).transpose(1, 2)

    return run


def _pytorch_cpu(case: Case, device: str) -> Runner | None:
    backend = SDPBackend.MATH if case.dropout else SDPBackend.FLASH_ATTENTION  # its flash kernel has no dropout
    return _sdpa(backend, case, device)


def _memory_efficient(case: Case, device: str) -> Runner | None:
    """It stands in for FlashAttention-2, which takes no bias, no f32 and no wide heads."""
    stands_in = case.bias or case.type == "f32" or case.head_size > _MAX_FLASH_HEAD_SIZE
    return _sdpa(SDPBackend.EFFICIENT_ATTENTION, case, device) if stands_in else None


def _varlen_arguments(case: Case, inputs: Inputs) -> tuple[Any, ...]:
    """How FlashAttention's varlen calls begin."""
    return inputs.q, inputs.k, inputs.v, inputs.cu_seqlens_q, inputs.cu_seqlens_k, case.q_length, case.kv_length


def _flash_attention_2(case: Case, device: str) -> Runner | None:
    if case.bias or case.page_size or case.head_size > _MAX_FLASH_HEAD_SIZE:
        return None
    if not case.packed:
        return _sdpa(SDPBackend.FLASH_ATTENTION, case, device)
    options = {"dropout_p": case.dropout, "is_causal": case.causal, "return_debug_mask": False}
    return lambda inputs: torch.ops.aten._flash_attention_forward(*_varlen_arguments(case, inputs), **options)[0]


def _flash_attention_3(case: Case, _device: str) -> Runner | None:
    if case.listed_keys or case.type == "f32" or case.head_size % 8:
        return None
    if case.document or case.block_size or case.bias or case.dropout:
        return None
    from flash_attn_interface import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

    num_splits = 0 if case.memory_bound or case.page_size else 1  # 0 lets it choose the KV splits
    options = {"causal": case.causal, "window_size": _window(case), "num_splits": num_splits}

    def run_on_pages(inputs: Inputs) -> Any:
        q, k, qv = inputs.q, inputs.k, None
        if case.v_in_k:  # MLA's scores are q . k + qv . v, where q and k are the channels after v
            qv = q[..., : case.value_size]
            q = q[..., case.value_size :]
            k = k[..., case.value_size :]
        cache = {"page_table": inputs.page_table, "cache_seqlens": inputs.kv_lengths}
        queries = {"qv": qv, "cu_seqlens_q": inputs.cu_seqlens_q, "max_seqlen_q": case.q_length}
        return flash_attn_with_kvcache(q, k, inputs.v, **cache, **queries, **options)

    if case.page_size:
        return run_on_pages
    if case.packed:
        return lambda inputs: flash_attn_varlen_func(*_varlen_arguments(case, inputs), **options)
    return lambda inputs: flash_attn_func(inputs.q, inputs.k, inputs.v, **options)


def _sparse_flash_mla(case: Case) -> Runner | None:
    """It takes one sequence, without a batch axis."""
    if case.batch > 1:
        return None
    from flash_mla import flash_mla_sparse_fwd

    def run(inputs: Inputs) -> Any:
        assert inputs.key_indices is not None
        scale = case.head_size**-0.5
        return flash_mla_sparse_fwd(inputs.q[0], inputs.k[0], inputs.key_indices[0], scale, case.value_size)[0][None]

    return run


def _flash_mla(case: Case, _device: str) -> Runner | None:
    if case.listed_keys or (case.head_size > _MAX_FLASH_HEAD_SIZE and not case.v_in_k):
        return _sparse_flash_mla(case)
    if not (case.v_in_k and case.page_size):
        return None
    from flash_mla import flash_mla_with_kvcache, get_mla_metadata

    schedule, _ = get_mla_metadata()  # the first call fills it in, and the timed ones reuse it as a model's layers do
    return lambda inputs: flash_mla_with_kvcache(
        inputs.q, inputs.k, inputs.page_table, inputs.kv_lengths, case.value_size, schedule, causal=case.causal
    )[0]


def _block_mask(case: Case, device: str) -> Any:
    if case.block_size and not (case.causal or case.window):  # all blocks are full, so none needs a mask function
        blocks = case.blocks.to(device)
        counts = blocks.sum(-1).int()
        indices = blocks.int().argsort(dim=-1, descending=True, stable=True).int()
        return BlockMask.from_kv_blocks(
            kv_num_blocks=torch.zeros_like(counts),
            kv_indices=indices,
            full_kv_num_blocks=counts,
            full_kv_indices=indices,
            BLOCK_SIZE=case.block_size,
            seq_lengths=(case.q_length, case.kv_length),
        )
    batch, heads = (case.batch, case.q_heads) if case.block_size else (None, None)  # None broadcasts
    return create_block_mask(case.visibility(device), batch, heads, case.q_length, case.kv_length, device=device)


def _flex(case: Case, device: str) -> Runner | None:
    if not case.sparse or case.page_size or case.dropout or case.quantised:
        return None
    options: dict[str, Any] = {"block_mask": _block_mask(case, device), "enable_gqa": case.q_heads != case.kv_heads}
    if 0 < case.block_size < _FLEX_TILE:
        options["kernel_options"] = {"BLOCK_M": case.block_size, "BLOCK_N": case.block_size}
    torch.compiler.reset()  # after eight recompilations it would run uncompiled
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    return lambda inputs: compiled(*_head_major(inputs), **options).transpose(1, 2)


def _ggml(case: Case, device: str) -> Runner | None:
    """It takes q and gives out in f32, and takes any kind of visibility as a dense mask."""
    if case.listed_keys:
        return None
    if case.packed or case.page_size or case.block_size or case.bias or case.dropout or case.backward:
        return None
    mask = None
    if case.sparse or (case.causal and case.q_length > 1):
        visible = case.visibility(device)(0, 0, torch.arange(case.q_length)[:, None], torch.arange(case.kv_length))
        mask = torch.where(visible, 0, -torch.inf).half()
    in_f32 = functools.cache(torch.Tensor.float)  # so that the timed calls convert nothing

    def run(inputs: Inputs) -> torch.Tensor:
        out = torch.empty(*inputs.q.shape[:-1], case.value_size)
        ggml.flash_attention(*_head_major(replace(inputs, q=in_f32(inputs.q))), mask, case.cache_type, out)
        return out

    return run


LIBRARIES: dict[str, dict[str, Library]] = {
    "cpu": {"attnkit": _attnkit, "PyTorch": _pytorch_cpu, "FlexAttention": _flex, "ggml": _ggml},
    "cuda": {
        "attnkit": _attnkit,
        "FA2": _flash_attention_2,
        "cuDNN": functools.partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
        "FA3": _flash_attention_3,
        "FlashMLA": _flash_mla,
        "Memory-efficient": _memory_efficient,
        "FlexAttention": _flex,
    },
}
