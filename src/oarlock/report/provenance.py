"""Shows how runs were set up: their settings side by side, and the code and command they ran.

A *start* is one launch of a run, so a run that was resumed twice has three. Every start saves its
*origin*, which is its command, commit and packages, in a folder under `origin/`. The report shows
those facts, but it leaves out the user's source code and the content of their diff.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypedDict

from oarlock.errors import InputError, join_names
from oarlock.report.formatting import format_number, hide_secrets, truncate
from oarlock.report.runs import RecordedRun
from oarlock.settings import Settings, to_data
from oarlock.settings.reading.formats import read_settings_file
from oarlock.settings.schema.base import Section

ComparisonRow = tuple[str, list[str | None]]
"""A row of a table: a name, and its value in each run, or None where a run has none."""

_MAX_STARTS = 10
_MAX_CHARACTERS = 20_000
_MAX_DIFF_CHARACTERS = 5_000_000
_LONG_TEXT_TITLES = {
    "packages.txt": "All packages",
    "environment.txt": "PyTorch's environment report",
}
_MAIN_PACKAGE = re.compile(r"^(oarlock|torch|transformers)==(\S+)", re.MULTILINE)
_FILE_IN_DIFF = re.compile(r'^diff --git .* "?b/(.*?)"?$', re.MULTILINE)


class SettingsComparison(TypedDict):
    """The settings of some runs, by dotted key.

    Attributes:
        differ: The keys whose values differ, with each run's value.
        chosen: The keys for which all runs have one value that is not the default, with that value.
        default: The keys that all runs leave at the default, with that value.
    """

    differ: list[ComparisonRow]
    chosen: list[ComparisonRow]
    default: list[ComparisonRow]


class StartOrigin(TypedDict):
    """What the page shows about one start of a run.

    Attributes:
        title: A heading such as `start 2 of 3, at step 500`.
        facts: Short values by their headings, such as the command and the commit.
        texts: Long texts by their headings, such as the list of installed packages.
    """

    title: str
    facts: dict[str, str]
    texts: dict[str, str]


def compare_settings(settings: Sequence[Mapping[str, object]]) -> SettingsComparison:
    """Compares the settings of runs. Empty settings, which were unreadable, never differ."""
    defaults = dict(_flatten(_default_settings(Settings)))
    by_run = [dict(_flatten(run_settings)) for run_settings in settings]
    # The keys of a section stay together, whichever run has them.
    keys = list(dict.fromkeys(key for flat in by_run for key in flat))
    sections = list(dict.fromkeys(key.partition(".")[0] for key in keys))
    keys.sort(key=lambda key: sections.index(key.partition(".")[0]))

    comparison: SettingsComparison = {"differ": [], "chosen": [], "default": []}
    for key in keys:
        first, *others = [flat.get(key) for flat in by_run if flat]
        # Comparing the reprs too makes NaN equal to NaN.
        if any(value != first and repr(value) != repr(first) for value in others):
            values = [_format_setting(key, flat.get(key)) for flat in by_run]
            comparison["differ"].append((key, values))
        elif defaults.get(key) == first:
            comparison["default"].append((key, [_format_setting(key, first)]))
        else:
            comparison["chosen"].append((key, [_format_setting(key, first)]))
    return comparison


def _default_settings(section: type[Section]) -> dict[str, object]:
    """Returns the defaults of a section of the schema, as nested plain data."""
    defaults = {}
    for name, field in section.model_fields.items():
        if not field.is_required():
            defaults[name] = to_data(field.default)
        elif isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            defaults[name] = _default_settings(field.annotation)
    return defaults


def _flatten(value: object, key: str = "") -> Iterator[tuple[str, object]]:
    """Yields nested settings under dotted keys. A null or empty value counts as not set."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _flatten(item, f"{key}.{name}" if key else str(name))
    elif value is not None and value != []:
        yield key, value


def _format_setting(key: str, value: object) -> str | None:
    if value is None:
        return None
    if isinstance(value, str):
        return truncate(hide_secrets(value, key), 500) or '""'
    return truncate(hide_secrets(json.dumps(value, ensure_ascii=False, default=str)), 500)


def read_origins(run: RecordedRun, share: float) -> list[StartOrigin]:
    """Returns the origins of a run's first start and of its latest ones.

    Only the first and the last start get the long `texts`. `share` scales the number of starts and
    the length of the texts. It is below 1 when many runs have to fit on one page.
    """
    starts = sorted(path.parent for path in run.folder.path.glob("origin/*/origin.json"))
    if not starts:
        return []
    latest_count = max(1, int(_MAX_STARTS * share) - 1)
    latest = range(len(starts))[-latest_count:]
    origins = []
    for index in sorted({0, *latest}):
        start = starts[index]
        try:
            recorded = dict(json.loads(_read_text(start / "origin.json")))
        except (ValueError, TypeError, RecursionError):
            run.notes.append(f"origin/{start.name}/origin.json is damaged.")
            continue
        title = f"start {index + 1} of {len(starts)}"
        if "step" in recorded:
            title += f", at step {format_number(recorded['step'])}"
        facts = _origin_facts(start, recorded)
        if index > 0:
            facts["New settings"] = _describe_changed_settings(starts[index - 1], start)
        texts = {}
        if index in (0, len(starts) - 1):
            texts = {head: _read_text(start / name) for name, head in _LONG_TEXT_TITLES.items()}
        origins.append(
            StartOrigin(
                title=title,
                facts=_for_display(facts, 2000),
                texts=_for_display(texts, int(_MAX_CHARACTERS * share)),
            )
        )
    return origins


def _origin_facts(start: Path, recorded: Mapping[str, object]) -> dict[str, object]:
    """Returns the short facts of a start, from its folder and the content of its `origin.json`."""
    facts = {name.title(): recorded.get(name) for name in ("command", "directory", "host", "time")}
    git = recorded.get("git")
    if isinstance(git, dict):
        facts["Commit"] = f"{git.get('commit')} on {git.get('branch')}"
        files = _FILE_IN_DIFF.findall(_read_text(start / "changes.diff", _MAX_DIFF_CHARACTERS))
        if files:
            facts["Uncommitted"] = f"changes in {join_names(files, most=12)}"
    elif "git" in recorded:
        facts["Commit"] = "none"
    versions = [("python", recorded["python"])] if "python" in recorded else []
    versions += _MAIN_PACKAGE.findall(_read_text(start / "packages.txt"))
    facts["Versions"] = ", ".join(f"{name} {version}" for name, version in versions)
    return facts


def _describe_changed_settings(previous_start: Path, start: Path) -> str:
    """Returns a line such as `steps: 100 → 200` for each setting that changed between starts."""
    try:
        before = read_settings_file(previous_start / "settings.yaml")
        after = read_settings_file(start / "settings.yaml")
    except InputError:
        return ""
    changes = compare_settings([before, after])["differ"]
    return "\n".join(
        f"{key}: {old or 'not set'} → {new or 'not set'}" for key, (old, new) in changes
    )


def _read_text(path: Path, max_characters: int = 10 * _MAX_CHARACTERS) -> str:
    """Returns a file's first characters, or "" if it is missing, as it may be in a new run."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(max_characters)
    except OSError:
        return ""


def _for_display(values: Mapping[str, object], max_length: int) -> dict[str, str]:
    """Returns the values that are not empty as text, without secrets and cut to a length."""
    return {
        name: truncate(hide_secrets(str(value)), max_length)
        for name, value in values.items()
        if value
    }
