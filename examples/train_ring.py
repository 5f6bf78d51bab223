"""Trains a small transformer on packed documents, with each batch sharded over a ring of processes.

    torchrun --standalone --nproc-per-node 2 examples/train_ring.py [--device cuda]

Rank 0 also trains a copy of the model on the whole batches, and prints both losses.
"""

import argparse
import copy
import functools
import os
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

import attnkit

VOCABULARY = 32
TOKENS = 512  # in a batch
DOCUMENTS = 6  # likewise
HEADS = 2
HEAD_SIZE = 32
WIDTH = HEADS * HEAD_SIZE
LAYERS = 2

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.to_qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.from_heads = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, x: Tensor, attention: Attention) -> Tensor:
        q, k, v = self.to_qkv(x).unflatten(1, (3, HEADS, HEAD_SIZE)).unbind(1)
        x = x + self.from_heads(attention(q, k, v).flatten(1))
        result: Tensor = x + self.mlp(x)
        return result


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.to_logits = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor, targets: Tensor, attention: Attention) -> Tensor:
        """These tokens' share of the batch's mean loss."""
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, attention)
        return nn.functional.cross_entropy(self.to_logits(x), targets, reduction="sum") / TOKENS


class Batch(NamedTuple):
    tokens: Tensor
    targets: Tensor
    cu_seqlens: Tensor


def make_batch(device: torch.device) -> Batch:
    """Each document has a favourite token, and the task is to name it. That takes attention to the earlier tokens."""
    cuts = torch.randperm(TOKENS)[: DOCUMENTS - 1].sort().values
    cu_seqlens = torch.tensor([0, *cuts, TOKENS])
    targets = torch.randint(VOCABULARY, (DOCUMENTS,)).repeat_interleave(cu_seqlens.diff())
    tokens = torch.where(torch.rand(TOKENS) < 0.4, targets, torch.randint(VOCABULARY, (TOKENS,)))
    return Batch(tokens.to(device), targets.to(device), cu_seqlens.to(device, torch.int32))


def gradients_in_ring(model: Model, batch: Batch, ring: attnkit.Ring) -> float:
    spans = ring.spans(TOKENS, "zigzag")
    rows = torch.cat([torch.arange(start, start + length) for start, length in spans])
    attention = functools.partial(
        attnkit.ring_attention,
        ring=ring,
        spans=spans,
        plan=attnkit.RingPlan(),  # the ranks agree on this batch's documents once, for all layers
        causal=True,
        cu_seqlens_q=batch.cu_seqlens,
        cu_seqlens_k=batch.cu_seqlens,
    )
    loss = model(batch.tokens[rows], batch.targets[rows], attention)
    loss.backward()

    # Each rank has only its own tokens' share of the loss and of the weights' gradients.
    loss = loss.detach()
    for share in (loss, *(weight.grad for weight in model.parameters())):
        dist.all_reduce(share)
    return float(loss)


def gradients_alone(model: Model, batch: Batch) -> float:
    attention = functools.partial(
        attnkit.flash_attention, causal=True, cu_seqlens_q=batch.cu_seqlens, cu_seqlens_k=batch.cu_seqlens
    )
    loss = model(batch.tokens, batch.targets, attention)
    loss.backward()
    return float(loss.detach())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda takes a GPU for each rank")
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    device = torch.device(options.device)
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))

    torch.manual_seed(0)  # so that all ranks have the same weights and batches
    model = Model().to(device)
    model_alone = copy.deepcopy(model)
    optimiser = torch.optim.SGD([*model.parameters(), *model_alone.parameters()], lr=0.2)

    # After the optimiser, whose imports would keep an existing group alive. gloo's threads may then abort the exit.
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    ring = attnkit.Ring(dist.group.WORLD)
    for step in range(options.steps):
        batch = make_batch(device)
        optimiser.zero_grad()
        loss = gradients_in_ring(model, batch, ring)
        if ring.rank == 0:
            loss_alone = gradients_alone(model_alone, batch)
            print(f"step {step}: loss {loss:.5f} on {ring.size} ranks, and {loss_alone:.5f} on one")
        optimiser.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
