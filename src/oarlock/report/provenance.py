"""The settings of runs, side by side.

Where each start of a run came from. The user's source and diff stay out of the page.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from oarlock.errors import InputError, join_names
from oarlock.report.formatting import hide_secrets, number, shortened
from oarlock.report.runs import RecordedRun
from oarlock.settings import Settings, to_data
from oarlock.settings.reading.formats import read_settings_file
from oarlock.settings.schema.base import Section

Row = tuple[str, list[str | None]]


def compare_settings(settings: Sequence[Mapping[str, Any]]) -> dict[str, list[Row]]:
    """Keys that `differ`, with each run's value. The rest, as `chosen` or left at a `default`."""
    defaults = dict(_flat(_defaults(Settings)))
    flats = [dict(_flat(one)) for one in settings]
    # The keys of a section stay together, whichever run has them.
    keys = list(dict.fromkeys(key for flat in flats for key in flat))
    sections = list(dict.fromkeys(key.partition(".")[0] for key in keys))
    table: dict[str, list[Row]] = {"differ": [], "chosen": [], "default": []}
    for key in sorted(keys, key=lambda key: sections.index(key.partition(".")[0])):
        # A run whose settings are lost differs in nothing.
        known = [flat.get(key) for flat in flats if flat]
        if any(repr(value) != repr(known[0]) and value != known[0] for value in known):
            table["differ"].append((key, [_spelt(key, flat.get(key)) for flat in flats]))
        else:
            kind = "default" if defaults.get(key) == known[0] else "chosen"
            table[kind].append((key, [_spelt(key, known[0])]))
    return table


def _defaults(section: type[Section]) -> dict[str, Any]:
    found = {}
    for name, field in section.model_fields.items():
        if not field.is_required():
            found[name] = to_data(field.default)
        elif isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            found[name] = _defaults(field.annotation)
    return found


def _flat(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """What is null or empty is not set."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _flat(item, f"{key}.{name}" if key else str(name))
    elif value is not None and value != []:
        yield key, value


def _spelt(key: str, value: Any) -> str | None:
    if value is None:
        return None
    if isinstance(value, str):
        return shortened(hide_secrets(value, key), 500) or '""'
    return shortened(hide_secrets(json.dumps(value, ensure_ascii=False, default=str)), 500)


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
        facts["Uncommitted"] = f"changes in {join_names(files, most=12)}" if files else None
    elif "git" in noted:
        facts["Commit"] = "none"
    versions = [("python", noted["python"])] if "python" in noted else []
    versions += _NAMED_PACKAGE.findall(_text(start / "packages.txt"))
    return facts | {"Versions": ", ".join(f"{name} {version}" for name, version in versions)}


def _changed_settings(*starts: Path) -> str:
    try:
        rows = compare_settings([read_settings_file(start / "settings.yaml") for start in starts])[
            "differ"
        ]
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
    return {n: shortened(hide_secrets(str(value)), most) for n, value in values.items() if value}
