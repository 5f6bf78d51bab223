"""Attention kernels for CPUs and GPUs, over NumPy arrays, PyTorch tensors and anything else with DLPack."""

from ._attention import (
    attention_kernel,
    blocksparse_attention,
    flash_attention,
    flash_attention_backward,
    ring_attention,
    splash_attention,
)
from ._library import Error
from ._options import AttentionOptions
from ._packing import pack, pad_to_block, unpack
from ._ring import Ring, shard, unshard
from ._serving import merge_attention, write_cache
from ._splash import SplashMask
from ._ssd import ssd_scan, ssd_step

__all__ = [
    "AttentionOptions",
    "Error",
    "Ring",
    "SplashMask",
    "attention_kernel",
    "blocksparse_attention",
    "flash_attention",
    "flash_attention_backward",
    "merge_attention",
    "pack",
    "pad_to_block",
    "ring_attention",
    "shard",
    "splash_attention",
    "ssd_scan",
    "ssd_step",
    "unpack",
    "unshard",
    "write_cache",
]
