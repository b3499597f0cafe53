"""The benchmark's check of the losses can fail, and a contender that fails stops no other."""

import json
import math
import os
from argparse import Namespace
from dataclasses import replace
from functools import partial

import pytest
import torch
from support import processes  # noqa: F401  Ranks fork from the tests' own server.

from benchmarks.speed import __main__ as command
from benchmarks.speed import llama, lm, peers
from benchmarks.speed.problem import language_model, under_oarlock
from benchmarks.speed.report import TOLERANCE, Report, Section, loss_gap
from benchmarks.speed.runner import Contender

TINY = llama.SIZES["tiny"]


def reporting(folder, *arguments):
    return Report(command.parse(["--device", "cpu", "--out", str(folder), *arguments]))


def _later_rows(rows):
    data = llama.Tokens(TINY, rows)
    data.rows = data.rows.roll(TINY.batch, 0)
    return data


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_wrong_rate_or_batch_shows_in_the_losses(tmp_path, precision):
    # As few steps as the slowest contenders take.
    right = replace(language_model(TINY, precision, "cpu", steps=1), warmup=1)
    problems = {
        "right": right,
        "rate": replace(right, adamw=right.adamw | {"lr": 1.25 * TINY.lr}),
        "batch": replace(right, data=_later_rows),
    }
    contenders = [
        Contender(name, partial(peers.train, peers.by_hand, problem, tuned=False))
        for name, problem in problems.items()
    ]
    recipe = partial(under_oarlock, right, ["compile=false"], partial(llama.recipe_settings, TINY))
    with reporting(tmp_path, "--rounds", "1").section("lm") as section:
        results = section.run([*contenders, Contender("Oarlock", recipe, ranks=2)])
        section.check_losses(results, TOLERANCE[precision])
    assert len(results) == 4
    assert [cause.split(" differ")[0] for cause in section.failures] == [
        "The losses of rate",
        "The losses of batch",
    ]


@pytest.mark.parametrize("losses", [[2.0, math.nan], [2.0, math.inf], []])
def test_losses_that_are_no_numbers_agree_with_none(losses):
    assert loss_gap(losses, [2.0, 1.0]) == loss_gap([2.0, 1.0], losses) == math.inf


def test_a_contender_that_dies_is_reported_and_the_rest_go_on(tmp_path):
    report = reporting(tmp_path, "--rounds", "3")
    with report.section("race") as section:
        section.run(
            [
                Contender("dead", partial(os._exit, 3)),
                Contender("slow", lambda: {"seconds": 12.0}, ranks=0, once=True),
                Contender("ours", partial(next, ({"seconds": s} for s in (6.0, 3.0, 4.0))), 0),
            ]
        )
        section.speedup("Easy", "ours", ["dead", "slow"], 2.5)
        section.speedup("Hard", "ours", ["slow"], 3.5)
        section.speedup("Unknown", "ours", ["dead"], 1.0)
    saved = json.loads((report.folder / "results.json").read_text())["workloads"]["race"]
    assert [(target["shown"], target["verdict"]) for target in saved["targets"]] == [
        ("3.00x (2.00 to 4.00)", "met"),
        ("3.00x (2.00 to 4.00)", "missed"),
        ("not measured", ""),
    ]
    assert "dead: rank 0 exited early, with status 3" in (report.folder / "results.md").read_text()
    assert report.finish() == 1


def test_the_124m_size_has_the_matrices_of_gpt2():
    with torch.device("meta"):
        model = llama.Llama(llama.SIZES["124m"])
    matrices = sum(weight.numel() for weight in model.parameters() if weight.ndim > 1)
    assert matrices == 12 * 12 * 768**2 + 50304 * 768


@pytest.mark.parametrize(
    ("device_name", "size", "tokens_per_second", "verdict"),
    [
        ("NVIDIA H100 80GB HBM3", "124m", 469_000, "met"),
        ("NVIDIA H100 80GB HBM3", "124m", 467_000, "missed"),
        ("NVIDIA H100 80GB HBM3", "1b", 50_000, ""),
        ("NVIDIA A100-SXM4-80GB", "124m", 200_000, ""),
        ("An unknown GPU", "124m", 200_000, ""),
    ],
)
def test_gpt2s_target_is_for_each_h100(tmp_path, device_name, size, tokens_per_second, verdict):
    options = Namespace(size=size, ranks=2)
    section = Section("lm", options, tmp_path, device_name)
    tokens = llama.SIZES[size].batch * llama.SIZES[size].length
    lm.report_device_speed(options, section, [tokens / tokens_per_second])
    speed = section.targets[0]
    assert (speed["shown"], speed["verdict"]) == (f"{tokens_per_second:,}", verdict)
