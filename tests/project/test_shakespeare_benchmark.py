"""The two contenders for the time to a loss on tiny Shakespeare are judged alike."""

import random
from pathlib import Path

import pytest
from support.processes import records

import oarlock
from benchmarks.speed import plain_shakespeare as plain


def test_the_plain_model_has_nanogpts_size_and_rates():
    assert sum(parameter.numel() for parameter in plain.GPT(65).parameters()) == 804_096
    rates = [plain.rate_at(step) for step in (1, 101, 1051, 2001)]
    assert rates == pytest.approx([1e-3 / 101, 1e-3, 5.5e-4, 1e-4])


def test_the_plain_loop_measures_the_loss_that_the_recipe_reports():
    words = random.Random(0).choices(["to", "be,", "or", "not\n", "that", "is"], k=2000)
    Path("text.txt").write_text(" ".join(words) + "\n")
    given = "data.path=text.txt", "steps=4", "task.sample_tokens=0", "runtime.device=cpu"
    for step in oarlock.train("shakespeare-quick", *given, out="run"):
        if step.number == step.steps:
            *_, held_out = plain.splits("text.txt")
            expected = plain.validation_loss(step.model, held_out)
    (record,) = records("run", "validation")
    assert record["tokens"] == len(held_out) - 1
    assert record["loss"] == pytest.approx(expected, rel=1e-6)
