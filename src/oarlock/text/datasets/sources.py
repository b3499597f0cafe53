"""Turns a dataset's `path` and related settings into sources, each with its name and its files.

`path` is one location or a list of them. With a list, each of the other settings has one value for
all paths, or is itself a list with an entry for each path.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import oarlock
from oarlock.io.records.formats import DataFile, Format
from oarlock.io.records.splits import check_no_duplicates, find_files

# A location may be a `str`, because `Path` would collapse the `://` in an address.
Location = str | Path


@dataclass(frozen=True)
class TextSource:
    """The files of one path, and how to find the documents in them.

    Attributes:
        name: What the log and the metrics call this source.
        train: The files to train on.
        validation: The files to validate on, if there are any.
        field: The field of a record that holds its text, if the user has named one.
        separator: The text between the documents of a plain text file, if the user has named one.
    """

    name: str
    train: list[DataFile]
    validation: list[DataFile]
    field: str | None = None
    separator: str | None = None


def per_path(key: str, value: Any, count: int) -> list[Any]:
    """Returns the setting `key` for each of `count` paths, from one value or from a list."""
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise oarlock.InputError(f"{key} has {len(value)} entries, but path has {count}.")
    return list(value)


def find_sources(path: Location | Sequence[Location], **settings: Any) -> list[TextSource]:
    """Returns a source for each path, and checks that no held-out file is also trained on.

    The `settings` are `names` and the arguments of `_find_source`. Each is one value or a list.
    """
    paths = [path] if isinstance(path, Location) else list(path)
    if not paths:
        raise oarlock.InputError("path is an empty list.")
    expanded = {key: per_path(key, value, len(paths)) for key, value in settings.items()}
    names = _distinct_names(paths, expanded.pop("names"))
    sources = []
    for index, (name, location) in enumerate(zip(names, paths, strict=True)):
        arguments = {key: values[index] for key, values in expanded.items()}
        sources.append(_find_source(name, location, **arguments))
    if len(paths) > 1 and isinstance(settings.get("validation"), Location):
        raise oarlock.InputError(
            "validation would be scored once for each path. Give a list with an entry for each, "
            "and null where held_out is to apply."
        )
    train = [file.path for source in sources for file in source.train]
    validation = [file.path for source in sources for file in source.validation]
    check_no_duplicates(train, validation)
    return sources


def _find_source(
    name: str,
    path: Location,
    validation: Location | None,
    format: Format | None,
    subset: str | None,
    encoding: str | None,
    field: str | None = None,
    separator: str | None = None,
) -> TextSource:
    files = find_files(path, format, subset, encoding=encoding, validation=validation)
    if separator is not None:  # In a shell, a line break is typed as a backslash and an n.
        separator = separator.replace("\\n", "\n").replace("\\t", "\t")
    return TextSource(name, files.train, files.validation, field, separator)


def _distinct_names(paths: list[Location], given: list[str | None]) -> list[str]:
    """Returns a different name for each path. `given` has the user's name for each, or None.

    `en/wiki.txt` is called `wiki`, or `en/wiki` if there is also a `de/wiki.txt`. If two levels of
    folders do not tell the paths apart, the names are numbered, as in `wiki-1` and `wiki-2`.
    """
    named_parts = list(zip(given, map(_name_parts, paths), strict=True))
    for depth in (1, 2, 3):
        names = [name or "/".join(parts[-depth:]) for name, parts in named_parts]
        if len(set(names)) == len(names):
            return names
    names = [name or "".join(parts[-1:]) for name, parts in named_parts]
    return [f"{name}-{number}" for number, name in enumerate(names, 1)]


def _name_parts(path: Location) -> list[str]:
    """Returns a path's folders and then its stem, without glob patterns or an `@revision`."""
    parts = [folder for folder in Path(path).parts[:-1] if not re.search(r"[*?[]", folder)]
    stem = re.split(r"[.@*?[]", Path(path).name)[0].rstrip("_-")
    return [*parts, stem] if stem else parts


def check_settings_apply(
    sources: list[TextSource], settings: Mapping[str, tuple[object, Sequence[str]]]
) -> None:
    """Raises if a setting is given that would have no effect on any of the files.

    `settings` maps each key to its value, and to the formats on which it has an effect.
    """
    present = {file.format for source in sources for file in source.train + source.validation}
    for key, (value, formats) in settings.items():
        if value is not None and present.isdisjoint(formats):
            raise oarlock.InputError(
                f"{key} has no effect: it is for {' or '.join(formats)} files, and these are read "
                f"as {' and '.join(sorted(present))}. data.train.format changes that."
            )
