"""Datasets that are mixed by weight or by repeat factor, and the samples of a step."""

import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.files import write
from support.processes import command, records
from support.texts import save, save_documents

import oarlock
from oarlock.text.tokenizers import Bytes

SMALL = ["model.width=16", "model.depth=3", "vars.length=8", "task.sample_tokens=0", "batch.size=6"]
PARTS = st.lists(st.tuples(st.integers(1, 9), st.integers(0, 12)), min_size=1, max_size=5).filter(
    lambda parts: any(quarters for _, quarters in parts)
)


def drawn(parts, how, count, seed=0, shuffle=True):
    datasets = {f"d{n}": [(n, k) for k in range(size)] for n, (size, _) in enumerate(parts)}
    mixture = oarlock.Mixture(datasets, **{how: [quarters / 4 for _, quarters in parts]})
    order = mixture.order(seed, shuffle)
    return [mixture[index] for index in order.indices(count or range(order.size))]


@given(PARTS, st.integers(0, 99))
def test_weights_hold_all_along_and_no_sample_repeats_early(parts, seed):
    samples = drawn(parts, "weights", range(120), seed)
    total = sum(q for _, q in parts)
    for number, (size, quarters) in enumerate(parts):
        for end in (7, 40, 120):
            mine = [k for n, k in samples[:end] if n == number]
            assert abs(len(mine) - end * quarters / total) <= 1.5
        for start in range(0, len(mine), size):
            assert len(set(mine[start : start + size])) == len(mine[start : start + size])
    assert drawn(parts, "weights", range(77, 90), seed) == samples[77:90]


@given(PARTS, st.booleans())
def test_an_epoch_repeats_each_dataset_by_its_factor(parts, shuffle):
    counts = Counter(drawn(parts, "repeats", None, shuffle=shuffle))
    for number, (size, quarters) in enumerate(parts):
        times = [counts[number, k] for k in range(size)]
        assert sum(times) == -(-size * quarters // 4) and max(times) - min(times) <= 1


@pytest.mark.parametrize(
    "how",
    [{"weights": [0]}, {"weights": [-1]}, {"repeats": [1, 2]}, {"weights": [1], "repeats": [1]}],
)
def test_a_mix_that_means_nothing_is_refused(how):
    with pytest.raises(oarlock.InputError):
        oarlock.Mixture({"a": [1]}, **how)


@pytest.fixture
def mix():
    save("a/text.txt", "".join(f"{n} " for n in range(300)))
    save_documents("b.jsonl", ["some words", "and more of them"] * 9)
    return [
        "data.train.path=[a, b.jsonl]",
        "data.train.repeats=[1, 2.5]",
        "vars.held_out=0.1",
        *SMALL,
    ]


@pytest.mark.parametrize(
    "layout", ["mesh.replicate=2", pytest.param("mesh.pipeline=3", marks=pytest.mark.long)]
)
def test_each_sources_loss_is_that_of_it_alone_on_any_layout(mix, layout):
    still = "steps=1", "optimizer.lr=0", "precision=fp64"
    command("train", "lm", *mix, *still, layout, "--out", "mixed")
    (record,) = records("mixed", "validation")
    alone = {
        name: oarlock.train("lm", f"data.path={path}", *mix[2:], *still, out=f"{name}-run").finish()
        for name, path in {"a": "a", "b": "b.jsonl"}.items()
    }
    for name, run in alone.items():
        assert record[f"loss/{name}"] == pytest.approx(run["validation"]["loss"], rel=1e-10)
    assert record["samples"] == sum(run["validation"]["samples"] for run in alone.values())


def test_a_short_evaluation_is_shared_among_the_sources(mix):
    record = oarlock.train("lm", *mix, "steps=1", "evaluate.samples=2").finish()["validation"]
    assert record["samples"] == 2
    assert record["loss"] == pytest.approx((record["loss/a"] + record["loss/b"]) / 2)


def test_the_samples_of_a_step_are_those_that_it_trains_on(mix):
    seen = []

    def task(output, batch):
        seen.extend(Bytes().decode(row) for row in batch["tokens"].tolist())
        return output

    oarlock.train("lm", *mix[:-3], "batch.size=6", "vars.length=8", "steps=3", task=task).finish()
    shown = command("samples", "lm", *mix, "mesh.shard=2", "--step", "3", "--json")
    samples = json.loads(shown.stdout)["samples"]
    assert [s["text"].startswith(t) for s, t in zip(samples, seen[12:18], strict=True)] == [
        True
    ] * 6
    assert {sample["source"] for sample in samples} == {"a", "b"}


def test_any_dataset_shows_its_samples():
    write("run.yaml")
    command("train", "run.yaml", "steps=2", "data.shuffle=false")
    shown = command("samples", "runs/run", "--step", "2").stdout
    assert shown.startswith("--- step 2, position 12, index 12\ntokens: int64 [")
    assert "has 2 steps" in command("samples", "runs/run", "--step", "3", status=2).stderr
