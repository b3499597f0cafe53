"""Batches whose size follows a schedule or a budget of tokens, against a plain loop."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support.marks import long
from support.traces import assert_same, joined, reference_loop, traced, traced_together
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import oarlock
from oarlock.engine.building.data_only import open_data, samples_of_step
from oarlock.settings import load_settings

LENGTHS = [3 + (7 * n) % 11 for n in range(50)]
LAYOUTS = [
    "mesh.replicate=2 batch.micro=1",
    "mesh.shard=2 data.workers=2",
    "mesh.pipeline=2",
    "mesh.tensor=2 data.share=true batch.micro=3",
    "mesh.shard=2 batch.micro=auto",
]


class Texts:
    def __len__(self):
        return len(LENGTHS)

    def __getitem__(self, index):
        return {"tokens": (torch.arange(LENGTHS[index]) + index) % 9 + 1}


class Stream:
    def __iter__(self):
        return (Texts()[index] for index in range(len(LENGTHS)))


def pad(samples):
    return {"tokens": pad_sequence([sample["tokens"] for sample in samples], batch_first=True)}


def cut_to_three(samples):
    return {"tokens": pad(samples)["tokens"][:, :3]}


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 4)
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)) for _ in range(2))
        )

    def forward(self, tokens):
        return self.blocks(self.embed(tokens))


def tag(output, batch):
    labels = (batch["tokens"] % 4).masked_fill(batch["tokens"] == 0, -100)
    return F.cross_entropy(output.flatten(0, 1), labels.flatten())


def contrast(output, batch):
    return F.cross_entropy(output[:, 0] @ output[:, 1].T, torch.arange(len(output)))


def declared_contrast(output, batch):
    return contrast(output, batch)


declared_contrast.coupled = "all"


def settings(batch, train=Texts, task=tag):
    return {
        "model": Tagger,
        "task": task,
        "data": {"train": train, "collate": pad, "shuffle": False, "validation": Texts},
        "batch": batch,
        "steps": 9,
        "precision": "fp64",
        "optimizer": {"type": "sgd", "lr": 0.1},
    }


def plain(sizes, task=tag):
    samples = itertools.cycle(Stream())
    batches = [pad(list(itertools.islice(samples, size))) for size in sizes]
    return reference_loop(Tagger, batches, lambda model, batch: task(model(**batch), batch))


def sizes_within(tokens, most=1000):
    sizes = [0]
    total = 0
    for length in LENGTHS * 3:
        if total + length > tokens or sizes[-1] == most:
            sizes.append(0)
            total = 0
        sizes[-1] += 1
        total += length
    return sizes[:9]


SCHEDULE = {"size": 4, "schedule": [{"step": 3, "size": 10}, {"step": 7, "size": 6}]}
SCHEDULED = [4, 4, 10, 10, 10, 10, 6, 6, 6]
CASES = {
    "schedule": (settings(SCHEDULE), SCHEDULED),
    "budget": (settings({"tokens": 60}), sizes_within(60)),
    "budget on a stream": (settings({"tokens": 60, "size": 7}, Stream), sizes_within(60, 7)),
}


@pytest.mark.parametrize("name", [name if name == "budget" else long(name) for name in CASES])
def test_every_layout_has_the_batches_of_a_plain_loop(name):
    given, sizes = CASES[name]
    assert len(set(sizes)) > 1
    expected = plain(sizes)
    alone = traced(given)
    assert_same(alone, expected)
    assert_same(traced(given, "batch.micro=5"), expected)
    for trace in traced_together([(given, layout) for layout in LAYOUTS], 2):
        assert_same(trace, expected)
        assert trace.records[-1] == pytest.approx(alone.records[-1])


@pytest.mark.parametrize("name", CASES)
def test_a_resume_goes_on_with_the_right_sizes(name):
    given, sizes = CASES[name]
    first = traced(given, "batch.micro=4", out="run", last_step=4)
    second = traced(given, "batch.micro=4", out="run", last_step=6)
    assert_same(joined(first, second), traced(given, "batch.micro=4", last_step=6), tolerance=0)
    assert_same(joined(first, second, traced(given, ranks=2, out="run")), plain(sizes))


@pytest.mark.parametrize("task", [contrast, declared_contrast])
def test_a_loss_over_the_whole_batch_follows_its_size(task):
    given = settings(SCHEDULE, task=task)
    given["data"]["collate"] = cut_to_three
    assert_same(traced(given, "batch.micro=4"), plain(SCHEDULED, task))
    assert_same(traced(given, ranks=2), plain(SCHEDULED, task))


def test_a_budget_holds_in_a_shuffled_order_and_counts_epochs():
    given = settings({"tokens": 40}) | {"steps": None, "epochs": 2}
    data = open_data(load_settings(None, ["data.shuffle=true"], given))
    steps = [list(samples_of_step(data, n + 1)) for n in range(data.total_steps())]
    lengths = [[LENGTHS[sample["index"]] for sample in step] for step in steps]
    assert all(sum(own) <= 40 < sum(own) + later[0] for own, later in itertools.pairwise(lengths))
    assert steps[-1][0]["position"] < 100 <= steps[-1][-1]["position"] + 1


def test_lengths_that_a_dataset_gives_are_not_measured():
    class Given(Texts):
        lengths = [10] * len(LENGTHS)

    assert_same(traced(settings({"tokens": 45}, Given)), plain([4] * 9))


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"tokens": 14}, "batch.tokens: a batch has only 1 samples"),
        ({"size": 4, "schedule": [{"step": 8, "size": 1}]}, "batch.schedule: batch.size: 1 samp"),
    ],
)
def test_a_later_batch_that_is_too_small_for_the_layout_is_refused_at_once(
    batch, message, tmp_path
):
    with pytest.raises(oarlock.OarlockError, match=message):
        traced(settings(batch), ranks=2, out="run")
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def test_batch_norm_is_refused_at_once_if_a_later_batch_takes_several_passes():
    def model():
        return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 1))

    points = torch.utils.data.TensorDataset(torch.randn(40, 2))
    given = settings(SCHEDULE | {"micro": 6}, task=lambda output, batch: output.square().mean())
    steps = iter(oarlock.train(out="run", **given | {"model": model, "data": {"train": points}}))
    with pytest.raises(oarlock.InputError, match=r"batch_norm\.group"):
        next(steps)
