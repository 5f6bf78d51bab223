"""The Mamba-2 scan and step, also inside a Hugging Face model."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from checks import assert_close
from transformers import Mamba2Config, Mamba2ForCausalLM
from transformers.models.mamba2 import modeling_mamba2

import attnkit


def scan(x, dt, A, B, C, chunk_size, return_final_states, **given):
    options = {name: given[name] for name in ("D", "z", "dt_bias", "dt_softplus", "dt_limit", "initial_states")}
    cu_seqlens = [b * x.shape[1] for b in range(len(x) + 1)]
    out, states = attnkit.ssd_scan(
        x.flatten(0, 1), dt.flatten(0, 1), A, B.flatten(0, 1), C.flatten(0, 1), cu_seqlens=cu_seqlens, **options
    )
    return (out.view_as(x), states) if return_final_states else out.view_as(x)


def step(states, x, dt, A, B, C, D, z, dt_bias, dt_softplus, **_):
    return attnkit.ssd_step(
        states, x, dt[..., 0], A[:, 0, 0], B, C, D=D, z=z, dt_bias=dt_bias[:, 0], dt_softplus=dt_softplus
    )


@torch.no_grad()
def test_mamba2_gives_the_stock_logits(device, monkeypatch):
    sizes = {"hidden_size": 128, "num_heads": 4, "head_dim": 64, "state_size": 32, "n_groups": 2, "chunk_size": 32}
    model = Mamba2ForCausalLM(Mamba2Config(vocab_size=99, num_hidden_layers=2, **sizes)).to(device).eval()
    prompt = torch.randint(3, 99, (2, 150), device=device)

    def logits():
        options = {"max_new_tokens": 8, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        return torch.cat([model(prompt).logits, torch.stack(model.generate(prompt, **options).logits, 1)], 1)

    stock = logits()
    replacements = {"mamba2_chunk_scan": Mock(wraps=scan), "mamba2_selective_state_update": Mock(wraps=step)}
    for name, replacement in replacements.items():
        monkeypatch.setattr(modeling_mamba2, name, replacement)
    assert_close(logits(), stock.double(), 1e-4)
    assert all(replacement.called for replacement in replacements.values())


def test_steps_continue_a_scan_in_a_pool(device):
    x, dt, B, C = (torch.randn(100, *shape, device=device) for shape in ((4, 8), (4,), (2, 16), (2, 16)))
    A = -torch.rand(4, device=device)
    pool = torch.zeros(5, 4, 8, 16, device=device)
    whole, final = attnkit.ssd_scan(x, dt, A, B, C)
    attnkit.ssd_scan(
        x[:97], dt[:97], A, B[:97], C[:97], initial_states=pool, state_indices=[-1], final_state_indices=[3]
    )
    x, dt, B, C = (t[None, 97:] for t in (x, dt, B, C))
    out = attnkit.ssd_step(pool, x, dt, A, B, C, state_indices=[3], final_state_indices=[[-1, 4, 1]])
    assert_close(out[0], whole[97:].double())
    assert_close(pool[1], final[0].double())
    assert not pool[[0, 2]].any()


def test_a_step_writes_another_pool(device):
    x, dt, B, C = (torch.randn(2, *shape, device=device) for shape in ((4, 8), (4,), (2, 16), (2, 16)))
    inputs = (x, dt.abs(), -torch.rand(4, device=device), B, C)
    pool = torch.randn(5, 4, 8, 16, device=device)
    before = pool.clone()
    in_place = pool[[4, 1]]
    expected = attnkit.ssd_step(in_place, *inputs)
    for states, options in ((pool, {}), (None, {"initial_states": pool})):
        final = torch.zeros_like(in_place)
        out = attnkit.ssd_step(states, *inputs, state_indices=[4, 1], final_states=final, **options)
        assert torch.equal(out, expected)
        assert torch.equal(final, in_place)
        assert torch.equal(pool, before)
    with pytest.raises(attnkit.Error, match="states is missing"):
        attnkit.ssd_step(None, *inputs)
    with pytest.raises(attnkit.Error, match="states is given with initial_states"):
        attnkit.ssd_step(in_place, *inputs, initial_states=pool, final_states=final)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dt_limit": 3}, "dt_limit is 3"),
        ({"state_dtype": "int32"}, "state_dtype"),
        ({"return_raw_states": True}, "cu_chunk_seqlens"),
    ],
)
def test_bad_options_name_the_cause(options, message):
    x = np.ones((3, 1, 1), np.float32)
    with pytest.raises(attnkit.Error, match=message):
        attnkit.ssd_scan(x, x[..., 0], [-1.0], x, x, **options)
