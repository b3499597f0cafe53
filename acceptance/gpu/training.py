"""Short runs of `run.yaml` on a layout: right gradients, no waits, and an exact resume."""

import collections
import contextlib
import functools
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from torch._dynamo.utils import counters

import oarlock
from acceptance.gpu.findings import TOLERANCE, Finding, difference
from acceptance.gpu.host import on_ranks
from oarlock.settings import load_settings

SETTINGS = Path(__file__).with_name("run.yaml")
TINY = ["vars.vocabulary=32", "vars.length=8", "model.width=16", "model.depth=2", "compile=false"]
_FP16 = "precision=fp16 loss_scale.initial=64"  # So low that no step overflows, and is skipped.
_PACKED = "data.train.packed=true"
_EXPERTS = "model.experts=4 model.hidden=64"
_ZBV = "pipeline.schedule=zbv compile=false"
_WAIT = "called a synchronizing"
_STEPS_BEFORE_BREAK = 3
_STEADY_STEPS = range(4, 6)


class Case(NamedTuple):
    name: str
    ranks: int
    overrides: str = ""
    waits: str | None = None
    """Why its steps have to wait for the device."""


CASES = [
    Case("bf16", 1),
    Case("fp32", 1, "precision=fp32"),
    Case("fp16", 1, _FP16),
    Case("eager", 1, "compile=false"),
    Case("packed", 1, f"{_PACKED} batch.micro=4 recompute=true data.workers=2"),
    Case("offload", 1, "sharding.offload=true", "the update is made on the host"),
    Case("experts", 1, _EXPERTS, "without a grouped product, the host reads the loads"),
    Case("replicate", 2, "mesh.replicate=2 batch.micro=4"),
    Case("shard", 2, "mesh.shard=2 sharding.gather_in=compute"),
    Case("shard in fp16", 2, f"mesh.shard=2 {_FP16}"),
    Case("tensor", 2, "mesh.tensor=2"),
    Case("sequence", 2, "mesh.tensor=2 plan.sequence_parallel=true"),
    Case("pipeline", 2, "mesh.pipeline=2"),
    Case("zero bubble", 2, f"mesh.pipeline=2 {_ZBV}"),
    Case("context", 2, "mesh.context=2"),
    Case("packed context", 2, f"mesh.context=2 {_PACKED}"),
    Case("expert", 2, f"mesh.expert=2 {_EXPERTS}", "the host reads the sizes of all-to-all"),
    Case("replicate x shard", 4, "mesh.replicate=2 mesh.shard=2"),
    Case("shard x tensor", 4, "mesh.shard=2 mesh.tensor=2"),
    Case("interleaved", 4, "mesh.pipeline=2 mesh.context=2 pipeline.schedule=interleaved_1f1b"),
    Case("three axes", 8, "mesh.pipeline=2 mesh.shard=2 mesh.tensor=2"),
]


@contextlib.contextmanager
def _noting_waits(places):
    """Adds the line of each call that makes the host wait for a GPU's stream."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    places += [f"{Path(w.filename).name}:{w.lineno}" for w in caught if _WAIT in str(w.message)]


def _train(overrides, out, last_step=None, counts_waits=False):
    steps = []
    waits = []
    found = {}
    with contextlib.ExitStack() as counting:
        for step in oarlock.train(SETTINGS, *overrides, out=out):
            steps.append(step)
            if step.number == 1:
                clipped_by = max(1, step.grad_norm)  # Clipping would hide a wrong scale.
                found["gradients"] = {n: g * clipped_by for n, g in step.gradients().items()}
            if counts_waits and step.number == _STEADY_STEPS.start - 1:
                counting.enter_context(_noting_waits(waits))
            if counts_waits and step.number == _STEADY_STEPS[-1]:
                _ = step.grad_norm  # A wait of our own, to show that waits are seen.
                counting.close()
            if step.number == step.steps:
                found["weights"] = step.weights()
            if step.number == last_step:
                break
    found["graphs"] = counters["stats"]["unique_graphs"]
    return (found if step.rank == 0 else {}) | {"losses": [s.loss for s in steps], "waits": waits}


def _run(trial, ranks, overrides, out=None, kind=None, **how):
    """In new processes. The first rank's results, with the waits of the rank that has most."""
    kind = kind or trial.host.kind
    with tempfile.TemporaryDirectory() as folder:
        work = functools.partial(
            _train, [*overrides, f"runtime.device={kind}"], out or folder, **how
        )
        results = on_ranks(work, ranks, kind)
    return results[0] | {"waits": max((result["waits"] for result in results), key=len)}


def _overrides(trial, case):
    return [*(TINY if trial.host.is_rehearsal else []), *case.overrides.split(), *trial.overrides]


def checked_on_the_host(trial, case):
    words = *_overrides(trial, case), "vars.length=16", "--nproc", case.ranks
    status = trial.python("oarlock", "check", SETTINGS, *words)
    yield Finding.of("oarlock check", status == 0, trial.log_lines()[-1])


def against_the_host(trial, case):
    overrides = _overrides(trial, case)
    settings = load_settings(SETTINGS, overrides)
    plain = [word for word in overrides if word.startswith(("vars.", "model.", "data.train."))]
    expected = _run(trial, 1, [*plain, "precision=fp64", "compile=false"], kind="cpu")
    counts_waits = trial.host.kind != "cpu"
    found = _run(trial, case.ranks, overrides, counts_waits=counts_waits)
    # Rounding sends a few tokens to other experts.
    limit = TOLERANCE[settings.precision]
    limit *= 10 if _EXPERTS in case.overrides else 1
    gaps = {n: difference(found["gradients"][n], g) for n, g in expected["gradients"].items()}
    worst = max(gaps, key=gaps.get)
    yield Finding.within(f"gradients, at worst {worst}", gaps[worst], limit)
    losses = (torch.tensor(run["losses"], dtype=torch.float64) for run in (found, expected))
    yield Finding.within("losses", difference(*losses), limit / 10)
    if settings.compile:
        # Dynamo says nothing if it is switched off, or passes over a whole block.
        yield Finding.of("compiles", found["graphs"] > 0, f"{found['graphs']} graphs")
    if counts_waits:
        yield _judged_waits(found["waits"], case)
    else:
        yield Finding("waits of the host", "skipped", "a CPU has none to count")


def _judged_waits(places, case):
    title = "waits of the host"
    if not places:
        return Finding(title, "failed", "PyTorch did not report even a deliberate one")
    *places, _deliberate = places
    lines = ", ".join(f"{n} at {place}" for place, n in collections.Counter(places).most_common(3))
    detail = f"{len(places)} in {len(_STEADY_STEPS)} steps" + (f": {lines}" if lines else "")
    if places and case.waits:
        return Finding(title, "noted", f"{detail}; {case.waits}")
    return Finding.of(title, not places, detail)


def resumed(trial, case):
    run = functools.partial(
        _run, trial, case.ranks, [*_overrides(trial, case), "deterministic=true"]
    )
    unbroken = run()
    with tempfile.TemporaryDirectory() as out:
        first = run(out, last_step=_STEPS_BEFORE_BREAK)
        rest = run(out)
    weights = unbroken["weights"]
    changed = [name for name in weights if not torch.equal(rest["weights"][name], weights[name])]
    are_same = first["losses"] + rest["losses"] == unbroken["losses"]
    detail = f"{len(changed)} of {len(weights)} weights differ"
    detail += "" if are_same else ", and the losses do"
    yield Finding.of("exact resume", are_same and not changed, detail)
