"""The files to train and to validate on, from a path, a folder, a glob or a data set's name."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import oarlock
from oarlock.text.readers import hub
from oarlock.text.readers.formats import File, Format, format_of, with_formats
from oarlock.text.readers.listing import files_at
from oarlock.text.readers.splits import (
    SPLIT_OF_WORD,
    data_among,
    is_about_the_data,
    named_splits,
    report_unused,
    split_of,
)


class Splits(NamedTuple):
    train: list[File]
    validation: list[File]


def find_files(
    source: str | os.PathLike[str],
    format: Format | None = None,
    subset: str | None = None,
    *,
    encoding: str | None = None,
    validation: str | os.PathLike[str] | None = None,
) -> Splits:
    """The data files that a path stands for, sorted into splits.

    Names such as `train` and `val` give the splits, and `test` stands in for a missing `val`. The
    files at `validation` take the place of those, and are not trained on.
    """
    given = None
    if validation is not None:
        apart = _find(validation, format, None, encoding, [])
        given = apart.validation or apart.train
    train, held = _find(source, format, subset, encoding, given)
    if not train and given:
        raise oarlock.InputError(f"validation names every file of {source}. None is left.")
    if not train:
        raise oarlock.InputError(f"{source} has no file to train on, such as train.txt.")
    return Splits(train, given or held)


def _find(
    source: str | os.PathLike[str],
    format: Format | None,
    subset: str | None,
    encoding: str | None,
    held: list[File] | None,
) -> Splits:
    """The files in `held` are passed over. It is None if the names have to give the splits."""
    name = os.fspath(source)
    if name.startswith(hub.PREFIX):
        address = hub.Address.parse(name)
        if address.files is None:
            return _from_hub(name, hub.arrow_files(address, subset))
        name = hub.download_files(address)
    if subset is not None:
        raise oarlock.InputError(f"subset applies to a data set on the hub, and not to {source}.")
    taken = {file.path.resolve() for file in held or ()}
    # Megatron's files are known by what comes before their suffixes.
    for path in (Path(re.sub(r"\.idx$", ".bin", name)), Path(f"{name}.bin")):
        if os.path.isfile(path) and not os.path.isdir(name):  # noqa: PTH112, PTH113
            file = File(path, format or format_of(path), encoding=encoding)
            return Splits([] if path.resolve() in taken else [file], [])
    paths = files_at(name, f"A data set on the Hugging Face hub is written {hub.PREFIX}owner/name.")
    chosen = _chosen(paths, format, taken if held else None)
    splits = Splits(*(with_formats(some, format, encoding) for some in chosen))
    listed = [path for path in paths if path.suffix != ".idx" and path.resolve() not in taken]
    report_unused(source, listed, [file.path for files in splits for file in files])
    return splits


def _chosen(
    paths: list[Path], format: Format | None, taken: set[Path] | None
) -> tuple[list[Path], list[Path]]:
    """Returns the files to train and to validate on, without those that `validation` has taken."""
    data = data_among(paths) or [path for path in paths if is_about_the_data(path)]
    splits = named_splits(data, paths, may_doubt=taken is None)
    left = [path for path in data if path.resolve() not in (taken or ())]
    train, validation, test, unnamed = (
        [path for path in left if splits[path] == split]
        for split in ("train", "validation", "test", None)
    )
    if len(set(splits.values())) == 1:  # Whatever their names say, these are what was asked for.
        # Among prose, a README is prose too.
        is_prose = format is None and taken is None and all(format_of(p) == "text" for p in data)
        return sorted({*left, *filter(is_about_the_data, paths)} if is_prose else left), []
    if any(format_of(path) == "tokens" for path in train):
        # Beside these lie the text and the scripts that they were made from.
        unnamed = [path for path in unnamed if format_of(path) == "tokens"]
    held = validation or test
    if train and held and unnamed and taken is None:
        raise oarlock.InputError(
            f"Is {unnamed[0]} for training? Files beside it are named for their splits, and it may "
            f"hold all of them. To train on it too, add data.train.validation={held[0]}. To leave "
            f"it out, also set data.path={train[0]}. Both take a glob."
        )
    return sorted(train + unnamed), held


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
