"""The figures of every training record, and statistics of weights and gradients."""

import functools
import os
import time
from pathlib import Path

import pytest
import torch
from support.marks import long
from support.matrix import SUBJECTS
from support.models import Branches, Points, regression_settings, squared_error
from support.processes import on_ranks, records
from support.recommender import settings_with
from support.traces import plain_loop, traced
from torch import nn

import oarlock
from oarlock.tracking.gpu_specs import peak_flops

PHASES = ("data", "compute", "save", "evaluate", "body")
NAP = 0.05


@pytest.mark.parametrize(
    ("name", "precision", "tera"),
    [
        ("NVIDIA H100 80GB HBM3", "bf16", 989),
        ("NVIDIA H100 PCIe", "bf16", 756),
        ("h100", "tf32", 494),
        ("NVIDIA A100-SXM4-80GB", "fp32", 19.5),
        ("NVIDIA A10", "fp16", 125),
        ("NVIDIA L40S", "bf16", 362),
        ("Tesla V100-SXM2-32GB", "tf32", 15.7),
        ("Tesla T4", "bf16", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "bf16", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "bf16", None),
        ("NVIDIA RTX A1000", "bf16", None),
        ("cpu", "fp32", None),
    ],
)
def test_a_device_is_known_by_the_words_of_its_name(name, precision, tera):
    assert peak_flops(name, precision) == (tera and tera * 1e12)


class Slow(Points):
    def __getitems__(self, indices):
        time.sleep(NAP * (os.environ.get("RANK", "1") == "1"))
        return [self[index] for index in indices]


class SlowToSave:
    def state_dict(self):
        time.sleep(NAP)
        return {}

    def load_state_dict(self, state):
        pass


@pytest.mark.long
def test_a_record_says_where_the_time_went_even_across_a_resume():
    data = {"data.train": Slow(), "data.validation": Slow(8), "checkpoint.every": 2}
    settings = regression_settings(steps=5, log={"every": 4}, **data)
    started = time.monotonic()
    for _ in range(2):
        for step in oarlock.train(out="run", state={"own": SlowToSave()}, **settings):
            if step.number == 1:
                step.evaluate()
                time.sleep(NAP)
            if step.number == 3:
                break
    record, last = records("run", "train")
    spent = {phase: record[f"seconds/{phase}"] for phase in PHASES}
    assert min(spent["data"] / 2, spent["save"], spent["evaluate"], spent["body"]) >= NAP
    assert (
        sum(spent.values()) + sum(last[f"seconds/{p}"] for p in PHASES) < time.monotonic() - started
    )
    assert last["seconds/evaluate"] == 0
    assert "peak_flops_share" not in record
    assert "seconds/" not in Path("run/train.log").read_text()


def _hoarding():
    for step in oarlock.train(out="run", **regression_settings(**{"data.train": Slow()})):
        if step.rank == step.number - 1 == 1:
            torch.ones(2**26)


@pytest.mark.long
def test_the_figures_are_those_of_the_rank_that_has_most_or_holds_the_others_up():
    on_ranks(2, _hoarding)
    first, second, third = records("run")
    assert second["peak_memory"] - first["peak_memory"] == pytest.approx(2**28, rel=0.2)
    assert third["seconds/data"] >= NAP


def flops_per_sample(record):
    return record["flops_per_second"] / record["samples_per_second"]


@pytest.mark.parametrize(
    ("name", "ranks", "overrides"),
    [
        ("lm", 1, ["recompute=true", "batch.micro=3"]),
        ("lm-moe", 1, []),
        long("lm", 4, ["mesh.pipeline=2", "mesh.tensor=2"]),
        long("lm-moe", 4, ["mesh.shard=2", "mesh.context=2", "mesh.expert=2"]),
    ],
)
def test_the_share_of_the_peak_agrees_with_arithmetic(name, ranks, overrides):
    settings = SUBJECTS[name].settings(steps=1)
    (record,) = traced(settings, "log.peak_flops=1e9", *overrides, ranks=ranks).records
    feed_forward = 3 * 32 * 24 if name == "lm" else 32 * 4 + (2 + 1) * 3 * 32 * 8
    used_weights = 3 * (32 * (32 + 16 + 16) + 32 * 32 + feed_forward) + 32 * 13
    per_token = 6 * used_weights + 12 * 3 * 32 * 16
    assert flops_per_sample(record) == pytest.approx(16 * per_token)
    assert record["peak_flops_share"] == pytest.approx(record["flops_per_second"] / ranks / 1e9)


def test_counting_leaves_nothing_in_a_cache_outside_the_model():
    table = functools.cache(lambda size: torch.arange(size).sin())

    class Cached(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs + table(5).to(inputs.device))

    found = traced(regression_settings(model=lambda: Cached(5, 2)), "log.peak_flops=1e9")
    assert flops_per_sample(found.records[-1]) == pytest.approx(2 * 2 * 5 * 2)


def test_gradient_statistics_are_taken_before_the_optimizer_writes_over_them():
    nesterov = {"type": "sgd", "lr": 0.1, "momentum": 0.9, "nesterov": True, "foreach": True}
    settings = regression_settings(model=lambda: nn.Sequential(nn.Linear(5, 2)), optimizer=nesterov)
    record = traced(settings, "log.statistics=['0']").records[-1]
    assert record["gradients/0/norm"] == pytest.approx(record["grad_norm"])


def test_a_model_that_cannot_be_counted_says_so_and_its_task_can_count():
    def counting(output, batch):
        return {"loss": squared_error(output, batch), "flops": oarlock.Sum(100 * len(output))}

    found = traced(regression_settings(model=Branches), "log.peak_flops=1e9")
    assert found.log.count("Records have no share of the peak") == 1
    assert "peak_flops_share" not in found.records[-1]
    found = traced(regression_settings(model=Branches, task=counting), "log.peak_flops=1e9")
    assert flops_per_sample(found.records[-1]) == pytest.approx(100)


def described(kind, path, tensors):
    inside = [
        t for name, t in tensors.items() if f"{name}.".startswith(f"{path}.") and t is not None
    ]
    if not inside:
        return {}
    flat = torch.cat([tensor.flatten() for tensor in inside])
    own = {
        "norm": flat.norm(),
        "mean": flat.mean(),
        "std": flat.std(correction=0),
        "max": flat.abs().max(),
    }
    return {f"{kind}/{path}/{name}": value.item() for name, value in own.items()}


def assert_statistics(record, paths, weights, gradients):
    expected = {}
    for path in paths:
        expected |= described("weights", path, weights) | described("gradients", path, gradients)
    found = {n: value for n, value in record.items() if n.startswith(("weights/", "gradients/"))}
    assert found == pytest.approx(expected, rel=1e-9, abs=1e-12)


@pytest.mark.parametrize(
    ("name", "ranks", "overrides"),
    [
        ("lm", 1, []),
        ("lm", 2, ["mesh.pipeline=2"]),
        long("lm", 4, ["mesh.pipeline=2", "mesh.tensor=2"]),
        long("lm", 3, ["mesh.shard=3", "sharding.keep_gathered=true"]),
        long("lm", 4, ["mesh.shard=2", "mesh.tensor=2", "plan.sequence_parallel=true"]),
        long("lm", 4, ["mesh.replicate=2", "mesh.context=2"]),
        long("lm-moe", 4, ["mesh.shard=4", "mesh.expert=2"]),
    ],
)
def test_statistics_are_those_of_a_plain_loop_before_clipping(name, ranks, overrides):
    subject = SUBJECTS[name]
    wanted = "log.statistics=[embed, head, blocks, blocks.*, blocks.0.attention.qkv.weight]"
    found = traced(subject.settings(steps=1, clip=0.01), wanted, *overrides, ranks=ranks)
    plain = functools.partial(plain_loop, subject.model, subject.data(), subject.plain_task, 16, 1)
    paths = ["embed", "head", "blocks", *(f"blocks.{n}" for n in range(3))]
    paths.append("blocks.0.attention.qkv.weight")
    assert_statistics(found.records[0], paths, plain(clip=0.01).weights[0], plain().gradients[0])


@pytest.mark.parametrize("ranks", [1, long(3)])
def test_statistics_cover_tables_and_frozen_modules(ranks):
    settings = settings_with(steps=1, freeze="layers.0", **{"log.statistics": "*.*"})
    found = traced(settings, ranks=ranks)
    paths = ["lookups.users", "lookups.items", "layers.0", "layers.2"]
    assert "gradients/layers.0/norm" not in found.records[0]
    assert_statistics(found.records[0], paths, found.weights[0], found.gradients[0])


def test_statistics_that_are_not_finite_are_null_and_a_wrong_pattern_is_refused():
    model = nn.Sequential(nn.Linear(5, 2))
    nn.init.constant_(model[0].bias, torch.nan)
    with pytest.raises(oarlock.OarlockError, match="3 of its 3 updates were skipped"):
        oarlock.train(out="run", **regression_settings(model=model, log={"statistics": 0})).finish()
    assert {value for name, value in records("run")[0].items() if "/0/" in name} == {None}
    with pytest.raises(oarlock.InputError, match=r"log.statistics: 'block' matches nothing"):
        traced(SUBJECTS["lm"].settings(), "log.statistics=block")
