"""Sample order, shares, and the kinds of dataset."""

import collections
import itertools
import os
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import models
from support.models import Streamed, regression_settings
from support.traces import assert_same, plain_loop, traced
from torch import nn
from torch.utils.data import Subset, TensorDataset, default_collate

import oarlock
from oarlock.data.batch_split import BatchSplit
from oarlock.data.sampling import SampleOrder
from oarlock.data.sources import IndexedSource


@given(st.integers(1, 3000), st.integers(0, 2**63 - 1), st.integers(0, 5))
def test_each_epoch_is_a_permutation(size, seed, epoch):
    indices = SampleOrder(size, seed, shuffle=True).indices(range(epoch * size, (epoch + 1) * size))
    assert sorted(indices) == list(range(size))


def test_an_index_depends_only_on_its_position():
    whole = SampleOrder(1000, 3, True).indices(range(9000))
    assert SampleOrder(1000, 3, True).indices(range(4090, 5010)) == whole[4090:5010]
    assert whole[:1000] != whole[1000:2000]
    assert whole != SampleOrder(1000, 4, True).indices(range(9000))
    assert SampleOrder(4, 3, False).indices(range(2, 7)) == [2, 3, 0, 1, 2]


def test_all_orders_are_about_equally_likely():
    indices = SampleOrder(4, 0, True).indices(range(4 * 12_000))
    counts = collections.Counter(tuple(indices[n : n + 4]) for n in range(0, len(indices), 4))
    assert len(counts) == 24
    assert 400 < min(counts.values()) <= max(counts.values()) < 600


def test_a_shuffle_of_ten_billion():
    indices = np.array(SampleOrder(10**10, 0, True).indices(range(10**10 - 5000, 10**10)))
    assert len(set(indices)) == 5000
    assert indices.max() < 10**10
    assert np.histogram(indices, 5, (0, 10**10))[0].min() > 900


@given(st.integers(1, 200), st.none() | st.integers(1, 30), st.integers(1, 9))
def test_a_batch_is_covered_once_or_refused_with_sizes_that_work(size, micro, ranks):
    shares = BatchSplit(size, micro, ranks)
    try:
        shares.check()
    except oarlock.InputError as error:
        for offered in str(error).split("Use ")[1].rstrip(".").split(" or "):
            BatchSplit(int(offered), micro, ranks).check()
        return
    parts = [shares.micro_batches(range(7, 7 + size), rank) for rank in range(ranks)]
    assert [n for mine in parts for part in mine for n in part] == list(range(7, 7 + size))
    assert {len(mine) for mine in parts} == {shares.passes}
    assert all(0 < len(part) <= (micro or size) for mine in parts for part in mine)


def seen_indices(**changes):
    seen = []

    def task(output, batch):
        seen.extend(models.index_of(batch[0]).tolist())
        return output.sum()

    traced(regression_settings(task=task, **changes))
    return seen


def test_a_batch_spans_epochs_and_epochs_round_up():
    seen = seen_indices(data={"train": models.Points(10)}, steps=None, epochs=2)
    assert len(seen) == 24
    assert sorted(seen[:10]) == sorted(seen[10:20]) == list(range(10))
    assert list(range(10)) != seen[:10] != seen[10:20]


class InOneCall(models.Points):
    def __getitem__(self, index):
        raise AssertionError("fetched one at a time")

    def __getitems__(self, indices):
        return list(zip(self.inputs[indices], self.targets[indices], strict=True))


def as_numpy():
    return [tuple(part.double().numpy() for part in models.Points(20)[n]) for n in range(20)]


@pytest.mark.parametrize(
    ("dataset", "ranks", "layout"),
    [
        (InOneCall(20), 1, "batch.micro=3"),
        (as_numpy, 1, "precision=fp32"),
        (Streamed, 1, "batch.micro=3"),
        (Streamed, 3, "mesh.shard=3 data.workers=2"),
    ],
)
def test_kinds_of_dataset(dataset, ranks, layout):
    expected = plain_loop(models.perceptron, models.Points(20), models.squared_error, 8, steps=6)
    settings = regression_settings(steps=6, **{"data.train": dataset, "data.validation": dataset})
    found = traced(settings, "evaluate.every=3", *layout.split(), ranks=ranks)
    assert_same(found, expected, 1e-5 if "fp32" in layout else 1e-12)
    assert [r["samples"] for r in found.records if r["split"] == "validation"] == [20, 20]


def pad(samples, value: float):
    padded = nn.utils.rnn.pad_sequence(samples, batch_first=True, padding_value=value)
    return default_collate([(row.mean().expand(5), row[:2]) for row in padded])


def test_a_collate_function_gets_each_micro_batch():
    data = {"train": [torch.ones(n) for n in (2, 4)], "collate": {"type": pad, "value": 3}}
    seen = []

    def task(output, batch):
        seen.append(sorted(batch[0][:, 0].tolist()))
        return output.sum()

    traced(regression_settings(data=data, task=task, batch={"size": 2}, steps=1))
    assert seen == [[1, 2]]


class WithFacts(models.Points):
    def __init__(self, path: str):
        super().__init__()
        self.facts = {"width": len(path.rpartition("/")[2])}


def test_facts_and_the_data_path_reach_those_who_ask():
    data = {"train": WithFacts, "path": "abc"}
    found = traced(regression_settings(data=data), "model.width=${facts.width}")
    assert found.weights[0]["0.bias"].shape == (3,)
    with pytest.raises(oarlock.InputError, match=r"model\.width: .*Did you mean 'width'"):
        traced(regression_settings(data=data), "model.width=${facts.widht}")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data.train": []}, "the dataset is empty"),
        ({"data.train": object()}, "is not a dataset"),
        ({"data.train": [torch.ones(2), torch.ones(3)]}, "Give data.collate"),
        ({"data.train": [torch.ones(2), torch.ones(3)], "data.workers": 1}, "Give data.collate"),
        ({"data.train": itertools.islice(Streamed(), 9)}, "a second time"),
        ({"data.train": Streamed(), "steps": None, "epochs": 1}, "has no __len__"),
        ({"data.path": "digits"}, "nothing reads"),
    ],
)
def test_data_that_cannot_be_used_is_refused(change, message):
    with pytest.raises(oarlock.InputError, match=message):
        traced(regression_settings(**change))


class OpenedAtFirstUse:
    """As HDF5 and LMDB datasets are written, so that each worker gets its own handle."""

    opened_by = None

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.opened_by = self.opened_by or os.getpid()
        assert self.opened_by == os.getpid()
        return torch.full((5,), index / 40), torch.zeros(2)


def test_nothing_is_read_before_the_workers_are_forked():
    dataset = OpenedAtFirstUse()
    settings = models.regression_settings(data={"train": dataset, "workers": 1})
    assert len(traced(settings).losses) == 3
    assert dataset.opened_by is None


class DrawsAt:
    """From PyTorch's generator always, and from another at some indices."""

    def __init__(self, draw, indices):
        self.draw = draw
        self.indices = indices
        self.reads = 0

    def __len__(self):
        return 48

    def __getitem__(self, index):
        self.reads += 1
        return torch.rand(()).item() + (self.draw() if index in self.indices else 0)


def draw_and_rewind():
    state = np.random.get_state()
    value = np.random.rand()
    np.random.set_state(state)
    return value


@pytest.mark.parametrize("draw", [random.random, np.random.randn, draw_and_rewind])
@pytest.mark.parametrize(
    ("indices", "read_twice"), [((), 0), (range(48), 0), ((15, 16), 0), ((20, 40), 14)]
)
def test_a_batch_has_the_samples_that_each_would_be_alone(draw, indices, read_twice):
    def collate(samples):
        return [*samples, draw()]

    dataset = DrawsAt(draw, indices)
    source = IndexedSource(dataset, "data.validation", 3, collate, shuffle=False)
    batches = [source.read(range(start, start + 16)) for start in (0, 16, 32)]
    assert dataset.reads == 48 + read_twice
    alone = [source.read(range(n, n + 1)) for n in range(48)]
    assert [value for batch in batches for value in batch[:-1]] == [one[0] for one in alone]
    assert [batch[-1] for batch in batches] == [one[-1] for one in alone[15::16]]


def test_a_tensor_dataset_is_indexed_once_for_a_batch(monkeypatch):
    whole = TensorDataset(torch.randn(3, 2, 20).permute(2, 0, 1), torch.arange(20))
    part = Subset(Subset(whole, torch.arange(19, 0, -1)), [5, 0, -1, 7])
    expected = default_collate([part[n % 4] for n in range(6)])
    monkeypatch.delattr(TensorDataset, "__getitem__")
    found = IndexedSource(part, "data.train", 0, None, shuffle=False).read(range(6))
    torch.testing.assert_close(found, expected, check_stride=True)


class Restarting(torch.utils.data.IterableDataset):
    """Its own iterator, as many hand-written streams are."""

    def __iter__(self):
        self.samples = iter(Streamed())
        return self

    def __next__(self):
        return next(self.samples)


def test_a_stream_that_is_its_own_iterator_is_started_once_an_epoch():
    found = traced(regression_settings(**{"data.train": Restarting()}))
    assert_same(found, traced(regression_settings(**{"data.train": Streamed()})), tolerance=0)
