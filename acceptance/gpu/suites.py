"""The project's tests and benchmark, on the device."""

import json
import os
import re
import statistics

import pytest

from acceptance.gpu.findings import Finding
from acceptance.gpu.host import ROOT

# Those that compare runs with a plain loop or with each other, on the device that is named.
TESTS = (
    *("compile", "matrix", "resume", "step", "optimizers", "randomness", "evaluation", "guard"),
    *("average", "batch_norm", "coupling", "companions", "lora", "tables", "start", "overlap"),
    *("tensor", "pipeline", "context_and_experts", "axes_together"),
)
_SECONDS_BEFORE_STACKS = 120


def test_files():
    """Returns every file of tests/gpu and those of `TESTS`, each under its name."""
    on_gpu = sorted(ROOT.glob("tests/gpu/test_*.py"))
    files = {f"gpu/{file.stem.removeprefix('test_')}": file for file in on_gpu}
    others = {file.stem: file for file in ROOT.glob("tests/*/test_*.py") if file not in on_gpu}
    return files | {name: others[f"test_{name}"] for name in TESTS}


def tests(trial, file, workers):
    os.environ["OARLOCK_TEST_DEVICE"] = trial.host.target
    # A host may have plugins that take seconds to import.
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    # Without this, the summary cuts each error to the width of a terminal.
    os.environ["COLUMNS"] = "300"
    options = ["-p", "no:cacheprovider", "-p", "acceptance.gpu.optional_libraries"]
    if workers > 1:
        options += ["-p", "xdist.plugin", "-n", workers, "--dist", "worksteal"]
    # The log names a test that hangs, and has the output of all, where a compile may fall back.
    options += ["-v", "-rfEsP", "--color=no", "--durations=5"]
    options += ["-o", f"faulthandler_timeout={_SECONDS_BEFORE_STACKS}"]
    status = trial.python("pytest", *options, file)
    lines = trial.log_lines()
    summaries = [line.strip("= ") for line in lines if re.match(r"=+ .* in [\d.]+s", line)]
    summary = (summaries or lines)[-1]
    has_no_failure = status in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
    if has_no_failure and "skipped" in summary and "passed" not in summary:
        yield Finding("", "skipped", summary)
    else:
        yield Finding.of("", status == pytest.ExitCode.OK, summary)
    for line in lines:
        if failure := re.match(r"(?:FAILED|ERROR) \S+?\.py(?:::)?(.*?)(?: - (.*))?$", line):
            yield Finding(failure[1], "failed", failure[2] or "")


def benchmark(trial, workload, size, contenders):
    host = trial.host
    tiny = ["--size", "tiny", "--steps", 4, "--ranks", 1]
    sizes = tiny if host.is_rehearsal else ["--size", size]
    options = ["--rounds", 1, "--only", contenders, "--device", host.kind, "--out", trial.folder]
    status = trial.python("benchmarks.speed", workload, *sizes, *options)
    files = list(trial.folder.glob("*/results.json"))
    if not files:
        yield Finding("", "failed", trial.log_lines()[-1])
        return
    results = json.loads(files[0].read_text())["workloads"][workload]
    title = "runs, with equal losses" if len(results["contenders"]) > 1 else "runs"
    yield Finding.of(title, status == 0, "; ".join(results["failures"]))
    if "Oarlock" in results["contenders"]:
        for figures in results["contenders"]["Oarlock"]["rounds"]:
            yield _judged_losses(figures["losses"])
    verdicts = {} if host.is_rehearsal else {"met": "passed", "missed": "missed"}
    for target in results["targets"]:
        if target["values"]:
            detail = ", for ".join(filter(None, [target["shown"], target["target"]]))
            yield Finding(target["title"], verdicts.get(target["verdict"], "noted"), detail)


def _judged_losses(losses):
    """Fails unless the model has learnt, without which its speed means nothing."""
    half = len(losses) // 2
    first = statistics.fmean(losses[:half])
    second = statistics.fmean(losses[half:])
    return Finding.of(
        "the loss falls", second < first, f"from a mean of {first:.2f} to {second:.2f}"
    )
