"""A collate function or `__getitems__` acts as if it were given the whole batch."""

import collections
import dataclasses
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from support import models
from support.models import regression_settings
from support.processes import on_ranks
from support.traces import assert_same, plain_loop, traced
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import default_collate

import oarlock
from oarlock.data.cutting import Cut
from oarlock.distributed.mesh import Mesh
from oarlock.engine.building.datasets import Datasets
from oarlock.random.seeds import generator_fingerprint
from oarlock.settings import load_settings

# The longest of them has as many items as a batch has samples.
SEQUENCES = [torch.arange(1.0, 2 + n * 5 % 6) + 10 * n for n in range(20)]


def opened(collate, *overrides, train=SEQUENCES):
    data = {"train": train, "validation": SEQUENCES[:7], "collate": collate, "shuffle": False}
    values = regression_settings(data=data, batch={"size": 6})
    settings = load_settings(None, overrides, values)
    datasets = Datasets(settings, Mesh(settings))
    datasets.open_where_needed(needs_batches=True)
    return datasets


def batches(datasets, steps=3):
    return [[micro.batch for micro in step] for step in datasets.train_batches(0, steps)]


def noisy(samples):
    padded = pad_sequence(samples, batch_first=True)
    return padded + torch.rand_like(padded)


@dataclasses.dataclass
class Record:
    values: torch.Tensor
    lengths: np.ndarray


class Holder:
    def __init__(self, samples):
        self.values = noisy(samples)


Pair = collections.namedtuple("Pair", "values size")


def mixup(samples):
    padded = pad_sequence(samples, batch_first=True)
    order = torch.randperm(len(samples))
    share = torch.rand(())
    return share * padded + (1 - share) * padded[order], share, torch.arange(6), "constant"


def views(samples):
    first = noisy(samples)
    second = noisy(samples)
    return {
        "joined": torch.cat([first, second]),
        "folded": torch.stack([first, second, first], 1).flatten(0, 1),
        "names": [str(sample[0]) for sample in samples] * 2,
    }


def longest_first(samples):
    return pad_sequence(sorted(samples, key=len, reverse=True), batch_first=True)


def with_entries(batch, rows):
    return {
        "joined": batch["joined"].unflatten(0, (2, 6))[:, rows].flatten(0, 1),
        "folded": batch["folded"].unflatten(0, (6, 3))[rows].flatten(0, 1),
        "names": batch["names"][rows] * 2,
    }


def plain(batch):
    """Returns a batch in a form that `assert_close` can compare, with the names of its types."""
    if isinstance(batch, str):
        return list(batch.encode())
    if isinstance(batch, list | tuple):
        return {type(batch).__name__: list(map(plain, batch))}
    fields = batch if isinstance(batch, dict) else getattr(batch, "__dict__", None)
    if not fields:
        return batch
    return {type(batch).__name__: {name: plain(field) for name, field in fields.items()}}


def held(batch, rows):
    holder = Holder(SEQUENCES)
    holder.values = batch.values[rows]
    return holder


KINDS = {
    "tensor": (noisy, lambda batch, rows: batch[rows]),
    "sequence first": (lambda samples: noisy(samples).T, lambda batch, rows: batch[:, rows]),
    "mixup": (mixup, lambda batch, rows: (batch[0][rows], *batch[1:])),
    "views": (views, with_entries),
    "sorted": (longest_first, lambda batch, rows: batch[rows]),
    "dataclass": (
        lambda samples: Record(noisy(samples), np.array(list(map(len, samples)))),
        lambda batch, rows: Record(batch.values[rows], batch.lengths[rows]),
    ),
    "object": (lambda samples: Holder(samples), held),
    "count": (
        lambda samples: Pair(noisy(samples), len(samples)),
        lambda batch, rows: Pair(batch.values[rows], 2),
    ),
    "lists": (
        lambda samples: {"each": list(noisy(samples)), "times": list(noisy(samples).T)},
        lambda batch, rows: {
            "each": batch["each"][rows],
            "times": [t[rows] for t in batch["times"]],
        },
    ),
    "mapping": (
        lambda samples: collections.UserDict(values=noisy(samples) * random.random()),
        lambda batch, rows: collections.UserDict(values=batch["values"][rows]),
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_micro_batches_are_the_rows_of_the_whole_batch(kind):
    collate, take = KINDS[kind]
    for (whole,), found in zip(
        batches(opened(collate)), batches(opened(collate, "batch.micro=2")), strict=True
    ):
        expected = [take(whole, slice(start, start + 2)) for start in (0, 2, 4)]
        torch.testing.assert_close(plain(found), plain(expected), rtol=0, atol=0)


@pytest.mark.long
def test_a_batch_encoding_stays_one():
    from transformers import BatchEncoding

    def collate(samples):
        return BatchEncoding({"input_ids": noisy(samples)})

    ((whole,),) = batches(opened(collate), 1)
    ((_, found),) = batches(opened(collate, "batch.micro=3"), 1)
    assert isinstance(found, BatchEncoding)
    assert torch.equal(found.input_ids, whole.input_ids[3:])


def test_rows_do_not_keep_the_whole_batch():
    def collate(samples):
        wide = torch.rand(len(samples), 1000)
        return wide, list(wide)

    ((found, *_),) = batches(opened(collate, "batch.micro=1"), 1)
    assert len(pickle.dumps(found)) < 3 * 4000


def graphs(samples):
    offsets = torch.arange(len(samples))[:, None] * 2
    return torch.stack([sample[:1].expand(2) for sample in samples]).flatten(), offsets.flatten()


def packed(samples):
    return pack_sequence(samples, enforce_sorted=False)


def with_total(samples):
    return pad_sequence(samples), sum(map(len, samples))


def boxes(samples):
    """The first sample has none."""
    return torch.cat([sample[1:] for sample in samples])


def flattened(samples):
    return torch.cat(samples)


@pytest.mark.parametrize("collate", [flattened, boxes, graphs, packed, with_total])
def test_joined_samples_are_collated_by_micro_batch_unless_that_draws(collate):
    datasets = opened(collate, "batch.micro=3")
    assert not datasets.can_collate_whole("train")
    torch.testing.assert_close(batches(datasets, 1)[0][1], collate(SEQUENCES[3:6]))

    def drawing(samples):
        return collate(samples), torch.rand(len(samples))

    with pytest.raises(oarlock.InputError, match=r"data\.collate draws.*layout_independent: false"):
        opened(drawing, "batch.micro=3")
    batches(opened(drawing))
    batches(opened(drawing, "batch.micro=3", "layout_independent=false"))


def padded(samples):
    return pad_sequence(samples, padding_side="left")


@pytest.mark.parametrize("workers", [0, 1])
def test_padding_alone_stays_cheap_until_it_is_asked_for_whole(workers):
    datasets = opened(padded, "batch.micro=1", f"data.workers={workers}")
    steps = datasets.train_batches(0, 2)
    first = next(steps)[0].batch
    assert datasets.padded_shapes("train", first) == (1,)
    assert datasets.can_collate_whole("train")
    assert len(datasets.read_for_trial("train", range(6), [[2, 0]])[0]) == 5

    datasets.collate_whole("train")
    assert not datasets.can_collate_whole("train")
    assert torch.equal(next(steps)[0].batch, padded(SEQUENCES[6:12])[:, :1])
    steps.close()


class Counting:
    calls = 0

    def __call__(self, samples):
        self.calls += 1
        return noisy(samples) + self.calls


@pytest.mark.parametrize("make", [list, iter])
def test_a_trial_leaves_no_trace(make):
    expected = batches(opened(Counting(), train=make(SEQUENCES)))
    datasets = opened(Counting(), "batch.micro=3", train=make(SEQUENCES))
    steps = datasets.train_batches(0, 3)
    for (whole,) in expected:
        before = generator_fingerprint(torch.device("cpu"))
        both, one = datasets.read_for_trial("train", range(8), [[7, 0], [0]])
        assert torch.equal(both[1:], one)
        assert generator_fingerprint(torch.device("cpu")) == before
        assert torch.equal(torch.cat([micro.batch for micro in next(steps)]), whole)


def test_a_batch_of_a_stream_that_has_no_rows_is_collated_by_micro_batch():
    def filtered(samples):
        return torch.stack([sample[:1] for sample in samples if sample[0] != 101])

    found = batches(opened(filtered, "batch.micro=3", train=iter(SEQUENCES)))
    assert [[len(batch) for batch in step] for step in found] == [[3, 3], [3, 2], [3, 3]]


def noise_for_one(samples):
    return torch.stack([s[:1] + torch.rand(1) if s[0] == 101 else s[:1] for s in samples])


def noise_for_all(samples):
    firsts = torch.stack([sample[:1] for sample in samples])
    return firsts + torch.rand_like(firsts) if 101 in firsts else firsts


def test_draws_that_begin_later_are_those_of_the_whole_batch():
    datasets = opened(noise_for_all, "batch.micro=2")
    assert datasets.train_loader.cutter.cut == Cut.POSITIONS
    found = [torch.cat(step) for step in batches(datasets)]
    torch.testing.assert_close(found, [whole for (whole,) in batches(opened(noise_for_all))])


def late_draws_on_this_rank():
    found = batches(opened(noise_for_one))
    try:
        batches(opened(noise_for_all))
    except oarlock.InputError as error:
        return found, str(error)
    return found, ""


def test_draws_for_one_ranks_samples_are_right_or_refused():
    (first, _), (second, error) = on_ranks(2, late_draws_on_this_rank)
    found = [torch.cat(one + other) for one, other in zip(first, second, strict=True)]
    torch.testing.assert_close(found, [whole for (whole,) in batches(opened(noise_for_one))])
    assert "torch.rand(())" in error


def flipped(samples):
    inputs, targets = default_collate(samples)
    return (inputs + inputs.flip(0)) / 2, targets


class Flipped(models.Points):
    """The samples that `flipped` makes of two batches of 12."""

    def __getitem__(self, index):
        other = index // 12 * 12 + 11 - index % 12
        return (self.inputs[index] + self.inputs[other]) / 2, self.targets[index]


class Masking(models.Points):
    def __getitems__(self, indices):
        return [(self.inputs[n] * (torch.rand(5) < 0.5), self.targets[n]) for n in indices]


@pytest.mark.parametrize(
    "layout",
    [
        "mesh.shard=2 data.workers=1",
        pytest.param("mesh.pipeline=2 plan.chain=['*']", marks=pytest.mark.long),
        pytest.param(
            "mesh.tensor=2 plan.columns=['0'] plan.rows=['3'] data.share=true",
            marks=pytest.mark.long,
        ),
    ],
)
def test_mixing_and_drawing_give_the_gradients_of_one_process(layout):
    expected = plain_loop(lambda: models.perceptron(8), Flipped(24), models.squared_error)
    data = {"train": models.Points(24), "validation": Masking(13), "collate": flipped}
    settings = regression_settings(**{f"data.{key}": value for key, value in data.items()})
    settings["batch"] = {"size": 12, "micro": 4}
    settings["model"] = {"type": models.perceptron, "width": 8}
    found = traced(settings, *layout.split(), ranks=2)
    assert_same(found, expected)
    reference = traced(settings).records[-1]
    assert found.records[-1]["samples"] == 13
    assert found.records[-1]["loss"] == pytest.approx(reference["loss"], rel=1e-12)


def test_text_is_read_by_micro_batch():
    from oarlock.text import Corpus

    Path("text.txt").write_text("a few words\n" * 500)
    corpus = Corpus(Path("text.txt"), length=8)
    assert opened(None, "batch.micro=2", train=corpus).train_loader.cutter.cut == Cut.POSITIONS
