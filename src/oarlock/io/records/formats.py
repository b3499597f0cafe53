"""Which format each file is read in, by its name and by those beside it."""

import re
from pathlib import Path
from typing import Literal, NamedTuple

import oarlock

Format = Literal["text", "json", "csv", "parquet", "arrow", "tokens"]
RECORD_FORMATS = ("json", "csv", "parquet", "arrow")
TEXT_FORMATS = ("text", "json", "csv")

_FORMATS: dict[str, Format] = {
    ".txt": "text",
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".bin", ".npy"), "tokens"),
}
_COMPRESSIONS = {
    **dict.fromkeys((".gz", ".gzip"), "gzip"),
    **dict.fromkeys((".zst", ".zstd"), "zstd"),
    ".bz2": "bz2",
    ".xz": "xz",
}
_PROSE = ("", ".md", ".rst", ".text", ".raw", ".tokens")
_WITHOUT_TEXT = (
    *(".bmp", ".gif", ".ico", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"),
    *(".flac", ".mov", ".mp3", ".mp4", ".ogg", ".wav", ".otf", ".ttf", ".woff", ".woff2"),
    *(".dll", ".dylib", ".o", ".pyc", ".so", ".idx"),
)


class DataFile(NamedTuple):
    path: Path
    format: Format
    is_loose: bool = False
    """It is taken for plain text only because it lay in a folder, or matched a glob."""
    encoding: str | None = None


def compression_of(path: Path) -> str | None:
    return _COMPRESSIONS.get(path.suffix.lower())


def uncompressed_name(path: Path) -> str:
    """Returns its name in lower case, without a suffix for compression."""
    name = (path.stem if compression_of(path) else path.name).lower()
    return re.sub(r"(\.(jsonl|json|csv|tsv))\.txt$", r"\1", name)  # Notepad adds its own.


def _suffix(path: Path) -> str:
    return Path(uncompressed_name(path)).suffix


def format_of(path: Path) -> Format:
    return _FORMATS.get(_suffix(path), "text")


def has_known_suffix(path: Path) -> bool:
    return _suffix(path) in _FORMATS


def may_be_code(path: Path) -> bool:
    return not has_known_suffix(path) and _suffix(path) not in _PROSE


def has_no_text(path: Path) -> bool:
    """Whether it is a picture, a sound, a font, compiled code or the index of a token file."""
    return _suffix(path) in _WITHOUT_TEXT


def _size_of(paths: list[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def assign_formats(
    paths: list[Path], format: Format | None, encoding: str | None
) -> list[DataFile]:
    """Gives every file its format. Among source code, a `package.json` is text like the rest."""
    if format is not None:
        return [DataFile(path, format, encoding=encoding) for path in paths]
    tokens = [path for path in paths if format_of(path) == "tokens"]
    if tokens and (other := next((path for path in paths if format_of(path) != "tokens"), None)):
        raise oarlock.InputError(
            f"{tokens[0]} is named as token ids, and {other} is not. One path cannot have both. "
            f"Choose with a glob, such as '{tokens[0].parent}/*{tokens[0].suffix}'."
        )
    records = [path for path in paths if format_of(path) in RECORD_FORMATS]
    is_code = any(map(may_be_code, paths)) and 2 * _size_of(records) <= _size_of(paths)

    def typed(path: Path) -> DataFile:
        is_like_the_rest = is_code and path.suffix.lower() in (".json", ".csv", ".tsv")
        if format_of(path) != "text" and not is_like_the_rest:
            return DataFile(path, format_of(path), encoding=encoding)
        return DataFile(path, "text", is_loose=True, encoding=encoding)

    return list(map(typed, paths))
