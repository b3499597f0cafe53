"""The files that a path, a folder, a glob or a data set's name stands for, by split."""

import glob
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import oarlock
from oarlock.text.readers import hub

log = logging.getLogger(__name__)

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
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|citation)(\..*)?|(dataset_(infos?|dict)|state)\.json|cache-\w+\.arrow"
)
_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
    "test": "test",
}


class File(NamedTuple):
    path: Path
    format: Format
    may_be_binary: bool = False
    """It only lay in a folder, and is left out if it is not text."""


class Splits(NamedTuple):
    train: list[File]
    validation: list[File]


def _suffix(path: Path) -> str:
    # Notepad adds its own to any name.
    name = re.sub(r"(\.(jsonl|json|csv|tsv))\.txt$", r"\1", _COMPRESSION.sub("", path.name.lower()))
    return Path(name).suffix


def format_of(path: Path) -> Format:
    return _FORMATS.get(_suffix(path), "text")


def find_files(
    source: str | os.PathLike[str], format: Format | None = None, subset: str | None = None
) -> Splits:
    """Names such as `train` and `val` give the splits. `test` stands in for a missing `val`."""
    name = os.fspath(source)
    if name.startswith(hub.PREFIX):
        address = hub.Address.parse(name)
        if address.files is None:
            return _from_hub(name, hub.arrow_files(address, subset))
        name = hub.download_files(address)
    if subset is not None:
        raise oarlock.InputError(f"subset applies to a data set on the hub, and not to {source}.")
    path = Path(name)
    # Megatron's files are known by what comes before their suffixes.
    for file in (Path(re.sub(r"\.idx$", ".bin", name)), Path(f"{name}.bin")):
        if file.is_file() and not path.is_dir():
            return Splits([File(file, format or format_of(file))], [])
    matches = [name] if path.is_dir() else glob.glob(name, recursive=True)  # noqa: PTH207
    if not matches:
        raise oarlock.InputError(
            f"There is no file or folder {source}. A data set on the Hugging Face hub is written "
            f"{hub.PREFIX}owner/name."
        )
    paths = sorted({file for match in matches for file in files_in(Path(match))})
    if not paths:
        raise oarlock.InputError(f"{source} holds no files.")
    root = Path(os.path.commonpath([file.parent for file in paths]))
    splits = _by_split(paths, root, format)
    used = {file.path for files in splits for file in files}
    if unused := [file for file in paths if file not in used and file.suffix != ".idx"]:
        _report([str(file.relative_to(root)) for file in unused], source)
    return splits


def _report(unused: list[str], source: object) -> None:
    more = f" and {len(unused) - 5} more" if len(unused) > 5 else ""
    is_data = not all(_ABOUT_THE_DATA.fullmatch(Path(name).name.lower()) for name in unused)
    log.log(
        logging.WARNING if is_data else logging.INFO,
        "Left out of %s: %s%s",
        source,
        ", ".join(unused[:5]),
        more,
    )


def files_in(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    seen = {path.resolve()}
    for folder, inner, names in os.walk(path, onerror=_refuse_unreadable, followlinks=True):
        places = {Path(folder, name).resolve(): name for name in sorted(inner) if _is_shown(name)}
        inner[:] = [name for place, name in places.items() if place not in seen]
        seen.update(places)
        files = (Path(folder, name) for name in names if _is_shown(name))
        yield from filter(Path.is_file, files)


def _refuse_unreadable(error: OSError) -> None:
    if not isinstance(error, NotADirectoryError):
        raise oarlock.InputError(f"Cannot read {error.filename}: {error.strerror}.")


def _is_shown(name: str) -> bool:
    return not name.startswith((".", "__MACOSX", "~$"))


def split_of(name: str) -> str | None:
    found = {_SPLIT_OF_WORD.get(word) for word in re.findall("[a-z]+", name.lower())} - {None}
    return found.pop() if len(found) == 1 else None


def warn_of_held_out(train: list[File]) -> None:
    """For files that are all trained on, because their names made no whole set of splits."""
    names = {f"{file.path.parent.name}/{file.path.name}": file.path for file in train}
    in_one_folder = len({path.parent for path in names.values()}) == 1
    splits = {name: split_of(path.name if in_one_folder else name) for name, path in names.items()}
    held = [name for name, split in splits.items() if split in ("validation", "test")]
    if 0 < len(held) < len(train):
        log.warning(
            "Files that are named as if held out are trained on: %d, such as %s. To hold some out, "
            "name them in data.train.validation.",
            *(len(held), held[0]),
        )


def _size(paths: list[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def _by_split(paths: list[Path], root: Path, format: Format | None) -> Splits:
    data = [p for p in paths if not _ABOUT_THE_DATA.fullmatch(p.name.lower())]
    splits = {p: split_of(str(p.parent.relative_to(root))) or split_of(p.name) for p in data}
    # Source code has its train.py and its tests too, but other files beside them.
    is_all_named = all(splits.values())
    known = [p for p in data if is_all_named or format or _suffix(p) in _FORMATS]
    train, validation, test, unnamed = (
        [p for p in known if splits[p] == split] for split in ("train", "validation", "test", None)
    )
    if not train and all(format_of(path) != "text" for path in validation + test + unnamed):
        train = unnamed
    # Among many other files, such names are chance.
    if train and validation + test and 4 * _size(train + validation + test) > _size(data):
        return Splits(_typed(train, format), _typed(validation or test, format))
    is_prose = format is None and all(format_of(path) == "text" for path in data)
    return Splits(_typed(paths if is_prose or not data else data, format), [])


def _typed(paths: list[Path], format: Format | None) -> list[File]:
    """What most of the bytes are decides: token ids, records, or loose text such as source code."""
    paths = [path for path in paths if path.suffix != ".idx"] or paths
    if format is not None:
        return [File(path, format) for path in paths]
    tokens = [path for path in paths if format_of(path) == "tokens"]
    if 4 * _size(tokens) > _size(paths):
        return [File(path, "tokens") for path in tokens]
    if 2 * _size([path for path in paths if format_of(path) in RECORDS]) > _size(paths):
        kept = [p for p in paths if format_of(p) in RECORDS or _suffix(p) in (".txt", ".md")]
        return [File(path, format_of(path), format_of(path) == "text") for path in kept]
    is_loose = any(_suffix(path) not in _FORMATS for path in paths)

    def typed(path: Path) -> File:
        # A package.json among source files is text like the rest.
        is_like_the_rest = is_loose and path.suffix.lower() in (".json", ".csv", ".tsv")
        if format_of(path) in RECORDS and not is_like_the_rest:
            return File(path, format_of(path))
        return File(path, "text", may_be_binary=True)

    return list(map(typed, paths))


def _from_hub(name: str, files: dict[str, list[Path]]) -> Splits:
    def first(*kinds: str) -> str | None:
        names = sorted(files, key=lambda split: split not in _SPLIT_OF_WORD)
        return next((n for kind in kinds for n in names if split_of(n) == kind), None)

    train = next(iter(files)) if len(files) == 1 else first("train")
    if train is None:
        raise oarlock.InputError(
            f"{name} has no train split, but {', '.join(files)}. Name its files, as in "
            f"{name}/data/*.parquet."
        )
    chosen = train, first("validation", "test") if len(files) > 1 else None
    if unused := [split for split in files if split not in chosen]:
        _report(unused, name)
    return Splits(*([File(path, "arrow") for path in files.get(n or "", [])] for n in chosen))
