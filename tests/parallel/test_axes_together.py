"""What every axis has to work with: dropout, recomputation, bf16, the meta device, checkpoints."""

import functools
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import matrix, models
from support.files import write
from support.marks import long
from support.matrix import SUBJECTS
from support.processes import command, on_ranks, records
from support.traces import assert_same, joined, traced

import oarlock
from oarlock import compat
from oarlock.settings import load_settings
from oarlock.text import Decoder

MOE = SUBJECTS["lm-moe"].settings(model=functools.partial(matrix.mixture, dropout=0.2))
DENSE = SUBJECTS["lm"].settings(model=functools.partial(matrix.decoder, dropout=0.2))
USERS = models.transformer_settings(**{"model.dropout": 0.3})
SP = matrix.SEQUENCE_PARALLEL


def mesh(text):
    """`tensor=2 recompute=true` as overrides, with the axes under `mesh`."""
    return [f"mesh.{word}" if word.split("=")[0] in matrix.AXES else word for word in text.split()]


@pytest.mark.parametrize(
    ("settings", "ranks", "layout"),
    [
        long(USERS, 4, "tensor=2"),
        long(USERS, 4, "tensor=2 recompute=true"),
        long(USERS, 4, f"tensor=2 pipeline=2 {SP} recompute=true pipeline.schedule=zbv"),
        long(USERS, 4, "tensor=4 plan.vocabulary=[table,output]"),
        (DENSE, 4, f"tensor=2 context=2 {SP} recompute=true"),
        long(DENSE, 3, "pipeline=3 batch.micro=5"),
        long(DENSE, 6, "tensor=2 shard=3 sharding.offload=true"),
        long(MOE, 4, "expert=2 shard=4 recompute=true batch.micro=3"),
        long(MOE, 4, "expert=4 context=4"),
        long(MOE, 4, "expert=2 shard=2 pipeline=2 recompute=true pipeline.schedule=dualpipev"),
        (
            SUBJECTS["mnist"].settings(model=functools.partial(matrix.Perceptron, 9, 10, (8, 6))),
            4,
            "tensor=2 pipeline=2",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_dropout_has_the_masks_of_one_process(settings, ranks, layout):
    assert_same(traced(settings, *mesh(layout), ranks=ranks), traced(settings))


@pytest.mark.long
@pytest.mark.parametrize(
    "layout",
    [
        f"tensor=2 shard=2 expert=2 {SP} sharding.gather_in=compute",
        "pipeline=2 context=2 expert=2 pipeline.schedule=zbv",
    ],
)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision(layout, precision):
    settings = MOE | {"precision": precision, "steps": 1}
    settings |= {"loss_scale": {"initial": 256}} if precision == "fp16" else {}
    found = traced(settings, *mesh(layout), ranks=4)
    exact = traced(MOE, "steps=1")
    assert found.losses != exact.losses
    assert found.losses == pytest.approx(exact.losses, rel=0.01)
    flat = [
        torch.cat([g.flatten() for g in t.gradients[0].values()]).double() for t in (found, exact)
    ]
    assert (flat[0] - flat[1]).norm() < 0.2 * flat[1].norm()


@pytest.mark.long
@pytest.mark.parametrize("meta", [False, True])
@pytest.mark.parametrize("layout", ["tensor=2 shard=2 expert=2", "tensor=2 pipeline=2"])
def test_initial_weights_are_bit_identical(layout, meta):
    settings = MOE | {"steps": 1, "optimizer.lr": 0, "precision": "fp32", "meta_device": meta}
    found = traced(settings, *mesh(layout), ranks=4)
    torch.testing.assert_close(found.weights, traced(settings).weights, rtol=0, atol=0)


RESUMING = MOE | {"steps": 6, "optimizer": {"type": "sgd", "lr": 0.1, "momentum": 0.9}}
RESUMING |= {"data.shuffle": True, "log": {"every": 6}}


@pytest.mark.long
def test_one_run_across_all_axes_and_its_export():
    expected = traced(RESUMING)
    parts = []
    layouts = [(2, "shard=2"), (4, "tensor=2 shard=2"), (2, "pipeline=2"), (4, "expert=2 shard=4")]
    layouts += [(2, "context=2"), (4, "pipeline=2 tensor=2 expert=2 pipeline.schedule=zbv")]
    for last_step, (ranks, layout) in enumerate(layouts, 1):
        parts.append(traced(RESUMING, *mesh(layout), ranks=ranks, out="run", last_step=last_step))
    assert_same(joined(*parts), expected)
    record = parts[-1].records[-1]
    assert record["loss"] == pytest.approx(expected.records[-1]["loss"], abs=1e-12)
    assert (
        record["load/blocks.2.feed_forward"] == expected.records[-1]["load/blocks.2.feed_forward"]
    )
    assert sum(record["load/blocks.2.feed_forward"]) == 6 * 16 * 16 * 2
    oarlock.export("run", "export")
    model = matrix.mixture().double()
    model.load_state_dict(load_file("export/model.safetensors"))
    torch.testing.assert_close(
        dict(model.named_parameters(remove_duplicate=False)), parts[-1].weights[-1], rtol=0, atol=0
    )
    started = traced(
        RESUMING,
        "init_from=export",
        "steps=1",
        "optimizer.lr=0",
        *mesh("tensor=2 pipeline=2"),
        ranks=4,
    )
    torch.testing.assert_close(started.weights[0], parts[-1].weights[-1], rtol=0, atol=0)


@pytest.mark.long
@pytest.mark.parametrize("layout", ["tensor=2 shard=2 expert=2", "pipeline=2 context=2 expert=2"])
def test_a_resume_on_the_same_layout_is_bit_identical(layout):
    settings = RESUMING | {"optimizer": "adamw", "precision": "fp32", "steps": 4}
    expected = traced(settings, *mesh(layout), ranks=4)
    parts = [traced(settings, *mesh(layout), ranks=4, out="run", last_step=n) for n in (2, None)]
    assert_same(joined(*parts), expected, tolerance=0)


def _held(out, settings, layout):
    """The elements in this rank's memory: weights, gradients and one of Adam's moments."""
    run = oarlock.train(
        None, "runtime.device=cpu", "optimizer=adamw", "steps=1", *layout, out=out, **settings
    )
    for step in run:
        weights = list(step.model.parameters())
        moments = [
            state["exp_avg"] for state in step._trainer.optimizers[""].parts[0].inner.state.values()
        ]
        storages = [
            {compat.local_tensor(t).untyped_storage() for t in group}
            for group in (weights, [p.grad for p in weights], moments)
        ]
    return [sum(storage.nbytes() for storage in group) for group in storages]


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "ranks", "layout"),
    [
        ({}, 2, "tensor=2"),
        ({}, 2, "pipeline=2"),
        ({}, 8, "tensor=2 pipeline=2 shard=2"),
        ({"experts": 8, "hidden": 256}, 4, "expert=4"),
        ({"experts": 8, "hidden": 256}, 4, "expert=2 shard=4"),
    ],
)
def test_what_a_rank_holds_shrinks(model, ranks, layout, tmp_path):
    build = functools.partial(matrix.decoder, depth=4, tied=False, **model)
    whole = 8 * sum(parameter.numel() for parameter in build().parameters())
    for held in on_ranks(ranks, _held, tmp_path, DENSE | {"model": build}, mesh(layout)):
        assert max(held) < 1.1 * whole / ranks


def _tokens_seen(out, layout):
    seen = {}

    def note(name, _module, given, _output):
        seen[name] = getattr(given[0], "local", given[0])[..., 0].numel()

    for step in oarlock.train(None, "runtime.device=cpu", "steps=2", *layout, out=out, **MOE):
        block = step.model.blocks[1]  # The tensor ranks split the tokens from the first sum on.
        for name, module in {
            "norm": block.attention_norm,
            "experts": block.feed_forward.shared_down,
        }.items():
            module.register_forward_hook(functools.partial(note, name))
    return seen


@pytest.mark.parametrize(
    ("layout", "norm", "experts"),
    [("context=2", 128, 128), long("tensor=2", 256, 128), long(f"tensor=2 {SP}", 128, 128)],
)
def test_a_rank_computes_only_its_share_of_the_tokens(layout, norm, experts, tmp_path):
    assert (
        on_ranks(2, _tokens_seen, tmp_path, mesh(layout))
        == [{"norm": norm, "experts": experts}] * 2
    )


class Noted(models.Sequences):
    def __init__(self):
        super().__init__()
        self.facts = {"width": 16}
        Path(f"opened-{os.environ.get('RANK')}").touch()


class NotedStream(torch.utils.data.IterableDataset):
    def __init__(self):
        self.samples = Noted()
        self.facts = self.samples.facts

    def __iter__(self):
        return (self.samples[n] for n in range(29))


@pytest.mark.long
@pytest.mark.parametrize(
    ("data", "ranks", "layout", "readers"),
    [
        (Noted, 3, "pipeline=3", [0, 2]),
        (Noted, 2, "tensor=2", [0, 1]),
        (NotedStream, 6, "pipeline=3 tensor=2 data.share=true", [0, 4]),
    ],
)
def test_only_ranks_that_need_the_data_open_it(data, ranks, layout, readers):
    settings = USERS | {
        "data": {"train": data, "validation": data},
        "model.width": "${facts.width}",
        "model.depth": 3,
    }
    found = traced(settings, *mesh(layout), ranks=ranks)
    assert sorted(int(path.name[7:]) for path in Path().glob("opened-*")) == readers
    expected = traced(settings)
    assert_same(found, expected)
    assert found.records[-1] == pytest.approx(expected.records[-1], abs=1e-12)


@pytest.mark.long
def test_the_recipe_samples_the_same_text_on_every_layout():
    small = [
        "model.width=32",
        "model.depth=2",
        "vars.length=16",
        "task.sample_tokens=21",
        "steps=2",
    ]
    words = [
        "train",
        "lm-moe",
        f"data.path={write('text.txt', 'the cat sat ' * 200)}",
        *small,
        "precision=fp64",
    ]
    command(*words, "--out", "one")
    command(*words, *mesh(f"pipeline=2 tensor=2 context=2 expert=4 {SP}"), "--out", "many")
    one, many = (Path(out, "outputs/sample-00000002.txt").read_text() for out in ("one", "many"))
    assert one == many
    assert records("many")[-1] == pytest.approx(records("one")[-1], abs=1e-12)


@pytest.mark.parametrize(
    ("name", "vocabulary", "size"),
    [("lm-125m", 50257, 0.124e9), ("lm-1b", 128256, 1.236e9), ("lm-8b", 128256, 8.03e9)],
)
def test_the_sizes_are_as_named(name, vocabulary, size):
    with torch.device("meta"):
        model = Decoder(**load_settings(name).model.resolve_arguments({"vocabulary": vocabulary}))
    assert sum(parameter.numel() for parameter in model.parameters()) == pytest.approx(
        size, rel=0.01
    )
