"""What a step costs, by counts: its traffic, its waits for the device, and its compilations."""

import contextlib
import functools
import tempfile
from collections import Counter

import pytest
import torch
from support import matrix
from support.costs import Costs
from support.marks import long
from support.processes import on_ranks

import oarlock

SAMPLES = 16
LENGTH = 16
WIDTH = 32
DEPTH = 2
KEYS = 16
MODEL = functools.partial(matrix.decoder, vocabulary=64, depth=DEPTH, tied=False, qk_norm=False)
LAYOUTS = {
    "one rank": "batch.micro=8",
    "replicate": "mesh.replicate=2 batch.micro=4",
    "shard": "mesh.shard=2",
    "tensor": "mesh.tensor=2",
    "sequence": f"mesh.tensor=2 {matrix.SEQUENCE_PARALLEL}",
    "pipeline": "mesh.pipeline=2",
    "context": "mesh.context=2",
}
AS_ON_AN_ACCELERATOR = {"runtime.cpu.plain_scalars": False, "log.every": 100}


def _steps(layout, out, **changes):
    own = {"model": MODEL, "precision": "fp32", "optimizer": "adamw", "checkpoint.minutes": None}
    settings = matrix.SUBJECTS["lm"].settings(**own | changes)
    overrides = ["runtime.device=cpu", "runtime.cpu.shared_memory=false", "log.origin=false"]
    overrides += LAYOUTS[layout].split()
    return oarlock.train(None, *overrides, out=out, **settings)


def _on_every_rank(layout, work):
    with tempfile.TemporaryDirectory() as out:
        return on_ranks(1 if layout == "one rank" else 2, work, layout, out)


def _third_step(layout, out):
    with contextlib.ExitStack() as counting:
        for step in _steps(layout, out, steps=3, **AS_ON_AN_ACCELERATOR):
            if step.number == 2:
                costs = counting.enter_context(Costs().counting())
            elif step.number == 3:
                counting.close()
    return costs.traffic, costs.reads


@functools.cache
def costs_of(layout):
    return _on_every_rank(layout, _third_step)


def _bytes_of(module):
    return sum(parameter.nbytes for parameter in module.parameters())


def needed(layout):
    """The kind and bytes of each collective that the layout cannot do without, and its count."""
    model = MODEL()
    tokens = SAMPLES * LENGTH
    weights = _bytes_of(model)
    block = _bytes_of(model.blocks[0])
    hidden = tokens * WIDTH * 4
    rest = weights - DEPTH * block
    keys = tokens * 2 * KEYS * 4
    labels = matrix.Packed().labels[[n % 40 for n in range(2 * SAMPLES, 3 * SAMPLES)]]
    scored = int((labels >= 0).sum())
    # Two numbers for each scored token, the loss's own gradient, and the norms' gradients.
    split_loss = {("gather", scored * 8): 1, ("sum", 4): 1, ("sum", (2 * DEPTH + 1) * WIDTH * 4): 1}
    return {
        "one rank": {},
        "replicate": {("sum", weights): 1},  # However many passes there are.
        "shard": {
            ("gather", block // 2): 2 * DEPTH,
            ("scatter", block): DEPTH,
            ("gather", rest // 2): 1,
            ("scatter", rest): 1,
        },
        # As in Megatron: two each way for a block, and one at either end of the model.
        "tensor": {("sum", hidden): 4 * DEPTH + 2, **split_loss},
        "sequence": {
            ("gather", hidden // 2): 4 * DEPTH,
            ("scatter", hidden): 4 * DEPTH,
            ("sum", hidden): 2,
            **split_loss,
        },
        # Each of 8 micro-batches goes one way and its gradient the other, after a header.
        "pipeline": {(way, size): 8 for way in ("send", "receive") for size in (1024, hidden // 8)},
        "context": {
            ("gather", keys // 2): DEPTH,
            ("scatter", keys): DEPTH,
            ("sum", weights): 1,
            ("sum", 4): 2,  # The loss, and its own gradient.
        },
    }[layout]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_step_makes_only_the_collectives_that_it_needs(layout):
    # The loss with its count and the norm; and a byte for each parameter, to tell the unused ones.
    of_any_job = {("sum", 32): 1, ("sum", len(list(MODEL().parameters()))): 1}
    expected = Counter(needed(layout)) + Counter(of_any_job if layout != "one rank" else {})
    if layout != "one rank":
        # The hosts compare a checksum, to learn whether any has met something new in the batch, or
        # has kept a split tensor.
        expected += {("send", 16): 1, ("receive", 16): 1}
    for traffic, _ in costs_of(layout):
        assert traffic == expected


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_step_without_a_record_reads_the_device_once(layout):
    """That is the guard, which on an accelerator reads the step before, and so stalls nothing."""
    of_the_host = {"engine/buffer_backup.py": 1, "parallel/pipeline/p2p.py": 8}
    of_the_host |= {"random/seeds.py": 2, "distributed/objects.py": 1, "nn/loss.py": 8}
    for _, reads in costs_of(layout):
        assert reads - Counter(of_the_host) == {"engine/guard.py": 1}


def test_every_way_of_reading_is_counted():
    values = torch.arange(3)
    with Costs().counting() as costs:
        _ = values[0].item(), bool(values[1]), values.tolist(), values.numpy(), values[values > 0]
        _ = values.nonzero(), values[values], values + 1
    assert costs.reads == {"the caller": 6}


def _graphs_by_step(layout, out):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    periods = {"log.every": 2, "evaluate.every": 2, "checkpoint.every": 3, "evaluate.samples": 19}
    settings = {"compile": True, "steps": 6, "data.validation": matrix.Packed, **periods}
    settings |= {"model": functools.partial(MODEL, depth=4, dropout=0.1), "data.shuffle": True}
    with torch.compiler.set_stance(force_backend=backend):
        return [len(graphs) for _ in _steps(layout, out, **settings)] + [len(graphs)]


@pytest.mark.parametrize("layout", [n if n == "one rank" else long(n) for n in LAYOUTS])
def test_only_the_first_step_compiles(layout):
    """Six steps of 16 samples go through 40 more than twice. All blocks share one graph."""
    for counts in _on_every_rank(layout, _graphs_by_step):
        assert 1 <= counts[0] <= 2  # The other is the loss's.
        assert counts == counts[:1] * 7
