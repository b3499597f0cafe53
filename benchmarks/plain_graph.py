"""The graph workload, and its peers: plain PyTorch, and torchrec.

TwHIN's score and logistic loss, with the other edges of a chunk as negatives at both ends.
"""

import os
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.harness import peak_megabytes
from oarlock.distributed.launchers import STORE_FILE

WIDTH = 128
RELATIONS = 4
BATCH = 4096
CHUNK = 128
EDGES = 1 << 20
WARMUP = 10
LR = 0.05


def edges(nodes):
    draws = np.random.default_rng(0)
    return {
        n: draws.integers(high, size=EDGES)
        for n, high in zip(("lhs", "rel", "rhs"), (nodes, RELATIONS, nodes), strict=True)
    }


class Clocks:
    """Call `tick` after each step. On a busy machine, only the CPU time means anything."""

    def __init__(self):
        self._times = []

    def tick(self):
        self._times.append((time.perf_counter(), time.process_time()))

    def figures(self):
        wall, cpu = np.diff(self._times[WARMUP - 1 :], axis=0).mean(0)
        return {"seconds": wall, "CPU seconds": cpu, "MiB": peak_megabytes()}


def loss_of(sources, translations, targets, lhs, rhs):
    sources, translations, targets = (
        x.view(-1, CHUNK, WIDTH) for x in (sources, translations, targets)
    )
    positive = ((sources + translations) * targets).sum(-1)
    other_targets = (sources + translations) @ targets.mT
    other_sources = targets @ sources.mT + (translations * targets).sum(-1, keepdim=True)
    loss = F.softplus(-positive).mean() / 2
    for scores, ids in ((other_targets, rhs.view(-1, CHUNK)), (other_sources, lhs.view(-1, CHUNK))):
        is_negative = ids[:, None] != ids[..., None]
        loss = loss + ((F.softplus(scores) * is_negative).sum(-1) / is_negative.sum(-1)).mean() / 4
    return loss


def _loop(look_up, translations, optimizer, nodes, steps, share=slice(None), reduce=None):
    columns = [torch.from_numpy(column) for column in edges(nodes).values()]
    clocks = Clocks()
    order = torch.randperm(EDGES, generator=torch.Generator().manual_seed(0)).split(BATCH)
    for step in range(WARMUP + steps):
        lhs, rel, rhs = (column[order[step % len(order)][share]] for column in columns)
        sources, targets = look_up(torch.cat([lhs, rhs])).chunk(2)
        optimizer.zero_grad()
        loss_of(sources, translations(rel), targets, lhs, rhs).backward()
        if reduce:
            reduce(translations.weight.grad)
        optimizer.step()
        clocks.tick()
    return clocks.figures()


def sparse_embedding(nodes, steps):
    table = nn.Embedding(nodes, WIDTH, sparse=True)
    translations = nn.Embedding(RELATIONS, WIDTH)
    for layer in (table, translations):
        layer.weight.data.mul_(0.01)
    optimizer = torch.optim.Adagrad([table.weight, translations.weight], lr=LR)
    torch.sparse.check_sparse_tensor_invariants.disable()
    return _loop(table, translations, optimizer, nodes, steps)


def with_torchrec(nodes, steps):
    """The sharding is its planner's choice, and the table has its fused row-wise Adagrad."""
    import torch.distributed as dist
    import torchrec
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

    rank = int(os.environ["RANK"])
    ranks = int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", f"file://{os.environ[STORE_FILE]}", rank=rank, world_size=ranks)
    config = torchrec.EmbeddingConfig(nodes, WIDTH, "nodes", feature_names=["node"])
    tables = torchrec.EmbeddingCollection([config], device=torch.device("meta"))
    _apply_optimizer_in_backward(RowWiseAdagrad, tables.parameters(), {"lr": LR})
    model = torchrec.distributed.DistributedModelParallel(tables, device=torch.device("cpu"))

    def look_up(ids):
        lengths = torch.ones(len(ids), dtype=torch.int32)
        return model(torchrec.KeyedJaggedTensor(["node"], ids, lengths=lengths))["node"].values()

    translations = nn.Embedding(RELATIONS, WIDTH)
    translations.weight.data.mul_(0.01)
    optimizer = torch.optim.Adagrad(translations.parameters(), lr=LR)
    share = slice(rank * BATCH // ranks, (rank + 1) * BATCH // ranks)
    return _loop(look_up, translations, optimizer, nodes, steps, share, dist.all_reduce)
