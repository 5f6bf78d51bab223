"""What each rank of test_ring.py runs."""

import sys

import numpy as np
import pytest
import torch
from mpi4py import MPI

import attnkit

ring = attnkit.Ring(MPI.COMM_WORLD)
assert ring.size == 3
q, k, v = np.random.default_rng(0).standard_normal((3, 2, 100, 4, 16), np.float32)
expected = attnkit.flash_attention(q, k, v, causal=True)

spans = ring.spans(100, "Zigzag")
own = [attnkit.shard(x, spans) for x in (q, k, v)]
whole = np.empty_like(q)
for rank, part in enumerate(MPI.COMM_WORLD.allgather(attnkit.ring_attention(*own, ring, spans=spans, causal=True))):
    attnkit.unshard(part, ring.spans(100, "zigzag", rank), whole)
np.testing.assert_allclose(whole, expected, atol=1e-5)

last = attnkit.ring_attention(q[:, -1:], *own[1:], ring, kv_spans=spans, shared_queries=True)
np.testing.assert_allclose(last, expected[:, -1:], atol=1e-5)

options = {"causal": True, "dropout": 0.25, "seed": 7}
inputs, shards = ([torch.tensor(x, requires_grad=True) for x in arrays] for arrays in ((q, k, v), own))
attnkit.flash_attention(*inputs, **options).square().sum().backward()
attnkit.ring_attention(*shards, ring, spans=spans, **options).square().sum().backward()
for x, part in zip(inputs, shards, strict=True):
    torch.testing.assert_close(part.grad, attnkit.shard(x.grad, spans), rtol=1e-4, atol=1e-4)

# A refusal leaves the ranks in step, even as the first call on a device.
ring = attnkit.Ring(MPI.COMM_WORLD)
own = [torch.tensor(x, device=sys.argv[1]) for x in own]
with pytest.raises(attnkit.Error, match="expected an integer" if ring.rank == 1 else "rank 1"):
    attnkit.ring_attention(*own, ring, spans=spans, chunk="wide" if ring.rank == 1 else 8)
part = attnkit.ring_attention(*own, ring, spans=spans, causal=True)
np.testing.assert_allclose(part.cpu(), attnkit.shard(expected, spans), atol=1e-5)
