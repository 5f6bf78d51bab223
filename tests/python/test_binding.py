"""Arrays, options and streams, as the Python calls take them."""

import copy
import inspect
import pickle
import typing

import numpy as np
import pytest
import torch
from checks import assert_close, exact, random_qkv

import attnkit


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 2e-3), (torch.bfloat16, 1e-2)])
def test_tensors(device, dtype, tolerance):
    q, k, v = random_qkv(device, dtype)
    out, lse = attnkit.flash_attention(q, k, v, causal=True, return_lse=True)
    assert (out.dtype, out.device, lse.dtype, lse.shape) == (dtype, q.device, torch.float32, (2, 70, 4))
    assert_close(out, exact(q, k, v, is_causal=True), tolerance)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("spread", [1, 3])
def test_error_is_at_most_twice_that_of_plain_attention(device, dtype, size, spread):
    q, k, v = (spread * torch.randn(1, 1000, 4, size, device=device).to(dtype) for _ in range(3))
    scores = torch.einsum("bihd,bjhd->bhij", q, k) / size**0.5
    scores.masked_fill_(torch.ones(1000, 1000, dtype=torch.bool, device=device).triu(1), -torch.inf)
    plain = torch.einsum("bhij,bjhd->bihd", scores.softmax(-1), v)
    expected = exact(q, k, v, is_causal=True)
    error = attnkit.flash_attention(q, k, v, causal=True) - expected
    assert error.abs().max() <= 2 * (plain - expected).abs().max()
    assert error.norm() <= 2 * (plain - expected).norm()


def test_numpy_arrays_of_any_strides():
    q, k, v = (x.numpy() for x in random_qkv())
    k.flags.writeable = False
    out = attnkit.flash_attention(np.asfortranarray(q), k, v[:, ::-1])
    assert isinstance(out, np.ndarray)
    assert_close(out, exact(q, k.copy(), v[:, ::-1].copy()))


def test_views_are_not_copied(device):
    fused = torch.randn(2, 70, 3, 4, 32, device=device)
    expected = exact(*fused.unbind(2))
    out = torch.empty(2, 4, 70, 32, device=device).transpose(1, 2)
    assert attnkit.flash_attention(*fused.unbind(2), out=out) is out
    assert_close(out, expected)
    with pytest.raises(attnkit.Error, match="out overlaps k"):  # so the library saw k's own address
        attnkit.flash_attention(*fused.unbind(2), out=fused[:, :, 1])


def test_another_kind_of_array_comes_back_as_that_kind():
    class Foreign:
        def __init__(self, array):
            self.array = array
            self.dtype = array.dtype
            self.__dlpack__ = array.__dlpack__
            self.__dlpack_device__ = array.__dlpack_device__

        def __array_namespace__(self):
            return Foreign

        @staticmethod
        def from_dlpack(array):
            return Foreign(np.from_dlpack(array))

    q, k, v = (x.numpy() for x in random_qkv())
    assert_close(attnkit.flash_attention(Foreign(q), Foreign(k), Foreign(v)).array, exact(q, k, v))


def test_options_as_people_type_them(device):
    q, k, v = random_qkv(device)
    out = attnkit.flash_attention(
        q, k, v, align="START", window=[2**63, 0], kv_lengths=[70, 70], v_scale=2, softcap=None, compute_type="F32"
    )
    assert_close(out, 2 * exact(q, k, v, is_causal=True))


def test_a_scale_of_zero_counts(device):
    q, k, v = random_qkv(device)
    assert_close(attnkit.flash_attention(q, k, v, scale=0), exact(q * 0, k, v))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"casual": True}, "casual is no option; did you mean causal"),
        ({"kv_valid": torch.ones(1, 1, dtype=torch.int64)}, "kv_valid has type int64; expected bool"),
        ({"causal": "no"}, "causal is 'no'"),
        ({"window": 5}, "window is 5"),
        ({"chunk": 2**32 + 4}, "chunk is 4294967300"),
        ({"chunk": 1.5}, "chunk is 1.5"),
        ({"align": "left"}, "align is 'left'"),
        ({"scale": float("nan")}, "scale is nan"),
        ({"kv_lengths": torch.tensor([1, 2**32 + 2])}, "kv_lengths holds 4294967298"),
        ({"kv_lengths": [1.5, 2]}, "kv_lengths is a list"),
        ({"kv_lengths": [2**32, 2]}, "kv_lengths is a list"),
        ({"kv_lengths": [71, 2]}, r"kv_lengths\[0\] is 71"),
        ({"mask": torch.ones(2, 70, 70, dtype=torch.bool)}, "mask has rank 3"),
        ({"k_type": "q8_0"}, "k has type torch.float32"),
        ({"out": np.broadcast_to(np.float32(0), (2, 70, 4, 32))}, "out is read-only"),
    ],
)
def test_bad_options_name_the_cause(options, message):
    with pytest.raises(attnkit.Error, match=message):
        attnkit.flash_attention(*random_qkv(), **options)


def test_mixed_devices_are_refused(gpu):
    q, k, v = random_qkv(gpu)
    with pytest.raises(attnkit.Error, match="k is on cpu"):
        attnkit.flash_attention(q, k.cpu(), v)


def test_the_call_runs_on_the_current_stream(gpu):
    q, k, v = random_qkv(gpu, torch.bfloat16)
    attnkit.flash_attention(q, k, v)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        out = attnkit.flash_attention(q, k, v.fill_(7))
    torch.cuda.synchronize()
    assert (out == 7).all()


@pytest.mark.parametrize("rows", [1, 200])
def test_a_graph_replays_with_new_lengths(gpu, rows):
    q = torch.zeros(1, rows, 1, 64, device=gpu, dtype=torch.float16)
    v = torch.arange(4000, device=gpu).half().reshape(1, -1, 1, 1).repeat(1, 1, 1, 64)
    lengths = torch.tensor([16], device=gpu, dtype=torch.int32)
    attnkit.flash_attention(q, v, v, kv_lengths=lengths)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attnkit.flash_attention(q, v, v, kv_lengths=lengths)
    for length in (16, 4000, 17):
        lengths.fill_(length)
        graph.replay()
        assert_close(out, torch.full_like(out, (length - 1) / 2).double(), 2e-3)


def test_what_pytorch_users_pass(device):
    q, k, v = random_qkv(device)
    mask = torch.rand(70, 70, device=device) > 0.5
    bias = torch.randn(70, 70, device=device)
    positions = torch.arange(70, device=device)[None]
    out = attnkit.flash_attention(q, k[:1], v[:1], mask=mask, bias=bias, q_positions=positions, window=(99, 99))
    assert_close(out, exact(q, k[[0, 0]], v[[0, 0]], attn_mask=bias.double().masked_fill(~mask, -torch.inf)))
    assert_close(attnkit.flash_attention(q[:1], k, v), exact(q[[0, 0]], k, v))
    per_head = torch.rand(4, device=device).bfloat16()
    narrow, wide = (attnkit.flash_attention(q, k, v, sinks=x, alibi_slopes=x) for x in (per_head, per_head.float()))
    assert torch.equal(narrow, wide)


def test_a_broadcast_input_gets_the_sum_of_its_gradients():
    q, k, v = random_qkv()
    k = k[:1].requires_grad_()
    (expected,) = torch.autograd.grad(exact(q, k[[0, 0]], v).sum(), k)
    out, lse = attnkit.flash_attention(q, k, v, return_lse=True)
    by_hand = attnkit.flash_attention_backward(torch.ones_like(out), q, k, v, out, lse)[1]
    torch.testing.assert_close([by_hand, *torch.autograd.grad(out.sum(), k)], [expected] * 2, atol=1e-4, rtol=1e-4)


def test_the_backward_pass_uses_an_f32_out(device):
    columns = ([0], [100, 100], [256, 258])
    q, k, v = (torch.tensor(x, device=device, dtype=torch.bfloat16).view(1, -1, 1, 1) for x in columns)
    q.requires_grad_()
    for options in ({"out_dtype": torch.float32}, {"out": torch.empty_like(q, dtype=torch.float32)}):
        out = attnkit.flash_attention(q, k, v, **options)
        assert (out.item(), torch.autograd.grad(out, q)[0].item()) == (257, 0)


def test_an_immutable_array_is_no_out():
    jnp = pytest.importorskip("jax.numpy")
    x = jnp.ones((1, 2, 1, 8), jnp.bfloat16)
    with pytest.raises(attnkit.Error, match=r"out is an array of jax.*immutable"):
        attnkit.flash_attention(x, x, x, out=x + 1)


def test_masks_pickle_and_copy():
    masks = attnkit.SplashMask
    dense = masks.from_dense(np.eye(20, dtype=bool))
    mask = masks.per_head([~masks.causal((20, 20), 2) | dense, masks.local((20, 20), (3, 1)) & ~dense])
    for twin in (pickle.loads(pickle.dumps(mask)), copy.deepcopy(mask)):
        assert all(np.array_equal(twin.picture(head), mask.picture(head)) for head in (0, 1))


def test_the_package_describes_itself():
    assert attnkit.__version__ == attnkit._library.load().ak_version().decode()
    for name in attnkit.__all__:
        if inspect.isfunction(call := getattr(attnkit, name)):
            assert "return" in typing.get_type_hints(call)
    for option in typing.get_type_hints(attnkit.AttentionOptions):
        assert f"\n    {option}: " in attnkit.flash_attention.__doc__
