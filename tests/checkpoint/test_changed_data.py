"""A resume notices any change in the data or the model, and no mere rounding or move."""

from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import tiny
from support.processes import on_ranks
from support.texts import save
from torch import nn
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset

import oarlock
from oarlock.data import fingerprint
from oarlock.data.digest import Digest, summaries_differ
from oarlock.engine.building.data_sources import open_source
from oarlock.io import cache
from oarlock.text import Corpus

SIZE = 300


class Holder:
    """Its samples say nothing of what it holds."""

    def __init__(self, held):
        self.held = held

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return np.random.default_rng().normal()


class InFolder(Holder):
    def __getitem__(self, index):
        return np.load(f"{self.held}/parts/{index}.npy")


def saved(labels, folder):
    Path(folder, "parts").mkdir(parents=True)
    for index, label in enumerate(labels):
        np.save(f"{folder}/parts/{index}.npy", label)
    np.save(f"{folder}/all.npy", labels)
    return Path(folder).absolute()


def with_own_fingerprint(labels):
    part = Holder(None)
    part.fingerprint = str(labels.sum())
    return part


def tokens(labels, folder):
    Path(folder).mkdir()
    np.repeat(labels, 300).astype("uint16").tofile(f"{folder}/ids.bin")
    return Corpus(f"{folder}/ids.bin", vocabulary=256, held_out=0)


HOLDERS = {
    "tensor": lambda labels, _: TensorDataset(torch.tensor(labels).float()),
    "bf16": lambda labels, _: Holder(torch.tensor(labels).bfloat16()),
    "nested": lambda labels, _: ConcatDataset([Subset(Holder({"y": labels}), range(9))]),
    "beside large numbers": lambda labels, _: Holder(np.stack([labels, labels * 0 + 1e12], 1)),
    "list": lambda labels, _: Holder(labels.tolist()),
    "samples": lambda labels, _: [{"x": torch.ones(2), "y": str(label)} for label in labels],
    "frame": lambda labels, _: Holder(pandas.DataFrame({"y": labels.astype(str), "x": 0.5})),
    "own": lambda labels, _: Holder([with_own_fingerprint(labels)]),
    "file": lambda labels, folder: Holder(saved(labels, folder) / "all.npy"),
    "mapped": lambda labels, folder: Holder(np.load(saved(labels, folder) / "all.npy", "r")),
    "paths": lambda labels, at: Holder(
        [(str(p), 0) for p in sorted(saved(labels, at).glob("*/*"))]
    ),
    "folder": lambda labels, folder: InFolder(str(saved(labels, folder))),
    "token file": tokens,
}


def fingerprint_of(dataset):
    return fingerprint.compute_fingerprint(open_source(dataset, "data.train", 0, None, False))


@pytest.mark.parametrize("kind", HOLDERS)
def test_one_edited_label_shows_and_a_move_does_not(kind):
    labels = np.arange(SIZE) % 7
    edited = labels + (np.arange(SIZE) == 21)
    first = fingerprint_of(HOLDERS[kind](labels, "first"))
    assert (
        fingerprint.describe_difference(first, fingerprint_of(HOLDERS[kind](labels, "moved")))
        is None
    )
    assert "differs" in fingerprint.describe_difference(
        first, fingerprint_of(HOLDERS[kind](edited, "other"))
    )


def summary(values):
    digest = Digest()
    digest.add(values)
    return digest.summary()


@given(st.sampled_from([(5,), (70_000,), (300, 500), (3, 200, 400)]), st.integers(0, 10**6))
def test_one_changed_float_shows_and_rounding_does_not(shape, place):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    assert not summaries_differ(summary(values), summary(values.double() * (1 + 1e-7)))
    for change in (0.1, torch.nan):
        edited = values.clone()
        edited.view(-1)[place % values.numel()] += change
        assert summaries_differ(summary(values), summary(edited))


def test_files_are_read_only_the_first_time(monkeypatch):
    monkeypatch.setattr(cache, "_SETTLED_NANOSECONDS", -(10**9))
    dataset = InFolder(saved(np.arange(SIZE), "data"))
    first = fingerprint_of(dataset)
    monkeypatch.setattr(cache, "_hash_files", None)
    assert fingerprint_of(dataset) == first


def test_a_resume_refuses_edited_labels_until_they_are_accepted():
    tiny.run().finish()
    edited = TensorDataset(tiny.X, tiny.Y.index_fill(0, torch.arange(1, 150, device="cpu"), 1e3))
    with pytest.raises(oarlock.InputError, match=r"(?s)differs, in tensors.1.*accept=\[data\]"):
        tiny.run(data=edited, steps=4).finish()
    assert tiny.run("resume.accept=data", data=edited, steps=4).finish()["train"]["step"] == 4


class Lines(IterableDataset):
    def __iter__(self):
        for line in Path("lines.txt").read_text().split():
            yield torch.tensor([float(line), 1]), torch.tensor([1.0])


def _on_lines(*overrides):
    return tiny.run(*overrides, data=Lines).finish()["train"]["step"]


@pytest.mark.parametrize(
    ("ranks", "workers"),
    [
        (1, 0),
        pytest.param(1, 1, marks=pytest.mark.long),
        pytest.param(2, 0, marks=pytest.mark.long),
    ],
)
def test_a_stream_must_give_again_what_it_has_given(ranks, workers):
    def train(*overrides):
        return on_ranks(ranks, _on_lines, f"data.workers={workers}", *overrides)[0]

    def write_lines(edited=None):
        save("lines.txt", "\n".join(str(n + (n == edited)) for n in range(100)))

    write_lines()
    train()
    write_lines(edited=15)  # The last that was trained on, and the second rank's.
    with pytest.raises(oarlock.OarlockError, match="the stream gives other samples"):
        train("steps=3")
    write_lines(edited=16)
    assert train("steps=3", "batch.size=6") == 3
    write_lines()
    with pytest.raises(oarlock.OarlockError, match="the stream gives other samples"):
        train("steps=4")
    assert train("steps=4", "resume.accept=data") == 4


class Scaled(nn.Module):
    def __init__(self, scale=1, function=torch.relu):
        super().__init__()
        self.scale = scale
        self.function = function

    def forward(self, x):
        return self.function(x) * self.scale


def factory(*layers):
    return lambda: nn.Sequential(nn.Linear(2, 1), *layers)


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ([nn.GELU()], [nn.Tanh()], "model.1 was GELU, and is Tanh"),
        ([], [nn.Sigmoid()], "model.1 was nothing, and is Sigmoid"),
        ([nn.LeakyReLU(0.1)], [nn.LeakyReLU(0.2)], "model.1.negative_slope was 0.1, and is 0.2"),
        ([Scaled()], [Scaled(2)], "model.1.scale was 1, and is 2"),
        ([Scaled()], [Scaled(function=torch.tanh)], "model.1.function was relu, and is tanh"),
    ],
)
def test_a_factory_that_builds_another_model_is_refused(before, after, message):
    tiny.run(model=factory(*before)).finish()
    with pytest.raises(oarlock.InputError, match=rf"(?s){message}.*accept=\[model\]"):
        tiny.run(model=factory(*after), steps=3).finish()
    assert tiny.run("resume.accept=model", model=factory(*after), steps=3).finish()


def test_dropout_may_change_and_the_same_model_may_be_given_again():
    tiny.run(model=factory(nn.Dropout(0.1), nn.ReLU())()).finish()
    model = factory(nn.Identity(), nn.ReLU(inplace=True))()
    for steps in (3, 4):
        assert tiny.run(model=model, steps=steps).finish()["train"]["step"] == steps


def test_a_finished_run_names_a_change_that_would_have_no_effect():
    first = tiny.run("optimizer.lr=0.001").finish()
    assert tiny.run("optimizer.lr=0.001", "log.every=1", "batch.micro=2").finish() == first
    with pytest.raises(oarlock.InputError, match=r"(?s)already finished.*lr: 0.001 -> 0.1"):
        tiny.run("optimizer.lr=0.1").finish()
    assert tiny.run("optimizer.lr=0.1", steps=3).finish()["train"]["lr"] == 0.1


def test_a_lost_record_is_named():
    tiny.run().finish()
    Path("run/metrics.jsonl").write_bytes(Path("run/metrics.jsonl").read_bytes()[:-40])
    tiny.run(steps=3).finish()
    assert "has lost the train record of step 2" in Path("run/train.log").read_text()
