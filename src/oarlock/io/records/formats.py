"""Decides each file's format and compression, from its name and from the files beside it."""

import re
from pathlib import Path
from typing import Literal, NamedTuple

from oarlock.errors import InputError

Format = Literal["text", "json", "csv", "parquet", "arrow", "tokens"]

RECORD_FORMATS = ("json", "csv", "parquet", "arrow")
"""The formats whose files hold records with named fields."""

TEXT_FORMATS = ("text", "json", "csv")
"""The formats that are stored as text, and so have a character encoding."""

_FORMAT_OF_SUFFIX: dict[str, Format] = {
    ".txt": "text",
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".bin", ".npy"), "tokens"),
}
_COMPRESSION_OF_SUFFIX = {
    **dict.fromkeys((".gz", ".gzip"), "gzip"),
    **dict.fromkeys((".zst", ".zstd"), "zstd"),
    ".bz2": "bz2",
    ".xz": "xz",
}
_PROSE_SUFFIXES = ("", ".md", ".rst", ".text", ".raw", ".tokens")
_BINARY_SUFFIXES = (
    *(".bmp", ".gif", ".ico", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"),
    *(".flac", ".mov", ".mp3", ".mp4", ".ogg", ".wav", ".otf", ".ttf", ".woff", ".woff2"),
    *(".dll", ".dylib", ".o", ".pyc", ".so", ".idx"),
)


class DataFile(NamedTuple):
    """A file, and how to read it.

    Attributes:
        path: Where the file is.
        format: The format that it is read in.
        is_loose: Whether it is taken for plain text only because it lay in a folder or matched a
            glob. If such a file cannot be decoded, the error says how to leave it out.
        encoding: The character encoding that the user has named, if any.
    """

    path: Path
    format: Format
    is_loose: bool = False
    encoding: str | None = None


def compression_of(path: Path) -> str | None:
    """Returns the compression that a file's suffix names, such as "gzip", or None."""
    return _COMPRESSION_OF_SUFFIX.get(path.suffix.lower())


def uncompressed_name(path: Path) -> str:
    """Returns a file's name in lower case, without a suffix for compression."""
    name = path.stem if compression_of(path) else path.name
    # Notepad adds a .txt of its own, as in data.csv.txt.
    return re.sub(r"(\.(jsonl|json|csv|tsv))\.txt$", r"\1", name.lower())


def _suffix(path: Path) -> str:
    return Path(uncompressed_name(path)).suffix


def format_of(path: Path) -> Format:
    """Returns the format that a file's suffix names, or "text" if the suffix is unknown."""
    return _FORMAT_OF_SUFFIX.get(_suffix(path), "text")


def has_known_suffix(path: Path) -> bool:
    """Returns whether a file's suffix names one of the formats."""
    return _suffix(path) in _FORMAT_OF_SUFFIX


def may_be_code(path: Path) -> bool:
    """Returns whether a file's suffix names neither a data format nor a kind of prose."""
    return not has_known_suffix(path) and _suffix(path) not in _PROSE_SUFFIXES


def has_no_text(path: Path) -> bool:
    """Returns whether a file's suffix is that of media, a font, compiled code or an `.idx`."""
    return _suffix(path) in _BINARY_SUFFIXES


def _total_size(paths: list[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def assign_formats(
    paths: list[Path], format: Format | None, encoding: str | None
) -> list[DataFile]:
    """Gives every file the `format` that the user has named, or else the format of its suffix.

    In a folder of source code, JSON and CSV files such as `package.json` are read as plain text.
    The paths count as source code if any of them `may_be_code`, and files of records make up at
    most half of their bytes.
    """
    if format is not None:
        return [DataFile(path, format, encoding=encoding) for path in paths]
    token_files = [path for path in paths if format_of(path) == "tokens"]
    others = [path for path in paths if format_of(path) != "tokens"]
    if token_files and others:
        first = token_files[0]
        raise InputError(
            f"{first} is named as token ids, and {others[0]} is not. One path cannot have both. "
            f"Choose with a glob, such as '{first.parent}/*{first.suffix}'."
        )
    record_files = [path for path in paths if format_of(path) in RECORD_FORMATS]
    is_code = any(map(may_be_code, paths)) and 2 * _total_size(record_files) <= _total_size(paths)
    files = []
    for path in paths:
        is_part_of_code = is_code and path.suffix.lower() in (".json", ".csv", ".tsv")
        if format_of(path) == "text" or is_part_of_code:
            files.append(DataFile(path, "text", is_loose=True, encoding=encoding))
        else:
            files.append(DataFile(path, format_of(path), encoding=encoding))
    return files
