"""Trains a tiny model of each causal family in `transformers` on each axis, with no plan.

A family counts for an axis if the axis applies to it, and a plain PyTorch loop can take a step with
it on one process. Two ranks then have to give that step's loss and gradients.
"""

import argparse
import collections
import copy
import functools
import json
import logging
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

import oarlock
import oarlock.engine.run  # Once, for all the forks.
from acceptance.tiny_configs import meta_model, random_model, tiny_configs
from oarlock.launch.local import run_on_ranks

TOKENS = torch.randint(4, 200, (4, 12), generator=torch.Generator().manual_seed(0))
# A gradient may be off by this share of its norm. One that is nearly zero is measured against
# `FLOOR` times the norm of all the gradients.
TOLERANCE = 1e-3
FLOOR = 1e-3
FAMILIES_PER_START = 24
SECONDS = 120
VERDICTS = ("agrees", "refused", "fails", "DIFFERS")
UNTRAINED = "does not train on one process"
# What these families need for their tiny models to have experts.
WITH_EXPERTS = {
    "flint": {"mlp_only_layers": []},
    "gemma4": {"enable_moe_block": True, "moe_intermediate_size": 32},
    "gemma4_text": {"enable_moe_block": True, "moe_intermediate_size": 32},
}


def has_experts(model):
    """Goes by names alone, so that it also counts the experts that Oarlock does not find."""
    return any(
        "expert" in f"{path} {type(module).__name__}".lower() and list(module.parameters())
        for path, module in model.named_modules()
    )


class Axis(NamedTuple):
    """`target` is the share of the families that has to agree."""

    overrides: str
    target: float
    applies_to: Callable = lambda model: True


AXES = {
    "tensor": Axis("mesh.tensor=2", 0.9),
    "pipeline": Axis("mesh.pipeline=2", 0.9),
    "context": Axis("mesh.context=2", 0.8),
    "expert": Axis("mesh.expert=2", 0.9, has_experts),
}


class Case(NamedTuple):
    """A model, the axes that apply to it, and its step on one process."""

    family: str
    axes: list
    model: torch.nn.Module
    loss: float
    gradients: dict


def plain_step(model):
    model = copy.deepcopy(model).train()
    loss = model(input_ids=TOKENS, labels=TOKENS).loss
    loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    if not all(tensor.isfinite().all() for tensor in (loss, *gradients.values())):
        raise ValueError("its gradients are not finite")
    return loss.item(), gradients


def candidate_configs(family):
    changes = WITH_EXPERTS.get(family, {})
    yield from tiny_configs(family, **changes)
    # A hybrid's cache fails if shrinking has left it no attention layer.
    yield from tiny_configs(family, **changes, use_cache=False)


def prepare(family, axes, report):
    """Returns the first tiny model that trains, or None if none does or no axis applies."""
    cause = "no small config"
    for config in candidate_configs(family):
        try:
            on_meta = meta_model(config)
            axes = [axis for axis in axes if AXES[axis].applies_to(on_meta)]
            if not axes:
                return None
            model = random_model(config)
            return Case(family, axes, model, *plain_step(model))
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
    for axis in axes:
        report(family, axis, UNTRAINED, cause)
    return None


def largest_difference(case, loss, gradients):
    """Returns the largest relative difference from one process, and what has it."""
    if odd := gradients.keys() ^ case.gradients.keys():
        return float("inf"), min(odd)
    floor = FLOOR * torch.nn.utils.get_total_norm(case.gradients.values())
    differences = {"the loss": torch.tensor(abs(loss / case.loss - 1))}
    for name, expected in case.gradients.items():
        differences[name] = (gradients[name] - expected).norm() / expected.norm().maximum(floor)
    return max((size.nan_to_num(torch.inf).item(), name) for name, size in differences.items())


def judge(case, axis, out):
    """Takes one step on this rank."""
    run = oarlock.train(
        None,
        *AXES[axis].overrides.split(),
        out=out,
        model=copy.deepcopy(case.model),
        task={"type": "own_loss"},
        data={"train": [{"input_ids": row, "labels": row} for row in TOKENS], "shuffle": False},
        batch={"size": len(TOKENS)},
        steps=1,
        optimizer={"type": "sgd", "lr": 0.1},
        precision="fp32",
        runtime={"device": "cpu"},
        log={"origin": False},
        timeout={"start": SECONDS, "step": SECONDS},
    )
    try:
        ((size, where),) = [largest_difference(case, step.loss, step.gradients()) for step in run]
    except oarlock.InputError as error:
        return "refused", str(error)
    return "agrees" if size < TOLERANCE else "DIFFERS", f"{size:.1e} in {where}"


def judge_in_turn(jobs, folder):
    """Runs on each rank. The first writes each verdict at once, in case a later job ends it."""
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    for number, (case, axis) in enumerate(jobs):
        verdict = judge(case, axis, folder / f"run-{number}")
        if os.environ["RANK"] == "0":
            (folder / f"{number}.json").write_text(json.dumps(verdict))


def sweep(cases, report):
    """Judges the cases in one start of the ranks, and in one more after each that fails."""
    jobs = [(case, axis) for case in cases for axis in case.axes]
    while jobs:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            failures = []
            try:
                run_on_ranks(functools.partial(judge_in_turn, jobs, folder), 2, "fork")
            except oarlock.OarlockError as error:
                failures.append(("fails", str(error).strip()[-300:]))
            files = sorted(folder.glob("*.json"), key=lambda file: int(file.stem))
            verdicts = [json.loads(file.read_text()) for file in files] + failures
        for (case, axis), verdict in zip(jobs, verdicts, strict=False):
            report(case.family, axis, *verdict)
        jobs = jobs[len(verdicts) :]


def print_table(counts):
    """Prints a row for each axis, and returns whether all have met their targets."""
    print("| Axis | Families | Agree | Refused | Fail | Differ | Share | Target |")
    print("|---" * 8 + "|")
    have_passed = True
    for axis, count in counts.items():
        figures = [count[verdict] for verdict in VERDICTS]
        share = count["agrees"] / sum(figures) if sum(figures) else 1
        target = AXES[axis].target
        cells = [f"`{axis}`", sum(figures), *figures, f"{share:.0%}", f"{target:.0%}"]
        print("| " + " | ".join(map(str, cells)) + " |")
        have_passed &= share >= target and not count["DIFFERS"]
    return have_passed


def main():
    parser = argparse.ArgumentParser("python -m acceptance.axes", description=__doc__)
    parser.add_argument("names", nargs="*", help="only these model types")
    parser.add_argument("--axis", action="append", choices=AXES, help="only this axis")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(logging.CRITICAL)
    mapping = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    families = arguments.names or sorted(mapping)
    counts = {axis: collections.Counter() for axis in arguments.axis or AXES}

    def report(family, axis, verdict, detail):
        counts[axis][verdict] += 1
        detail = re.sub(r"\s+", " ", detail)
        print(f"{family}, {axis}: {verdict}: {detail:.300}", flush=True)

    cases = []
    for family in families:
        if case := prepare(family, list(counts), report):
            cases.append(case)
        if len(cases) == FAMILIES_PER_START:
            sweep(cases, report)
            cases = []
    sweep(cases, report)
    print(f"\ntransformers {transformers.__version__}, {len(families)} families\n")
    return int(not print_table(counts))


if __name__ == "__main__":
    sys.exit(main())
