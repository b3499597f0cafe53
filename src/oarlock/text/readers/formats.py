"""Which format each file is read in, by its name and by those beside it."""

import re
from pathlib import Path
from typing import Literal, NamedTuple

Format = Literal["text", "json", "csv", "parquet", "arrow", "tokens"]
RECORDS = ("json", "csv", "parquet", "arrow")

_FORMATS: dict[str, Format] = {
    ".txt": "text",
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".bin", ".npy"), "tokens"),
}
_COMPRESSION = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")


class File(NamedTuple):
    path: Path
    format: Format
    may_be_binary: bool = False
    """It only lay in a folder, and is left out if it is not text."""


def _suffix(path: Path) -> str:
    # Notepad adds its own to any name.
    name = re.sub(r"(\.(jsonl|json|csv|tsv))\.txt$", r"\1", _COMPRESSION.sub("", path.name.lower()))
    return Path(name).suffix


def format_of(path: Path) -> Format:
    return _FORMATS.get(_suffix(path), "text")


def has_known_suffix(path: Path) -> bool:
    return _suffix(path) in _FORMATS


def size_of(paths: list[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def with_formats(paths: list[Path], format: Format | None) -> list[File]:
    """What most of the bytes are decides: token ids, records, or loose text such as source code."""
    paths = [path for path in paths if path.suffix != ".idx"] or paths
    if format is not None:
        return [File(path, format) for path in paths]
    tokens = [path for path in paths if format_of(path) == "tokens"]
    if 4 * size_of(tokens) > size_of(paths):
        return [File(path, "tokens") for path in tokens]
    if 2 * size_of([path for path in paths if format_of(path) in RECORDS]) > size_of(paths):
        kept = [p for p in paths if format_of(p) in RECORDS or _suffix(p) in (".txt", ".md")]
        return [File(path, format_of(path), format_of(path) == "text") for path in kept]
    is_loose = not all(map(has_known_suffix, paths))

    def typed(path: Path) -> File:
        # A package.json among source files is text like the rest.
        is_like_the_rest = is_loose and path.suffix.lower() in (".json", ".csv", ".tsv")
        if format_of(path) in RECORDS and not is_like_the_rest:
            return File(path, format_of(path))
        return File(path, "text", may_be_binary=True)

    return list(map(typed, paths))
