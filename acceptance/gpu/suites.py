"""The project's tests and benchmark, on the device."""

import json
import os

from acceptance.gpu.findings import Finding

# Those that compare runs with a plain loop or with each other, on the device that is named.
TESTS = (
    *("step", "optimizers", "randomness", "evaluation", "guard", "resume", "average"),
    *("batch_norm", "coupling", "companions", "lora", "tables", "compile", "start", "overlap"),
    *("tensor", "pipeline", "context_and_experts", "axes_together", "matrix"),
)


def tests(trial, name):
    environment = os.environ | {"OARLOCK_TEST_DEVICE": trial.kind}
    status = trial.python("pytest", "-q", "-rfEs", f"tests/test_{name}.py", environment=environment)
    summary = trial.last_words()
    if status == 0 and "passed" not in summary:
        yield Finding("", "skipped", summary)
    else:
        yield Finding.of("", status == 0, summary)


def benchmark(trial, workload):
    out = trial.log.with_suffix("")
    size = (
        ["--size", "tiny", "--rounds", 1, "--steps", 2] if trial.is_rehearsal else ["--size", "1b"]
    )
    # Libraries that wrap the hand-written loop are no faster than it, and need installing.
    only = ["--only", "Oarlock,tuned DDP,tuned bare loop"] if workload == "lm" else []
    options = *size, *only, "--device", trial.kind, "--out", out
    status = trial.python("benchmarks.speed", workload, *options)
    files = sorted(out.glob("*/results.json"))
    if not files:
        yield Finding("", "failed", trial.last_words())
        return
    results = json.loads(files[-1].read_text())["workloads"][workload]
    yield Finding.of("runs, with equal losses", status == 0, "; ".join(results["failures"]))
    for target in results["targets"]:
        if target["values"]:
            verdicts = {} if trial.is_rehearsal else {"met": "passed", "missed": "missed"}
            detail = ", for ".join(filter(None, [target["shown"], target["target"]]))
            yield Finding(target["title"], verdicts.get(target["verdict"], "noted"), detail)
