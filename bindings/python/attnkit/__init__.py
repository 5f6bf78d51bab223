"""Attention kernels for CPUs and GPUs, over NumPy arrays, PyTorch tensors and anything else with DLPack."""

from ._attention import AttentionOptions, attention_kernel, flash_attention
from ._library import Error
from ._serving import merge_attention, write_cache

__all__ = ["AttentionOptions", "Error", "attention_kernel", "flash_attention", "merge_attention", "write_cache"]
