"""Data that has state, or that the loop's body changes, is the same however it is loaded."""

import itertools
import multiprocessing
import os
import random
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from support.models import regression_settings
from support.processes import on_ranks
from torch.utils.data import IterableDataset, default_collate

import oarlock
from oarlock.distributed.mesh import Mesh
from oarlock.engine.building.datasets import Datasets
from oarlock.settings import load_settings

SIZE = 4
OFFSET = 0
TEST_PROCESS = os.getpid()


def sample(value):
    if multiprocessing.parent_process():
        Path(f"worker-{os.getpid()}").touch()
    elif os.getpid() == TEST_PROCESS:
        Path("read-here").touch()
    return torch.full((5,), float(value)), torch.zeros(2)


def take_readers():
    """Returns how many workers have read since the last call, and whether this process has."""
    files = [*Path().glob("worker-*"), *Path().glob("read-here")]
    for file in files:
        file.unlink()
    is_read_here = Path("read-here") in files
    return len(files) - is_read_here, is_read_here


class Indexed:
    def __len__(self):
        return 22

    def __getitem__(self, index):
        return sample(self.value(index))


def values(make, *overrides, body=None, steps=5, last=None, out=None, collate=None):
    """Returns the value of each sample that this rank has trained or evaluated on."""
    dataset = make()
    rows = []

    def task(output, batch):
        rows.extend(batch[0][:, 0].tolist())
        return output.sum() * 0

    data = {"train": dataset, "validation": make(), "collate": collate and collate()}
    settings = regression_settings(data=data, task=task, steps=steps, batch={"size": SIZE})
    folder = out or f"run-{len(list(Path().glob('run-*')))}"
    for step in oarlock.train(None, "log.origin=false", *overrides, out=folder, **settings):
        if body:
            body(dataset, step.number)
        if step.number == last:
            break
    return rows


class Counting(Indexed):
    count = 0

    def value(self, index):
        self.count += 1
        return index + 100 * self.count


class CountingSlowly(Counting):
    def value(self, index):
        self.count += 1
        return index + 100 * (self.count // 90)


class Drawing(Indexed):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def value(self, index):
        return self.generator.random()


class DrawingLazily(Indexed):
    generator = None

    def __init__(self):
        self.legacy = np.random.RandomState(0)

    def value(self, index):
        self.generator = self.generator or random.Random(0)
        return self.generator.random() + self.legacy.rand()


class DrawingRarely(Drawing):
    def value(self, index):
        return self.generator.random() if index in (9, 10, 15) else index


class Iterating(Indexed):
    def __init__(self):
        self.numbers = (number**2 for number in itertools.count())

    def value(self, index):
        return next(self.numbers)


class KeepingDraws(Indexed):
    def __init__(self):
        self.kept = {}

    def value(self, index):
        return self.kept.setdefault(index % 7, torch.rand(()).item())


class Plain(Indexed):
    def value(self, index):
        return index


class Shifting:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(1)

    def __call__(self, samples):
        inputs, targets = default_collate(samples)
        inputs[:, 0] += torch.rand(len(samples), generator=self.generator)
        return inputs, targets


WITH_STATE = [
    (Counting, None),
    (Drawing, None),
    (Iterating, None),
    (Plain, Shifting),
    pytest.param(DrawingLazily, None, marks=pytest.mark.long),
    pytest.param(CountingSlowly, None, marks=pytest.mark.long),
    pytest.param(KeepingDraws, None, marks=pytest.mark.long),
]


@pytest.mark.parametrize(("make", "collate"), WITH_STATE)
def test_state_is_the_same_with_workers_in_passes_and_after_a_resume(make, collate):
    expected = values(make, collate=collate)
    other = ("data.workers=2", "batch.micro=3")
    assert values(make, *other, collate=collate) == expected
    before = values(make, collate=collate, last=2, out="resumed")
    assert before + values(make, *other, collate=collate, out="resumed") == expected


def read_all_kinds():
    kinds = [(Counting, None), (DrawingRarely, None), (Iterating, None), (Plain, Shifting)]
    return [
        values(
            make, "evaluate.samples=20", collate=collate, out=f"ranks-{os.getenv('WORLD_SIZE')}-{n}"
        )
        for n, (make, collate) in enumerate(kinds)
    ]


@pytest.mark.long
def test_state_is_the_same_on_several_ranks():
    first, second = on_ranks(2, read_all_kinds)
    for one, other, expected in zip(first, second, read_all_kinds(), strict=True):
        halves = torch.stack([torch.tensor(one).view(-1, 2), torch.tensor(other).view(-1, 2)], 1)
        assert halves.flatten().tolist() == expected


class Late(Indexed):
    """Its state appears after the first steps, and at no index that the fingerprint reads."""

    def __init__(self):
        self.hard = []

    def __len__(self):
        return 1000

    def value(self, index):
        if index in (9, 13):
            self.hard.append(index)
        return index + 100 * len(self.hard)


@pytest.mark.parametrize("overrides", ["data.workers=2", "batch.micro=1"])
def test_state_that_appears_later_is_followed(overrides):
    common = ("data.shuffle=false", "evaluate.samples=16")
    assert values(Late, *common, overrides) == values(Late, *common)


def read_late_state():
    values(Late, "data.shuffle=false", out="late")


@pytest.mark.long
def test_state_that_appears_later_on_several_ranks_is_an_error():
    with pytest.raises(oarlock.OarlockError, match=r"begun to change dataset\.hard"):
        on_ranks(2, read_late_state)


@pytest.mark.parametrize("make", [Counting, Drawing])
def test_loading_an_earlier_state_goes_back_to_it(make):
    settings = load_settings(None, [], regression_settings(data={"train": make}))
    data = Datasets(settings, Mesh(settings))
    data.open_where_needed(needs_batches=True)
    start = data.state_dict()
    first = [step[0].batch for step in data.train_batches(0, 2)]
    middle = data.state_dict()
    second = [step[0].batch for step in data.train_batches(16, 2)]
    for state, position, expected in [(middle, 16, second), (start, 0, first)]:
        data.load_state_dict(state)
        torch.testing.assert_close(
            [step[0].batch for step in data.train_batches(position, 2)], expected
        )


def test_an_epoch_that_begins_in_the_middle_has_the_state_of_that_place():
    def last_batch(start):
        settings = load_settings(None, [], regression_settings(**{"data.validation": Drawing}))
        loader = Datasets(settings, Mesh(settings)).validation_loader
        return list(loader.epoch_batches_from(start, None))[-1][0].batch

    torch.testing.assert_close(last_batch(17), last_batch(0))


class Caching(Indexed):
    def __init__(self):
        self.cache = {}
        self.hits = 0
        self.file = None
        self.split = np.random.default_rng(0)

    def value(self, index):
        self.file = self.file or Path(__file__).open("rb")  # noqa: SIM115
        self.hits += index in self.cache
        self.file.seek(index)
        return self.cache.setdefault(index, self.file.read(1)[0])


def test_a_cache_and_an_open_file_keep_the_workers():
    found = values(Caching, "data.workers=2", "batch.micro=2", steps=14)
    assert not take_readers()[1]
    assert found == values(Caching, steps=14)


class Adjustable(Indexed):
    def __init__(self):
        self.epoch = 0
        self.nested = types.SimpleNamespace(transform=torch.nn.LeakyReLU(0.0))
        self.listed = [0.0] * 5000
        self.tensor = torch.zeros(3)
        self.array = np.zeros(3)
        self.large = np.zeros(1 << 20)
        self.shared = multiprocessing.Value("d", 0)
        enclosed = 0

        def enclose(value=None):
            nonlocal enclosed
            enclosed = enclosed if value is None else value
            return enclosed

        self.enclose = enclose

    def value(self, index):
        slope = self.nested.transform.negative_slope
        in_place = self.listed[4321] + self.tensor[1].item() + self.array[1] + self.large[index]
        return index + self.epoch + slope + in_place + self.shared.value + self.enclose() + OFFSET

    def set_epoch(self, epoch):
        self.epoch = epoch


CHANGES = [
    lambda data: data.set_epoch(100),
    lambda data: setattr(data.nested.transform, "negative_slope", 100.0),
    lambda data: data.listed.__setitem__(4321, 100.0),
    lambda data: data.tensor.numpy().fill(100),
    lambda data: data.array.__setitem__(1, 100),
    lambda data: data.large.__iadd__(100),
    lambda data: setattr(data.shared, "value", 100),
    lambda data: data.enclose(100),
    lambda data: globals().update(OFFSET=100),
]


def test_each_kind_of_change_reaches_the_next_batch(monkeypatch):
    monkeypatch.setitem(globals(), "OFFSET", 0)

    def body(dataset, number):
        if number % 10 == 1 and number // 10 < len(CHANGES):
            CHANGES[number // 10](dataset)

    found = values(Adjustable, "data.workers=1", "data.shuffle=false", body=body, steps=90)[:360]
    changes = (torch.arange(360) // SIZE + 9) // 10
    assert found == (torch.arange(360) % 22 + 100 * changes).tolist()
    assert not take_readers()[1]


def set_epoch(dataset, number):
    dataset.set_epoch(100 * number)


def test_workers_are_not_forked_at_every_step_and_a_resume_has_the_changes():
    expected = values(Adjustable, body=set_epoch, steps=8)
    take_readers()
    found = values(Adjustable, "data.workers=1", body=set_epoch, steps=8, last=6, out="resumed")
    workers, is_read_here = take_readers()
    assert 1 <= workers <= 3 and is_read_here  # A worker may be stopped before it reads.
    rest = values(Adjustable, "data.workers=1", body=set_epoch, steps=8, out="resumed")
    assert found + rest == expected


def test_a_change_that_a_checkpoint_cannot_hold_is_named():
    def body(dataset, number):
        dataset.nested = types.SimpleNamespace(transform=torch.nn.LeakyReLU(number))

    values(Adjustable, body=body, out="run")
    assert Path("run/train.log").read_text().count("dataset.nested has changed") == 1


def test_the_same_value_is_no_change():
    values(Adjustable, "data.workers=1", body=lambda data, _: data.set_epoch(float("1e3")))
    assert not take_readers()[1]


class Filtered(IterableDataset):
    """Takes one setting when an epoch begins, and the other at each sample."""

    epoch = 0
    divisor = 5

    def set_epoch(self, epoch):
        self.epoch = epoch
        self.divisor = 2 + epoch % 3

    def __iter__(self):
        epoch = self.epoch
        return (sample(epoch + number) for number in range(17) if number % self.divisor)


class CountingEpochs(Filtered):
    def __iter__(self):
        yield from super().__iter__()
        self.epoch += 100


@pytest.mark.long
@pytest.mark.parametrize("make", [Filtered, CountingEpochs])
def test_a_stream_that_changes_is_the_same_with_a_worker_and_after_a_resume(make):
    def body(dataset, number):
        if number in (2, 5):
            set_epoch(dataset, number)

    common = {"body": body, "steps": 9}
    expected = values(make, "evaluate.every=3", **common)
    other = ("evaluate.every=3", "data.workers=1", "batch.micro=2")
    before = values(make, *other, last=6, out="resumed", **common)
    assert take_readers()[0]
    assert before + values(make, *other, out="resumed", **common) == expected


def test_without_layout_independence_the_workers_keep_their_copies():
    overrides = ("layout_independent=false", "data.workers=1", "data.shuffle=false")
    assert values(Adjustable, *overrides, body=set_epoch)[:20] == list(range(20))
