"""Runs the trials, each in processes of its own, and gives the verdict."""

import functools
import math
import os
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from oarlock import compat
from oarlock.check import comparison
from oarlock.check.comparison import Finding
from oarlock.check.diagnosis import Diagnosis, diagnose
from oarlock.check.trial import STEPS, Trial, hand_over_checkpoint, run_trial
from oarlock.data.batch_split import BatchSplit
from oarlock.distributed.layout import Layout
from oarlock.engine.building.datasets import make_batch_split
from oarlock.engine.building.settings_checks import check_settings
from oarlock.errors import InputError, LayoutMismatch, join_names
from oarlock.launch.failures import RankFailed
from oarlock.launch.local import run_on_ranks
from oarlock.settings import Settings, load_settings
from oarlock.tracking.terminal import reserve_stdout

# What is not the model's, the task's or the data's own is set aside, and so is a warm-up from zero.
_FOR_A_TRIAL = [
    *("precision=fp64", "loss_scale=null", "runtime.device=cpu", "compile=false", "schedule=null"),
    *("data.validation=null", "data.workers=0", "evaluate=null", "checkpoint=null"),
]
_ASSUMED_STEPS = 1_000_000
_OUT_OF_MEMORY = ("can't allocate memory", "MemoryError", "SIGKILL")
_MIXED_TYPES = re.compile(r"RuntimeError: .*(double|float64)", re.IGNORECASE)
_Run = Callable[[Settings, Path], Trial]


@dataclass
class Verdict:
    layout: str
    reference: str = ""
    findings: list[Finding] = field(default_factory=list)
    diagnosis: Diagnosis | None = None
    warnings: list[str] = field(default_factory=list)

    def as_data(self) -> dict[str, Any]:
        findings = [
            {
                "name": finding.name,
                "same": finding.is_same,
                "difference": finding.difference if math.isfinite(finding.difference) else None,
                "where": finding.where or None,
                "step": finding.step or None,
            }
            for finding in self.findings
        ]
        module, cause = self.diagnosis or (None, None)
        data = {"ok": self.diagnosis is None, "layout": self.layout, "reference": self.reference}
        return data | {
            "compared": findings,
            "module": module,
            "cause": cause,
            "warnings": self.warnings,
        }


def check(target: str, overrides: Sequence[str], nproc: int | None) -> Verdict:
    if "WORLD_SIZE" in os.environ:
        raise InputError("oarlock check starts its own ranks. Run it without torchrun.")
    given = load_settings(target, overrides)
    # The run's own length where it is known, because the task may depend on it.
    length = f"steps={max(given.steps or _ASSUMED_STEPS, STEPS + 1)}"
    exact = [f"companions.{name}.precision=null" for name in given.companions]
    exact += [f"tables.{number}.precision=null" for number in range(len(given.tables))]

    def settings(*changes: str) -> Settings:
        return load_settings(target, [*overrides, *_FOR_A_TRIAL, *exact, length, *changes])

    split = settings()
    ranks = nproc or Layout.ranks_needed(given.mesh)
    layout = Layout.fit(given.mesh, ranks)
    compat.preload_modules(is_split=ranks > 1)
    _apart(functools.partial(check_settings, split, ranks), 1)
    verdict = Verdict(str(layout))
    with tempfile.TemporaryDirectory(prefix="oarlock-check-") as scratch:
        folder = Path(scratch)
        run, whole, one = _reference(settings, make_batch_split(split, layout), folder)
        verdict.reference = one.batch
        if unused := comparison.without_gradient(one):
            verdict.warnings.append(
                f"These trainable parameters got no gradient: {join_names(unused, 10)}."
            )
        try:
            _compare(verdict, run, one, whole, split, ranks, folder)
        except LayoutMismatch as error:
            verdict.diagnosis = Diagnosis(error.module, str(error))
        except RankFailed as error:
            if error.exit_status != 1:
                raise
            verdict.diagnosis = Diagnosis("the model", f"It runs in one process, but here {error}")
    return verdict


def _reference(
    settings: Callable[..., Settings], shares: BatchSplit, folder: Path
) -> tuple[_Run, Settings, Trial]:
    """One process, with the batch whole where that fits and is not what is being checked."""
    size = shares.size
    share = shares.largest_pass
    micro = size if share < size else max(1, (size - 1) // 2)
    widens = False
    while True:
        whole = settings("mesh=null", "sharding=null", "recompute=false", f"batch.micro={micro}")
        run = functools.partial(run_trial, widens=widens)
        try:
            work = functools.partial(run, whole, folder / f"one-{micro}-{widens}")
            return run, whole, _apart(work, 1)
        except RankFailed as error:
            if not widens and _MIXED_TYPES.search(str(error)):
                widens = True
            elif micro > share and any(sign in str(error) for sign in _OUT_OF_MEMORY):
                micro = max(1, micro // 2 - 1)
            else:
                raise


def _compare(
    verdict: Verdict,
    run: _Run,
    one: Trial,
    whole: Settings,
    split: Settings,
    ranks: int,
    folder: Path,
) -> None:
    other = _apart(functools.partial(run, split, folder / "other"), ranks)
    verdict.layout = f"{other.layout}: {other.batch}"
    verdict.findings = _apart(functools.partial(comparison.compare, one, other), 1)
    crossings = {
        "resume on the layout": (one, split, ranks),
        "resume in one process": (other, whole, 1),
    }
    for name, (source, settings, count) in crossings.items():
        if all(finding.is_same for finding in verdict.findings):
            hand_over_checkpoint(source, folder / name)
            resumed = _apart(functools.partial(run, settings, folder / name), count)
            verdict.findings.append(
                _apart(functools.partial(comparison.resumed, name, one, resumed), 1)
            )
    if not all(finding.is_same for finding in verdict.findings):
        verdict.diagnosis = diagnose(one, other, verdict.findings)


def _apart(work: Callable[[], Any], ranks: int) -> Any:
    """In new processes: one that has computed with several threads cannot be forked again."""
    sys.stdout.flush()
    result = run_on_ranks(functools.partial(_quietly, work), ranks)[0]
    if isinstance(result, LayoutMismatch):
        raise result
    return result


def _quietly(work: Callable[[], Any]) -> Any:
    with reserve_stdout():
        try:
            return work()
        except LayoutMismatch as error:  # All ranks raise it together.
            return error
