"""Runs the trials of `oarlock check`, each in processes of its own, and gives the verdict.

The calling process does no tensor computation itself, because a process that has computed with
several threads cannot safely be forked again.
"""

import functools
import math
import os
import re
import signal
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

from oarlock import compat
from oarlock.check import comparison
from oarlock.check.comparison import Aspect, Finding
from oarlock.check.diagnosis import Diagnosis, diagnose
from oarlock.check.trial import STEPS, Trial, copy_checkpoint, run_trial
from oarlock.data.batch_split import BatchSplit
from oarlock.distributed.layout import Layout
from oarlock.engine.building.batching import make_batch_split
from oarlock.engine.building.settings_checks import check_settings
from oarlock.errors import InputError, LayoutMismatch, join_names
from oarlock.launch.failures import RankFailed
from oarlock.launch.local import run_on_ranks
from oarlock.settings import Settings, load_settings
from oarlock.tracking.terminal import reserve_stdout
from oarlock.watchdog.memory import OutOfMemory, is_out_of_memory

Result = TypeVar("Result")

# A trial runs in fp64 on the CPU, and turns off the features that are not needed to test the model,
# the task and the data. That includes the learning-rate schedule, whose warm-up from zero would
# leave the weights unchanged.
_TRIAL_OVERRIDES = [
    *("precision=fp64", "loss_scale=null", "runtime.device=cpu", "compile=false", "schedule=null"),
    *("data.validation=null", "data.workers=0", "evaluate=null", "checkpoint=null", "stop=null"),
]
_ONE_PROCESS_OVERRIDES = ["mesh=null", "sharding=null", "recompute=false"]
# The `steps` setting of the trials, if the run's length is given in epochs.
_ASSUMED_STEPS = 1_000_000
_DTYPE_MISMATCH = re.compile(r"RuntimeError: .*(double|float64)", re.IGNORECASE)


@dataclass
class Verdict:
    """The outcome of a check.

    Attributes:
        layout: A description of the layout and its micro-batches.
        reference: A description of the reference's micro-batches.
        findings: How far the layout differs from the reference, in each aspect that was compared.
        diagnosis: The likely cause of a difference, or None if the layout has passed.
        warnings: Other things that the user may want to know.
    """

    layout: str
    reference: str = ""
    findings: list[Finding] = field(default_factory=list)
    diagnosis: Diagnosis | None = None
    warnings: list[str] = field(default_factory=list)

    def as_data(self) -> dict[str, object]:
        """Returns the plain data that `oarlock check --json` prints."""
        findings = [
            {
                "name": str(finding.name),
                "same": finding.is_same,
                "difference": finding.difference if math.isfinite(finding.difference) else None,
                "where": finding.where or None,
                "step": finding.step or None,
            }
            for finding in self.findings
        ]
        return {
            "ok": self.diagnosis is None,
            "layout": self.layout,
            "reference": self.reference,
            "compared": findings,
            "module": self.diagnosis.module if self.diagnosis else None,
            "cause": self.diagnosis.cause if self.diagnosis else None,
            "warnings": self.warnings,
        }


class _TrialSetup(NamedTuple):
    """All that a trial needs to run, apart from a folder."""

    settings: Settings
    ranks: int
    upcast: bool

    def run(self, folder: Path) -> Trial:
        """Runs the trial in new processes."""
        return _run_in_processes(self.ranks, run_trial, self.settings, folder, self.upcast)


def check(target: str, overrides: Sequence[str], nproc: int | None) -> Verdict:
    """Checks a run's layout on `nproc` processes, or by default on the fewest that it needs."""
    if "WORLD_SIZE" in os.environ:
        raise InputError("oarlock check starts its own ranks. Run it without torchrun.")
    given = load_settings(target, overrides)
    all_overrides = [*overrides, *_overrides_for_trials(given)]
    settings = load_settings(target, all_overrides)
    ranks = nproc or Layout.ranks_needed(given.mesh)
    layout = Layout.fit(given.mesh, ranks)
    compat.preload_modules(is_split=ranks > 1)
    _run_in_processes(1, check_settings, settings, ranks)
    verdict = Verdict(str(layout))
    with tempfile.TemporaryDirectory(prefix="oarlock-check-") as scratch:
        folder = Path(scratch)
        split = make_batch_split(settings, layout)
        try:
            one_process, reference = _run_reference(target, all_overrides, split, ranks, folder)
        except LayoutMismatch as error:
            verdict.diagnosis = Diagnosis(error.module, str(error))
            return verdict
        verdict.reference = reference.batch_split
        unused = comparison.parameters_without_gradient(reference)
        if unused:
            names = join_names(unused, 10)
            verdict.warnings.append(f"These trainable parameters got no gradient: {names}.")
        on_layout = _TrialSetup(settings, ranks, one_process.upcast)
        try:
            _compare_with_reference(verdict, reference, one_process, on_layout, folder)
        except LayoutMismatch as error:
            verdict.diagnosis = Diagnosis(error.module, str(error))
        except RankFailed as error:
            if error.exit_status != 1:  # The input is wrong, or a signal has stopped the trial.
                raise
            verdict.diagnosis = Diagnosis("the model", f"It runs in one process, but here {error}")
    return verdict


def _overrides_for_trials(given: Settings) -> list[str]:
    # A trial stops after `STEPS` steps. But the `steps` setting keeps the user's value if there is
    # one, because the task may depend on it.
    steps = max(given.steps or _ASSUMED_STEPS, STEPS + 1)
    return [
        *_TRIAL_OVERRIDES,
        *(f"companions.{name}.precision=null" for name in given.companions),
        *(f"tables.{number}.precision=null" for number in range(len(given.tables))),
        f"steps={steps}",
    ]


def _run_reference(
    target: str, overrides: list[str], split: BatchSplit, ranks: int, folder: Path
) -> tuple[_TrialSetup, Trial]:
    """Runs the reference in one process, and returns the setup that worked and the trial.

    `split` is how the layout that is being checked divides the batch. The reference takes the whole
    batch in one pass. But if the layout is one process with one pass too, the reference takes
    several, so that the two are not the same computation. The reference is run again with smaller
    passes if memory runs out, and with upcasting if the model fails in fp64.
    """
    layout_micro = split.largest_pass
    micro = split.size
    if ranks == 1 and not split.is_cut:
        micro = max(split.unit, (split.size - 1) // 2)
    upcast = False
    while True:
        changes = [*_ONE_PROCESS_OVERRIDES, f"batch.micro={micro}"]
        setup = _TrialSetup(load_settings(target, [*overrides, *changes]), 1, upcast)
        trial_folder = folder / f"one-{micro}-{upcast}"
        can_shrink = micro > layout_micro
        try:
            trial = _run_if_it_fits(setup, trial_folder) if can_shrink else setup.run(trial_folder)
        except RankFailed as error:
            if upcast or not _is_dtype_mismatch(error):
                raise
            upcast = True
            continue
        if trial is not None:
            return setup, trial
        micro = max(split.unit, micro // 2 - 1)


def _run_if_it_fits(setup: _TrialSetup, folder: Path) -> Trial | None:
    """Runs a trial of one process, and returns None if it runs out of memory."""
    try:
        return _run_in_processes(1, _run_trial_or_none, setup, folder)
    except RankFailed as error:
        # The operating system kills a process with SIGKILL when the host runs out of memory.
        if error.killed_by == signal.SIGKILL:
            return None
        raise


def _run_trial_or_none(setup: _TrialSetup, folder: Path) -> Trial | None:
    try:
        return run_trial(setup.settings, folder, setup.upcast)
    except Exception as error:
        if isinstance(error, OutOfMemory) or is_out_of_memory(error):
            return None
        raise


def _is_dtype_mismatch(error: RankFailed) -> bool:
    """Returns whether a rank failed because an operator got a mix of fp64 and another dtype.

    PyTorch raises a plain `RuntimeError` for that, so only its message can tell.
    """
    return bool(_DTYPE_MISMATCH.search(str(error)))


def _compare_with_reference(
    verdict: Verdict,
    reference: Trial,
    one_process: _TrialSetup,
    on_layout: _TrialSetup,
    folder: Path,
) -> None:
    """Runs the trial on the layout, and fills the verdict in as it goes.

    As long as nothing differs, it then resumes each of the two setups from the other's checkpoint.
    """
    trial = on_layout.run(folder / "other")
    verdict.layout = f"{trial.layout}: {trial.batch_split}"
    verdict.findings = _run_in_processes(1, comparison.compare, reference, trial)
    resumes = [
        (Aspect.RESUME_ON_LAYOUT, reference, on_layout),
        (Aspect.RESUME_IN_ONE_PROCESS, trial, one_process),
    ]
    for aspect, source, setup in resumes:
        if not all(finding.is_same for finding in verdict.findings):
            break
        copy_checkpoint(source, folder / aspect)
        resumed = setup.run(folder / aspect)
        finding = _run_in_processes(1, comparison.compare_resumed, aspect, reference, resumed)
        verdict.findings.append(finding)
    if not all(finding.is_same for finding in verdict.findings):
        verdict.diagnosis = diagnose(reference, trial, verdict.findings)


def _run_in_processes(ranks: int, function: Callable[..., Result], *args: object) -> Result:
    """Calls a function in `ranks` new processes, and returns the first rank's result.

    A `LayoutMismatch` is raised here as it is. Any other error becomes a `RankFailed`.
    """
    sys.stdout.flush()
    result = run_on_ranks(functools.partial(_call_in_rank, function, *args), ranks)[0]
    if isinstance(result, LayoutMismatch):
        raise result
    return result


def _call_in_rank(function: Callable[..., Result], *args: object) -> Result | LayoutMismatch:
    with reserve_stdout():  # What the user's code prints must not mix with the verdict.
        try:
            return function(*args)
        except LayoutMismatch as error:  # All ranks raise it together.
            return error
