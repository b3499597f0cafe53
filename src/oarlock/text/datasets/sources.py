"""Where a dataset's text comes from: one path, or several that are mixed."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import oarlock
from oarlock.io.records.formats import DataFile, Format
from oarlock.io.records.splits import check_no_duplicates, find_files

# Text as well, because a Path would spoil an address that has `://` in it.
Location = str | Path


@dataclass(frozen=True)
class TextSource:
    name: str
    train: list[DataFile]
    validation: list[DataFile]
    field: str | None = None
    separator: str | None = None


def per_path(key: str, value: Any, count: int) -> list[Any]:
    """A setting that is given once for all paths, or as a list with an entry for each."""
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise oarlock.InputError(f"{key} has {len(value)} entries, but path has {count}.")
    return list(value)


def find_sources(path: Location | Sequence[Location], **settings: Any) -> list[TextSource]:
    """The `settings` are those of `_source`, each as `for_each` takes it."""
    paths = [path] if isinstance(path, Location) else list(path)
    if not paths:
        raise oarlock.InputError("path is an empty list.")
    columns = {key: per_path(key, value, len(paths)) for key, value in settings.items()}
    names = _distinct_names(paths, columns.pop("names"))
    sources = [
        _source(name, location, **{key: column[n] for key, column in columns.items()})
        for n, (name, location) in enumerate(zip(names, paths, strict=True))
    ]
    if len(paths) > 1 and isinstance(settings.get("validation"), Location):
        raise oarlock.InputError(
            "validation would be scored once for each path. Give a list with an entry for each, "
            "and null where held_out is to apply."
        )
    train = [file.path for source in sources for file in source.train]
    check_no_duplicates(train, [file.path for source in sources for file in source.validation])
    return sources


def _distinct_names(paths: list[Location], given: list[str | None]) -> list[str]:
    """The last part of each path up to its first dot, behind the folders that tell them apart."""
    parts = [[p for p in Path(path).parts[:-1] if not re.search(r"[*?[]", p)] for path in paths]
    for path, folders in zip(paths, parts, strict=True):
        folders += filter(None, [re.split(r"[.@*?[]", Path(path).name)[0].rstrip("_-")])
    for depth in (1, 2, 3):
        names = [name or "/".join(p[-depth:]) for name, p in zip(given, parts, strict=True)]
        if len(set(names)) == len(names):
            return names
    return [
        f"{name or ''.join(p[-1:])}-{n}"
        for n, (name, p) in enumerate(zip(given, parts, strict=True), 1)
    ]


def _source(
    name: str,
    path: Location,
    validation: Location | None,
    format: Format | None,
    subset: str | None,
    encoding: str | None,
    field: str | None = None,
    separator: str | None = None,
) -> TextSource:
    train, held = find_files(path, format, subset, encoding=encoding, validation=validation)
    if separator is not None:  # As it is typed in a shell.
        separator = separator.replace("\\n", "\n").replace("\\t", "\t")
    return TextSource(name, train, held, field, separator)


def check_settings_apply(
    sources: list[TextSource], settings: Mapping[str, tuple[Any, Sequence[str]]]
) -> None:
    """Each of the `settings` is a value, and the formats on which it has an effect."""
    present = {file.format for s in sources for file in s.train + s.validation}
    for key, (value, formats) in settings.items():
        if value is not None and present.isdisjoint(formats):
            raise oarlock.InputError(
                f"{key} has no effect: it is for {' or '.join(formats)} files, and these are read "
                f"as {' and '.join(sorted(present))}. data.train.format changes that."
            )
