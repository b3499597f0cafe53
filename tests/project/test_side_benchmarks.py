"""The benchmarks of `make benchmark` still run. Nothing here depends on a time."""

import subprocess
import sys

import pytest
from support.manual import ROOT


@pytest.mark.long
@pytest.mark.parametrize(
    ("command", "last_line"),
    [
        ("bst --length 32 --precision fp32", "At twice the length:"),
        ("checkpoint --rounds 3", "Exporting"),
        ("graph --steps 2 --only embedding", "Speed:"),
        ("prepare --megabytes 1 --byte-sizes 1 --subword-sizes 1", "To the end of the first"),
        ("readers", "10 MB"),
        ("report --steps 1000", "Against json.loads"),
        ("restarts --period 20 --kills 1", "The step timeout"),
        ("trackers --steps 1 --precision fp32 compile=false", "Trackers' CPU time:"),
    ],
)
def test_a_benchmark_runs_to_its_last_figure(command, last_line):
    name, *arguments = command.split()
    done = subprocess.run(
        [sys.executable, "-m", f"benchmarks.{name}", "--rounds", "1", *arguments],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1].startswith(last_line)
