"""What the names of files say of their splits. The rules are the same for text and for graphs.

The files to train and to validate on, from a path, a folder, a glob or a data set's name.
"""

import filecmp
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import oarlock
from oarlock.io.records import hub
from oarlock.io.records.formats import (
    DataFile,
    Format,
    assign_formats,
    format_of,
    has_no_text,
    may_be_code,
    uncompressed_name,
)
from oarlock.io.records.listing import list_files

log = logging.getLogger(__name__)

SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
    "test": "test",
}
# Beside a split's word, these say nothing that would make it a title.
_FILLERS = {"data", "dataset", "corpus", "edges", "set", "split", "part", "shard", "of", "full"}
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|citation)(\.(cff|bib|md|rst|txt))?|thumbs\.db|desktop\.ini"
    r"|dataset_(infos?|dict)\.json|cache-\w+\.arrow"  # The datasets library's.
    r"|_(success|(common_)?metadata|(started|committed)_\d+)",  # Spark's.
    re.IGNORECASE,
)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())


def split_of(name: str) -> str | None:
    found = {SPLIT_OF_WORD.get(word) for word in _words(name)} - {None}
    return found.pop() if len(found) == 1 else None


def is_metadata_file(path: Path) -> bool:
    is_state = path.name == "state.json" and path.with_name("dataset_info.json").exists()
    return is_state or bool(_ABOUT_THE_DATA.fullmatch(path.name))


def _within_their_folder(paths: list[Path]) -> dict[Path, Path]:
    root = os.path.commonpath([path.parent for path in paths]) if paths else ""
    return {path: path.relative_to(root) for path in paths}


def _parsed(short: Path) -> tuple[str | None, tuple[str, ...]]:
    """Returns the split that a path mentions, and the other words of that name.

    A folder's name counts before a file's.
    """
    name = uncompressed_name(short)
    stem = name if split_of(Path(name).suffix) else Path(name).stem
    name = next((part for part in short.parent.parts if split_of(part)), stem)
    others = (word for word in _words(name) if word not in _FILLERS and word not in SPLIT_OF_WORD)
    return split_of(name), tuple(others)


def splits_from_names(
    paths: list[Path], found: list[Path], may_doubt: bool = True
) -> dict[Path, str | None]:
    """Returns the split that each file is named for. A word such as `test` may also be chance.

    It is not where it is the whole name, where another file differs only in it, or where the
    other files show that names give splits here. Source code has its train.py and its tests too.
    Names count from the folder that has all that was `found`.
    """
    shorts = _within_their_folder(found)
    parsed = {path: _parsed(shorts[path]) for path in paths}
    if all(split for split, _ in parsed.values()):
        return {path: split for path, (split, _) in parsed.items()}
    mentions = {path: split for path, (split, _) in parsed.items() if not may_be_code(path)}
    relatives = defaultdict[tuple[str, ...], set[str | None]](set)
    for path, split in mentions.items():
        relatives[parsed[path][1]].add(split)
    sure = {
        path: split
        for path, split in mentions.items()
        if not parsed[path][1] or len(relatives[parsed[path][1]]) > 1
    }
    named = mentions if "train" in sure.values() else sure
    for path, split in mentions.items():
        is_doubtful = split in ("validation", "test") and path not in named
        if is_doubtful and may_doubt and format_of(path) != "text":
            raise oarlock.InputError(
                f"Is {path} held out, as its name suggests? If so, add "
                f"data.train.validation={path}. If not, rename it."
            )
    return {path: named.get(path) for path in paths}


def select_data_files(paths: list[Path]) -> list[Path]:
    return [path for path in paths if not is_metadata_file(path) and not has_no_text(path)]


def check_no_duplicates(train: Iterable[Path], held: Iterable[Path]) -> None:
    """Refuses a held-out file that is also trained on or held out twice, under any name."""
    by_size = defaultdict[int, list[tuple[Path, str]]](list)
    for path in train:
        by_size[path.stat().st_size].append((path, "is trained on"))
    for path in held:
        size = path.stat().st_size
        for other, role in by_size[size]:
            if size and filecmp.cmp(path, other, shallow=False):
                twin = "it also" if other == path else f"its copy {other}"
                raise oarlock.InputError(
                    f"{path} is held out, but {twin} {role}. Name the files so that each is in one "
                    "place only."
                )
        by_size[size].append((path, "is held out, so it would be scored twice"))


def log_unused_files(source: object, found: list[Path], used: Iterable[Path]) -> None:
    names = _within_their_folder(found)
    if unused := sorted(names.keys() - used):
        shown = ", ".join(str(names[path]) for path in unused[:5])
        more = f" and {len(unused) - 5} more" if len(unused) > 5 else ""
        log.info("Left out of %s: %s%s", source, shown, more)


class SplitFiles(NamedTuple):
    train: list[DataFile]
    validation: list[DataFile]


def find_files(
    source: str | os.PathLike[str],
    format: Format | None = None,
    subset: str | None = None,
    *,
    encoding: str | None = None,
    validation: str | os.PathLike[str] | None = None,
) -> SplitFiles:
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
    return SplitFiles(train, given or held)


def _find(
    source: str | os.PathLike[str],
    format: Format | None,
    subset: str | None,
    encoding: str | None,
    held: list[DataFile] | None,
) -> SplitFiles:
    """The files in `held` are passed over. It is None if the names have to give the splits."""
    name = os.fspath(source)
    if name.startswith(hub.PREFIX):
        address = hub.HubAddress.parse(name)
        if address.files is None:
            return _from_hub(name, hub.download_splits(address, subset))
        name = hub.download_files(address)
    if subset is not None:
        raise oarlock.InputError(f"subset applies to a data set on the hub, and not to {source}.")
    taken = {file.path.resolve() for file in held or ()}
    # Megatron's files are known by what comes before their suffixes.
    for path in (Path(re.sub(r"\.idx$", ".bin", name)), Path(f"{name}.bin")):
        if os.path.isfile(path) and not os.path.isdir(name):  # noqa: PTH112, PTH113
            file = DataFile(path, format or format_of(path), encoding=encoding)
            return SplitFiles([] if path.resolve() in taken else [file], [])
    paths = list_files(
        name, f"A data set on the Hugging Face hub is written {hub.PREFIX}owner/name."
    )
    chosen = _chosen(paths, format, taken if held else None)
    splits = SplitFiles(*(assign_formats(some, format, encoding) for some in chosen))
    listed = [path for path in paths if path.suffix != ".idx" and path.resolve() not in taken]
    log_unused_files(source, listed, [file.path for files in splits for file in files])
    return splits


def _chosen(
    paths: list[Path], format: Format | None, taken: set[Path] | None
) -> tuple[list[Path], list[Path]]:
    """Returns the files to train and to validate on, without those that `validation` has taken."""
    data = select_data_files(paths) or [path for path in paths if is_metadata_file(path)]
    splits = splits_from_names(data, paths, may_doubt=taken is None)
    left = [path for path in data if path.resolve() not in (taken or ())]
    train, validation, test, unnamed = (
        [path for path in left if splits[path] == split]
        for split in ("train", "validation", "test", None)
    )
    if len(set(splits.values())) == 1:  # Whatever their names say, these are what was asked for.
        # Among prose, a README is prose too.
        is_prose = format is None and taken is None and all(format_of(p) == "text" for p in data)
        return sorted({*left, *filter(is_metadata_file, paths)} if is_prose else left), []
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


def _from_hub(name: str, files: dict[str, list[Path]]) -> SplitFiles:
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
    log_unused_files(name, list(map(Path, files)), map(Path, filter(None, chosen)))
    return SplitFiles(
        *([DataFile(path, "arrow") for path in files.get(n or "", [])] for n in chosen)
    )
