"""Where each start of a run came from. The user's source and diff stay out of the page."""

import json
import re
from pathlib import Path
from typing import Any

from oarlock.errors import InputError, listing
from oarlock.report.comparison import compare
from oarlock.report.runs import RecordedRun
from oarlock.report.words import number, shortened, without_secrets
from oarlock.settings.reading.syntax import read_settings_file

_MOST_STARTS = 10
_MOST_CHARACTERS = 20_000
_MOST_DIFF_READ = 5_000_000
_TEXTS = {"packages.txt": "All packages", "environment.txt": "PyTorch's environment report"}
_NAMED_PACKAGE = re.compile(r"^(oarlock|torch|transformers)==(\S+)", re.MULTILINE)


def read_origins(run: RecordedRun, share: float) -> list[dict[str, Any]]:
    """The first start and the latest ones. The long texts are those of the first and the last."""
    starts = sorted(path.parent for path in run.folder.path.glob("origin/*/origin.json"))
    latest = range(len(starts))[-max(1, int(_MOST_STARTS * share) - 1) :]
    found = []
    for place in sorted({0, *latest}) if starts else ():
        start = starts[place]
        try:
            noted = dict(json.loads(_text(start / "origin.json")))
        except (ValueError, TypeError, RecursionError):
            run.notes.append(f"origin/{start.name}/origin.json is damaged.")
            continue
        facts = _facts(start, noted)
        if place:
            facts["New settings"] = _changed_settings(starts[place - 1], start)
        is_an_end = start in (starts[0], starts[-1])
        texts = {title: _text(start / name) for name, title in _TEXTS.items() if is_an_end}
        step = f", at step {number(noted['step'])}" if "step" in noted else ""
        found.append(
            {
                "title": f"start {place + 1} of {len(starts)}{step}",
                "facts": _shown(facts, 2000),
                "texts": _shown(texts, int(_MOST_CHARACTERS * share)),
            }
        )
    return found


def _facts(start: Path, noted: dict[str, Any]) -> dict[str, Any]:
    facts = {name.title(): noted.get(name) for name in ("command", "directory", "host", "time")}
    if isinstance(git := noted.get("git"), dict):
        facts["Commit"] = f"{git.get('commit')} on {git.get('branch')}"
        diff = _text(start / "changes.diff", _MOST_DIFF_READ)
        files = re.findall(r'^diff --git .* "?b/(.*?)"?$', diff, re.MULTILINE)
        facts["Uncommitted"] = f"changes in {listing(files, most=12)}" if files else None
    elif "git" in noted:
        facts["Commit"] = "none"
    versions = [("python", noted["python"])] if "python" in noted else []
    versions += _NAMED_PACKAGE.findall(_text(start / "packages.txt"))
    return facts | {"Versions": ", ".join(f"{name} {version}" for name, version in versions)}


def _changed_settings(*starts: Path) -> str:
    try:
        rows = compare([read_settings_file(start / "settings.yaml") for start in starts])["differ"]
    except InputError:
        return ""
    return "\n".join(f"{key}: {' → '.join(v or 'not set' for v in values)}" for key, values in rows)


def _text(path: Path, most: int = 10 * _MOST_CHARACTERS) -> str:
    """A run that has just started has not written them all."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(most)
    except OSError:
        return ""


def _shown(values: dict[str, Any], most: int) -> dict[str, str]:
    return {n: shortened(without_secrets(str(value)), most) for n, value in values.items() if value}
