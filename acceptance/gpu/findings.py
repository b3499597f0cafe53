"""What a check is, what it is given, and what it finds."""

import math
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from acceptance.gpu.host import ROOT, Host

# The most by which a result may differ from that in fp64, as a share of its norm.
TOLERANCE = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 5e-2}


@dataclass(frozen=True)
class Trial:
    """What a check is given."""

    host: Host
    overrides: list[str]
    folder: Path
    """What the check leaves here goes into the archive of logs."""

    @property
    def log(self):
        """The file that has the output of all the check's processes."""
        return self.folder / "output.log"

    def python(self, *words):
        """Runs a module, and returns its exit status."""
        return subprocess.call([sys.executable, "-m", *map(str, words)], cwd=ROOT)

    def log_lines(self):
        return self.log.read_text(errors="replace").strip().splitlines() or ["no output"]


class Finding(NamedTuple):
    title: str
    verdict: Literal["passed", "failed", "missed", "unfinished", "skipped", "noted"]
    detail: str = ""

    @classmethod
    def of(cls, title, holds, detail=""):
        return cls(title, "passed" if holds else "failed", detail)

    @classmethod
    def within(cls, title, value, limit):
        return cls.of(title, value <= limit, f"differ by {value:.1e}, for a limit of {limit:.0e}")

    @property
    def is_bad(self):
        return self.verdict in ("failed", "missed", "unfinished")


@dataclass(frozen=True)
class Check:
    name: str
    findings: Callable[[Trial], Iterator[Finding]]
    needs: int = 1
    """On a host with fewer devices than this, it is skipped."""
    devices: int = 1
    """How many it is given. It may have to share a single one, but has several to itself."""
    processes: int = 1
    """How many it keeps busy at a time."""
    is_timed: bool = False
    """Whether it measures speed, so that no other check may run beside it."""

    @property
    def folder_name(self):
        return re.sub(r"\W+", "-", self.name)


def difference(found, expected):
    """As a share of the expected tensor's norm. It is infinite for a NaN."""
    share = ((found.cpu().double() - expected).norm() / expected.norm()).item()
    return share if math.isfinite(share) else math.inf
