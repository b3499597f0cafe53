"""Samples of like length share a pass, and the result stays that of the whole batch."""

import functools
import itertools
import os
import random
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ragged
from support.marks import long
from support.processes import on_ranks
from support.traces import assert_same, joined, traced, traced_together
from torch import nn
from torch.utils.data import Dataset, IterableDataset

import oarlock
from oarlock.data.batch_split import BatchSplit
from oarlock.data.lengths import learn_length_rule, length_of
from oarlock.data.regrouping import Regrouping

REGROUPED = "regrouped by length"


def tokens_of(passes, lengths):
    return [len(part) * max(lengths[position] for position in part) for part in passes]


def test_any_arrangement_has_each_sample_once_and_keeps_to_its_limits():
    for seed in range(400):
        choose = random.Random(seed)
        unit = choose.choice([1, 1, 2, 3])
        size = unit * choose.randint(4, 40)
        micro = choose.choice([None, unit * choose.randint(1, 6)])
        split = BatchSplit(size, micro, choose.randint(1, 4), group=unit)
        if not split.fits:
            continue
        lengths = [int(choose.lognormvariate(3, 1)) + 1 for _ in range(size)]
        limit = choose.choice([None, max(lengths) * unit * 2])
        regrouping = Regrouping({}, "batch", choose.random() < 0.5, limit)
        by_rank = regrouping.arrange(range(size), lengths, split)
        passes = list(itertools.chain(*by_rank))
        assert sorted(itertools.chain(*passes)) == list(range(size)), seed
        assert len(set(map(len, by_rank))) == 1 and all(passes), seed
        for part in passes:
            assert all(part[n] % unit == n % unit for n in range(len(part))), seed
        if limit:
            assert max(tokens_of(passes, lengths)) <= limit, seed
        else:
            assert len(by_rank[0]) == split.passes and max(map(len, passes)) <= (micro or size)
            assert max(tokens_of(passes, lengths)) <= split.largest_pass * max(lengths), seed


@pytest.mark.parametrize(
    "make",
    [
        lambda n: torch.zeros(n),
        lambda n: {"input_ids": [1] * n, "mask": [1] * n, "text": "x" * (50 - n), "label": 3},
        lambda n: (np.zeros((80, n)), torch.zeros(3, 8, 8)),
        lambda n: {"source": [1] * (n - 1), "target": [1] * 2 if n > 6 else [1]},
        lambda n: {"messages": [{"content": "a" * (n - 1)}, {"content": "b"}]},
        lambda n: "a" * n,
    ],
)
def test_the_length_of_a_sample_is_found(make):
    samples = [make(n) for n in (3, 5, 9)]
    rule = learn_length_rule(samples)
    assert [length_of(sample, rule) for sample in samples] in ([3, 5, 9], [3, 5, 10])


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ragged.sequences())


class Opaque:
    __slots__ = ("function",)

    def __reduce__(self):
        return Opaque, ()


def with_opaque_fields(first):
    """From one sample on, the samples cannot be sent to another rank."""
    return [s | {"more": Opaque()} if n >= first else s for n, s in enumerate(ragged.sequences())]


@pytest.mark.parametrize(
    ("ranks", "runs"),
    [
        (1, [(None, "batch.micro=4"), (None, "batch.micro=3 data.workers=1")]),
        (
            2,
            [
                (None, ""),
                (None, "mesh.shard=2 batch.micro=2 data.workers=2"),
                (None, "mesh.pipeline=2"),
                (Stream(), "batch.micro=4"),
                (functools.partial(with_opaque_fields, 0), "batch.micro=4"),
                (functools.partial(with_opaque_fields, 20), "batch.micro=4"),
            ],
        ),
        long(
            4,
            [
                (None, "mesh.tensor=2 batch.micro=4 data.share=true"),
                (None, "mesh.context=2 mesh.shard=2 recompute=true"),
                (None, "mesh.pipeline=2 pipeline.schedule=interleaved_1f1b"),
            ],
        ),
    ],
)
def test_regrouped_batches_have_the_gradients_and_the_draws_of_one_pass(ranks, runs):
    cases = [(ragged.settings(data=data, dropout=0.2), layout) for data, layout in runs]
    if ranks == 1:
        traces = [traced(settings, *layout.split()) for settings, layout in cases]
    else:
        traces = traced_together(cases, ranks)
    expected = traced(ragged.settings(dropout=0.2))
    for found in traces:
        assert REGROUPED in found.log
        assert_same(found, expected, 1e-11)


def pad_as_input(samples):
    return dict(zip(("input", "labels"), ragged.pad(samples).values(), strict=True))


def chain():
    blocks = [ragged.Block(0.2) for _ in range(3)]
    table = nn.Embedding(ragged.VOCABULARY, ragged.WIDTH)
    return nn.Sequential(table, *blocks, nn.Linear(ragged.WIDTH, ragged.VOCABULARY))


@pytest.mark.long
def test_a_stage_that_reads_no_data_learns_the_positions():
    settings = ragged.settings(model=chain, collate=pad_as_input)
    found = traced(settings, "mesh.pipeline=3", "batch.micro=4", ranks=3)
    assert REGROUPED in found.log
    assert_same(found, traced(settings), 1e-11)


class Counted(Dataset):
    def __init__(self):
        self.samples = ragged.sequences(32 * 6)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        with Path(f"reads-{os.environ['RANK']}").open("a") as file:
            file.write(f"{index}\n")
        return self.samples[index]


def tokens_and_reads(out, *overrides):
    """Returns the tokens of each pass, and the samples that were read, after the first step."""
    tokens = []
    reads = Path(f"reads-{os.environ['RANK']}")
    settings = ragged.settings(data=Counted())
    sizes = "batch.size=32", "steps=6", "runtime.device=cpu"
    for step in oarlock.train(None, *sizes, *overrides, out=out, **settings):
        if step.number == 1:
            step.model.register_forward_pre_hook(
                lambda _, args, kwargs: tokens.append(kwargs["tokens"].numel()), with_kwargs=True
            )
            reads.unlink()
        found = reads.read_text().split() if reads.exists() else []
    return tokens, list(map(int, found))


@pytest.mark.parametrize(("layout", "most"), [("batch.micro=4", 1.2), ("batch.micro=null", 1.75)])
def test_ranks_pad_little_work_alike_and_read_each_sample_once(layout, most, tmp_path):
    (first, reads), (second, other_reads) = on_ranks(2, tokens_and_reads, tmp_path, layout)
    real = sum(len(sample["tokens"]) for sample in Counted().samples[32:])
    assert real < sum(first + second) < most * real
    assert max(sum(first), sum(second)) < 1.15 * min(sum(first), sum(second))
    assert sorted(reads + other_reads) == list(range(32, 32 * 6))


class SeesPadding(ragged.Model):
    def embed(self, tokens):
        return self.table(tokens) + self.table(tokens).mean(1, keepdim=True)


class Normalised(ragged.Model):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(ragged.WIDTH)

    def embed(self, tokens):
        return self.norm(self.table(tokens).mT).mT


class Paired(ragged.Model):
    """Each sample also sees the first token of its neighbour."""

    def embed(self, tokens):
        return self.table(tokens) + self.table(tokens[:, :1].view(-1, 2).flip(1).view(-1, 1))


def test_code_that_would_notice_is_not_regrouped():
    models = {SeesPadding: "batch.micro=4", Normalised: "", Paired: "batch.micro=4"}
    runs = [(ragged.settings(model=model), layout) for model, layout in models.items()]
    for model, found in zip(models, traced_together(runs, 2), strict=True):
        print(model.__name__)
        assert REGROUPED not in found.log
        assert_same(found, ragged.plain(model), 1e-11)


class Coupled:
    coupled = 2

    def __call__(self, logits, batch):
        firsts = logits[:, 0].view(-1, 2, ragged.VOCABULARY)
        return ragged.next_token(logits, batch) + (firsts[:, 0] - firsts[:, 1]).square().mean()


def test_coupled_samples_stay_together():
    found = traced(ragged.settings(task=Coupled()), "batch.micro=4")
    assert REGROUPED in found.log
    assert_same(found, ragged.plain(task=Coupled()), 1e-11)


def pad_and_sometimes_mask(samples):
    batch = ragged.pad(samples)
    for row, sample in enumerate(samples):
        if torch.equal(sample["tokens"], ragged.sequences()[21]["tokens"]):
            batch["tokens"][row, 0] = torch.randint(ragged.VOCABULARY, ())
    return batch


def test_a_collate_function_that_draws_only_later_is_followed():
    settings = ragged.settings(collate=pad_and_sometimes_mask)
    assert_same(traced(settings, "batch.micro=4", ranks=2), traced(settings), 1e-11)


@pytest.mark.parametrize(("data", "ranks"), [(None, 2), (Stream(), 1)])
def test_a_resume_is_bit_identical_with_or_without_workers(data, ranks):
    settings = ragged.settings(data=data, dropout=0.2)
    layout = "batch.micro=4", "precision=fp32"
    parts = [
        traced(settings, *layout, out="run", ranks=ranks, last_step=1),
        traced(settings, *layout, "data.workers=1", out="run", ranks=ranks),
    ]
    assert_same(joined(*parts), traced(settings, *layout, ranks=ranks), 0)


def test_blocks_are_not_compiled_again_for_each_length():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=backend):
        found = traced(ragged.settings(), "compile=true", "batch.micro=4")
    assert len(graphs) == 1
    assert_same(found, ragged.plain(), 1e-11)


class BrokenLater(Counted):
    def __getitem__(self, index):
        if index == 107:
            raise oarlock.InputError("This sample is broken.")
        return self.samples[index]


def test_one_ranks_error_in_the_first_batch_of_a_resume_is_shown():
    settings = ragged.settings(data=BrokenLater) | {"steps": 8}
    traced(settings, "batch.micro=4", ranks=2, out="run", last_step=6)
    with pytest.raises(oarlock.OarlockError, match="is broken"):
        traced(settings, "batch.micro=4", ranks=2, out="run")


def draws_at_step_two(logits, batch, context):
    labels = batch["labels"]
    labels[:, :-1] = labels[:, 1:].clone()
    labels[:, -1] = -100
    loss = torch.nn.functional.cross_entropy(logits.mT, labels)
    return loss + 0 * torch.rand(()) if context.step == 2 else loss


def test_a_batch_that_is_run_again_has_not_been_changed_by_the_task():
    def plain_task(logits, batch):
        return draws_at_step_two(logits, batch, types.SimpleNamespace(step=1))

    found = traced(ragged.settings(task=draws_at_step_two), "batch.micro=4")
    assert_same(found, ragged.plain(task=plain_task), 1e-11)
