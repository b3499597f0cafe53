"""The table of findings, which is saved after each check, and the archive of the checks' logs."""

import collections
import contextlib
import importlib.metadata
import itertools
import platform
import shutil
import tarfile
import time

import torch

from acceptance.gpu.findings import Finding
from acceptance.gpu.host import count_cores

_WIDEST_CELL = 200
_PENDING = Finding("", "unfinished", "it had not ended when this was written")


class Report:
    def __init__(self, out, name, checks, host, command, started):
        """Its files in `out` are named after `name` and the time."""
        self._checks = checks
        self._started = started
        self._findings = {}
        self._seconds = {}
        self._head = (
            f"# Oarlock on a GPU\n\n- Command: {command}\n"
            f"- Hardware: {count_cores()} cores, and {host.description}\n"
            f"- Versions: {_versions()}\n"
        )
        self.logs = _new_folder(out, f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")
        self.file = self.logs.with_suffix(".md")
        self.archive = self.logs.with_suffix(".tar.gz")
        self._save()

    @property
    def has_passed(self):
        return not any(finding.is_bad for _, finding in self._rows())

    def add(self, check, findings, seconds=None):
        self._findings[check] = findings
        self._seconds[check] = "" if seconds is None else f"{seconds:.0f}"
        self._save()
        verdicts = ", ".join(dict.fromkeys(finding.verdict for finding in findings))
        with contextlib.suppress(OSError):  # The terminal may have gone.
            print(
                f"[{len(self._findings)}/{len(self._checks)}] {check.name}: {verdicts}", flush=True
            )

    def close(self):
        """Replaces the folder of logs with its archive, and returns the report's text."""
        with tarfile.open(self.archive, "w:gz", compresslevel=6) as archive:
            archive.add(self.logs, self.logs.name)
        shutil.rmtree(self.logs, ignore_errors=True)
        return self._save()

    def _rows(self):
        for check in self._checks:
            for finding in self._findings.get(check, [_PENDING]):
                yield check, finding

    def _save(self):
        seconds = dict(self._seconds)  # Only a check's first row shows them.
        table = _table([(c.name, seconds.pop(c, ""), *finding) for c, finding in self._rows()])
        counts = collections.Counter(finding.verdict for _, finding in self._rows())
        totals = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
        text = f"{self._head}\n{table}\n\n{totals}, in {time.monotonic() - self._started:.0f} s.\n"
        if bad := dict.fromkeys(check.name for check, finding in self._rows() if finding.is_bad):
            text += f"\nNot passed: {', '.join(bad)}.\n"
        self.file.write_text(text)
        return text


def _new_folder(out, stem):
    """Makes a folder whose name no other report has, even one of the same second."""
    out.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        folder = out / (stem if number == 1 else f"{stem}-{number}")
        if not folder.with_suffix(".md").exists():
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                return folder


def _versions():
    found = [f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    for name in ("triton", "transformers", "oarlock"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{name} {importlib.metadata.version(name)}")
    return ", ".join(found)


def _table(rows):
    head = ("Check", "Seconds", "", "Verdict", "Detail")
    rows = [[cell[:_WIDEST_CELL].replace("|", "\\|") for cell in row] for row in (head, *rows)]
    widths = [min(50, max(3, *(len(row[n]) for row in rows))) for n in range(4)] + [6]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
