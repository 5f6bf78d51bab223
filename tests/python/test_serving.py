"""KV caches, merging and decode."""

import itertools
import re
from pathlib import Path

import pytest
import torch
from checks import assert_close, exact, random_qkv

import attnkit

ROW_BYTES = {"f16": 256, "bf16": 256, "fp8_e4m3": 128, "q8_0": 136, "q4_0": 72}
ROW_BYTES |= {"q4_1": 80, "q5_0": 88, "q5_1": 96, "iq4_nl": 72}


def assert_stated_error(device, cache_type, label, **options):
    q, k, v = (torch.randn(8, n, heads, 128).to(device) for n, heads in ((1, 32), (2048, 8), (2048, 8)))
    dtype = {"f16": torch.float16, "bf16": torch.bfloat16}.get(cache_type, torch.uint8)
    caches = torch.empty(2, 8, 2048, 8, ROW_BYTES[cache_type], dtype=torch.uint8, device=device).view(dtype)
    types = {"k_type": cache_type, "v_type": cache_type}
    attnkit.write_cache(k, v, *caches, torch.arange(8 * 2048, dtype=torch.int32, device=device).view(8, -1), **types)
    expected = exact(q, k, v)
    error = (attnkit.flash_attention(q, *caches, **types, **options) - expected).norm() / expected.norm()
    manual = (Path(__file__).parents[2] / "docs/performance.md").read_text()
    stated = re.search(rf"^\| {label} \|.* ([\d.]+)% \|$", manual, re.M)
    assert 100 * error.item() == pytest.approx(float(stated[1]), rel=0.05)


@pytest.mark.parametrize("cache_type", ROW_BYTES)
def test_the_manual_gives_the_error_of_each_cache_type(device, cache_type):
    assert_stated_error(device, cache_type, cache_type)


def test_the_manual_gives_the_error_of_int8_products():
    assert_stated_error("cpu", "q8_0", "q8_0, with int8 products on the CPU", compute_type="int8")


@pytest.mark.parametrize("parts", [1, 2, 70])
def test_merged_shards_give_the_whole(device, parts):
    q, k, v = random_qkv(device)
    shards = zip(k.chunk(parts, 1), v.chunk(parts, 1), strict=True)
    outs, lses = zip(*(attnkit.flash_attention(q, *shard, return_lse=True) for shard in shards), strict=True)
    out, lse = attnkit.merge_attention(outs, lses)
    assert_close(out, exact(q, k, v))
    assert_close(lse, attnkit.flash_attention(q, k, v, return_lse=True)[1])
    assert torch.equal(attnkit.merge_attention(torch.stack(outs), torch.stack(lses))[0], out)


def test_bad_parts_name_the_cause():
    with pytest.raises(attnkit.Error, match="outs has 0 parts"):
        attnkit.merge_attention([], [])
    with pytest.raises(attnkit.Error, match=r"lses\[0\] has shape"):
        attnkit.merge_attention([torch.ones(1, 2, 3, 4)], [torch.ones(1, 3, 2)])


def test_a_tree_of_speculative_tokens(device):
    q, k, v = random_qkv(device, torch.float16, 900)
    mask = torch.ones(1, 1, 4, 900, dtype=torch.bool, device=device)
    mask[..., -4:] = torch.tensor([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]])
    assert "decode" in attnkit.attention_kernel(q[:, :4], k, v, mask=mask)
    assert_close(attnkit.flash_attention(q[:, :4], k, v, mask=mask), exact(q[:, :4], k, v, attn_mask=mask), 2e-3)


def test_each_sequence_has_its_own_scales(device):
    q, k, v = random_qkv(device)
    scales = {name: torch.rand(2, 2, device=device) + 0.5 for name in ("k_scale", "v_scale")}
    caches = torch.empty(2, *k.shape, device=device).to(torch.float8_e4m3fn)
    attnkit.write_cache(k, v, *caches, torch.arange(140, device=device).view(2, 70), **scales)
    stored = [cache.float() * scale[:, None, :, None] for cache, scale in zip(caches, scales.values(), strict=True)]
    assert_close(stored[0], k.double(), 0.04)
    assert_close(attnkit.flash_attention(q, *caches, **scales), exact(q, *stored))


@pytest.mark.parametrize("int8", ["int8", torch.int8])
def test_int8_products(device, int8):
    q, k, v = random_qkv(device)
    cache = torch.empty(2, 70, 2, 34, dtype=torch.uint8, device=device)
    attnkit.write_cache(k, None, cache, None, torch.arange(140, device=device).view(2, 70), k_type="q8_0")
    out = attnkit.flash_attention(q[:, :1], cache, v, k_type="q8_0", compute_type=int8)
    assert_close(out, exact(q[:, :1], k, v), 0.02)


def test_a_graph_replays_a_changing_batch(gpu):
    q = torch.randn(300, 8, 64, device=gpu).half()
    k, v = torch.randn(2, 600, 16, 2, 64, device=gpu).half()
    cu_seqlens = torch.zeros(4, device=gpu, dtype=torch.int32)
    kv_lengths = torch.zeros(3, device=gpu, dtype=torch.int32)
    page_table = torch.zeros(3, 200, device=gpu, dtype=torch.int32)
    options = {"cu_seqlens_q": cu_seqlens, "kv_lengths": kv_lengths, "page_table": page_table}
    attnkit.flash_attention(q, k, v, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attnkit.flash_attention(q, k, v, **options)

    for ends, lengths in (([1, 2, 3], [16, 3200, 700]), ([250, 251, 253], [300, 1, 2999]), ([1, 101, 300], [3000] * 3)):
        cu_seqlens[1:] = torch.tensor(ends)
        kv_lengths[:] = torch.tensor(lengths)
        page_table[:] = torch.randperm(600).view(3, -1)
        graph.replay()
        for b, (start, end) in enumerate(itertools.pairwise([0, *ends])):
            keys, values = (cache[page_table[b].long()].flatten(0, 1)[None, : lengths[b]] for cache in (k, v))
            assert_close(out[None, start:end], exact(q[None, start:end], keys, values), 2e-3)


@pytest.mark.parametrize(
    ("dtype", "k_type"),
    [
        (torch.float8_e5m2, "fp8_e4m3"),
        (torch.float8_e4m3fnuz, "fp8_e4m3"),
        (torch.bool, "fp8_e4m3"),
        (torch.float8_e4m3fn, "q8_0"),
    ],
)
def test_only_plain_bytes_are_read_as_another_type(dtype, k_type):
    x = torch.ones(1, 1, 1, 32)
    cache = torch.ones(1, 1, 1, 34 if k_type == "q8_0" else 32).to(dtype)
    with pytest.raises(attnkit.Error, match="k has type"):
        attnkit.flash_attention(x, cache, x, k_type=k_type)
    with pytest.raises(attnkit.Error, match="k_cache has type"):
        attnkit.write_cache(x, None, cache, None, [0], k_type=k_type)


def test_a_misspelt_keyword_gets_a_suggestion():
    with pytest.raises(TypeError, match="thread is no option; did you mean threads"):
        attnkit.merge_attention([], [], thread=1)
    with pytest.raises(TypeError, match="totl is no option; did you mean total"):
        attnkit.pack(torch.zeros(1, 2), [0, 2], totl=2)
