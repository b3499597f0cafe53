"""The files to train and to validate on, from a path, a folder, a glob or a data set's name."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import oarlock
from oarlock.text.readers import hub
from oarlock.text.readers.formats import (
    File,
    Format,
    format_of,
    has_known_suffix,
    size_of,
    with_formats,
)
from oarlock.text.readers.listing import files_at
from oarlock.text.readers.splits import SPLIT_OF_WORD, named_splits, report_unused, split_of


class Splits(NamedTuple):
    train: list[File]
    validation: list[File]


def find_files(
    source: str | os.PathLike[str], format: Format | None = None, subset: str | None = None
) -> Splits:
    """The data files that a path stands for, sorted into splits.

    Names such as `train` and `val` give the splits. `test` stands in for a missing `val`.
    """
    name = os.fspath(source)
    if name.startswith(hub.PREFIX):
        address = hub.Address.parse(name)
        if address.files is None:
            return _from_hub(name, hub.arrow_files(address, subset))
        name = hub.download_files(address)
    if subset is not None:
        raise oarlock.InputError(f"subset applies to a data set on the hub, and not to {source}.")
    # Megatron's files are known by what comes before their suffixes.
    for file in (Path(re.sub(r"\.idx$", ".bin", name)), Path(f"{name}.bin")):
        if os.path.isfile(file) and not os.path.isdir(name):  # noqa: PTH112, PTH113
            return Splits([File(file, format or format_of(file))], [])
    paths = files_at(name, f"A data set on the Hugging Face hub is written {hub.PREFIX}owner/name.")
    splits = Splits(*(with_formats(some, format) for some in _chosen(paths, format)))
    used = [file.path for files in splits for file in files]
    report_unused(source, [path for path in paths if path.suffix != ".idx"], used)
    return splits


def _chosen(paths: list[Path], format: Format | None) -> tuple[list[Path], list[Path]]:
    """Source code has its train.py and its tests too, so not every such name gives a split."""
    splits = named_splits(paths)
    data, is_all_named = list(splits), all(splits.values())
    known = [path for path in data if is_all_named or format or has_known_suffix(path)]
    train, validation, test, unnamed = (
        [p for p in known if splits[p] == split] for split in ("train", "validation", "test", None)
    )
    if not train and all(format_of(path) != "text" for path in validation + test + unnamed):
        train = unnamed
    # Among many other files, such names are chance.
    if train and validation + test and 4 * size_of(train + validation + test) > size_of(data):
        return train, validation or test
    is_prose = format is None and all(format_of(path) == "text" for path in data)
    return paths if is_prose or not data else data, []


def _from_hub(name: str, files: dict[str, list[Path]]) -> Splits:
    def first(*kinds: str) -> str | None:
        names = sorted(files, key=lambda split: split not in SPLIT_OF_WORD)
        return next((n for kind in kinds for n in names if split_of(n) == kind), None)

    train = next(iter(files)) if len(files) == 1 else first("train")
    if train is None:
        raise oarlock.InputError(
            f"{name} has no train split, but {', '.join(files)}. Name its files, as in "
            f"{name}/data/*.parquet."
        )
    chosen = train, first("validation", "test") if len(files) > 1 else None
    report_unused(name, list(map(Path, files)), map(Path, filter(None, chosen)))
    return Splits(*([File(path, "arrow") for path in files.get(n or "", [])] for n in chosen))
