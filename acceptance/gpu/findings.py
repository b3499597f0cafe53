"""What a check is given, and what it finds."""

import math
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

# The most by which a result may differ from that in fp64, as a share of its norm.
TOLERANCE = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 5e-2}
ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Trial:
    kind: str
    """Of device."""
    devices: int
    overrides: list[str]
    log: Path

    @property
    def is_rehearsal(self):
        return self.kind == "cpu"

    def python(self, *words, environment=None):
        """Runs a module, with its output in the log, and returns its exit status."""
        with open(self.log, "a") as log:
            command = [sys.executable, "-m", *map(str, words)]
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            return subprocess.call(command, cwd=ROOT, env=environment, **streams)

    def last_words(self):
        return (self.log.read_text(errors="replace").strip() or "no output").splitlines()[-1]


class Finding(NamedTuple):
    title: str
    verdict: Literal["passed", "failed", "missed", "skipped", "noted"]
    detail: str = ""

    @classmethod
    def of(cls, title, holds, detail=""):
        return cls(title, "passed" if holds else "failed", detail)

    @classmethod
    def within(cls, title, value, limit):
        return cls.of(title, value <= limit, f"differ by {value:.1e}, for a limit of {limit:.0e}")


def difference(found, expected):
    """As a share of the expected tensor's norm. It is infinite for a NaN."""
    share = ((found.cpu().double() - expected).norm() / expected.norm()).item()
    return share if math.isfinite(share) else math.inf
