"""Finds the files to train and to validate on, from a path, a glob or a name on the hub.

The names of files and folders give the splits, as in `train.txt` or `val/part-0.parquet`. The same
rules serve text and graphs. Where a name leaves real doubt, an error asks the user to decide, so
that validation data is not trained on by accident.
"""

import filecmp
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from oarlock.errors import InputError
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

_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
    "test": "test",
}
# These words add nothing to a name: `test_set.txt` names a split as plainly as `test.txt` does.
_FILLERS = {"data", "dataset", "corpus", "edges", "set", "split", "part", "shard", "of", "full"}
_METADATA_NAME = re.compile(
    r"(readme|licen[cs]e|citation)(\.(cff|bib|md|rst|txt))?|thumbs\.db|desktop\.ini"
    r"|dataset_(infos?|dict)\.json|cache-\w+\.arrow"  # The `datasets` library writes these.
    r"|.*_index_cache_decoder_dataset_seed_.*"  # scaling keeps its order of samples in these.
    r"|_(success|(common_)?metadata|(started|committed)_\d+)",  # Spark writes these.
    re.IGNORECASE,
)


class SplitFiles(NamedTuple):
    """The files of one source. `validation` is empty if it has no validation files."""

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
    """Returns the data files that a path stands for, sorted into splits.

    Names such as `train` and `val` give the splits, and `test` stands in for a missing `val`.

    Args:
        source: A file, a folder, a glob or an `hf://` address.
        format: The format of all the files. By default, each file's suffix gives its format.
        subset: The configuration to load, for a data set on the hub.
        encoding: The character encoding of text files.
        validation: Where the validation files are. They replace any that `source` has, and are not
            trained on even if they lie within `source`.
    """
    explicit = None
    if validation is not None:
        found = _find_in_source(validation, format, None, encoding, [])
        explicit = found.validation or found.train
    train, held_out = _find_in_source(source, format, subset, encoding, explicit)
    if not train and explicit:
        raise InputError(f"validation names every file of {source}. None is left.")
    if not train:
        raise InputError(f"{source} has no file to train on, such as train.txt.")
    return SplitFiles(train, explicit or held_out)


def _find_in_source(
    source: str | os.PathLike[str],
    format: Format | None,
    subset: str | None,
    encoding: str | None,
    excluded: list[DataFile] | None,
) -> SplitFiles:
    """Returns the files of one source, except for the user's validation files, `excluded`."""
    name = os.fspath(source)
    if name.startswith(hub.PREFIX):
        address = hub.HubAddress.parse(name)
        if address.files is None:
            return _choose_hub_splits(name, hub.download_splits(address, subset))
        name = hub.download_files(address)
    if subset is not None:
        raise InputError(f"subset applies to a data set on the hub, and not to {source}.")
    excluded_paths = {file.path.resolve() for file in excluded or ()}
    # The source may be one file. `x.bin` may also be named as `x.idx`, `x.meta.json` or just `x`.
    for path in (_described_token_file(Path(name)) or Path(name), Path(f"{name}.bin")):
        if os.path.isfile(path) and not os.path.isdir(name):  # noqa: PTH112, PTH113
            file = DataFile(path, format or format_of(path), encoding=encoding)
            return SplitFiles([] if path.resolve() in excluded_paths else [file], [])
    hint = f"A data set on the Hugging Face hub is written {hub.PREFIX}owner/name."
    paths = list_files(name, hint)
    train, held_out = _choose_paths(paths, format, excluded_paths if excluded else None)
    splits = SplitFiles(
        assign_formats(train, format, encoding), assign_formats(held_out, format, encoding)
    )
    listed = [
        path
        for path in paths
        if not _described_token_file(path) and path.resolve() not in excluded_paths
    ]
    log_unused_files(source, listed, train + held_out)
    return splits


def _choose_paths(
    paths: list[Path], format: Format | None, excluded: set[Path] | None
) -> tuple[list[Path], list[Path]]:
    """Returns the paths to train on and those to validate on.

    `excluded` has the validation files that the user has named. It is None if there are none, and
    the names alone must then settle the splits.
    """
    data = select_data_files(paths) or list(filter(is_metadata_file, paths))
    splits = splits_from_names(data, paths, may_doubt=excluded is None)
    remaining = [path for path in data if path.resolve() not in (excluded or ())]
    if len(set(splits.values())) == 1:
        # There is only one split, so the user wants to train on it, whatever it is called.
        is_text = all(format_of(path) == "text" for path in data)
        if is_text and format is None and excluded is None:  # Among prose, a README is prose too.
            return sorted({*remaining, *filter(is_metadata_file, paths)}), []
        return sorted(remaining), []

    def paths_in(split: str | None) -> list[Path]:
        return [path for path in remaining if splits[path] == split]

    train = paths_in("train")
    held_out = paths_in("validation") or paths_in("test")
    unnamed = paths_in(None)
    if any(format_of(path) == "tokens" for path in train):
        # Token files often lie beside the text and the scripts that they were made from.
        unnamed = [path for path in unnamed if format_of(path) == "tokens"]
    if train and held_out and unnamed and excluded is None:
        raise InputError(
            f"Is {unnamed[0]} for training? Files beside it are named for their splits, and it may "
            f"hold all of them. To train on it too, add data.train.validation={held_out[0]}. To "
            f"leave it out, also set data.path={train[0]}. Both take a glob."
        )
    return sorted(train + unnamed), held_out


def _choose_hub_splits(name: str, files: dict[str, list[Path]]) -> SplitFiles:
    """Chooses the training and validation splits among those of the hub's data set `name`."""
    # A split with a plain name, such as `train`, goes before one such as `train_sft`.
    candidates = sorted(files, key=lambda split: split not in _SPLIT_OF_WORD)

    def find_split(kind: str) -> str | None:
        return next((split for split in candidates if _split_in_name(split) == kind), None)

    def files_of(split: str | None) -> list[DataFile]:
        return [DataFile(path, "arrow") for path in files[split]] if split else []

    train: str | None
    if len(files) == 1:
        train = candidates[0]
        validation = None
    else:
        train = find_split("train")
        validation = find_split("validation") or find_split("test")
    if train is None:
        raise InputError(
            f"{name} has no train split, but {', '.join(files)}. Name its files, as in "
            f"{name}/data/*.parquet."
        )
    used = [Path(split) for split in (train, validation) if split]
    log_unused_files(name, list(map(Path, files)), used)
    return SplitFiles(files_of(train), files_of(validation))


def splits_from_names(
    paths: list[Path], found: list[Path], may_doubt: bool = True
) -> dict[Path, str | None]:
    """Returns the split that each file is named for: "train", "validation", "test" or None.

    A word such as `test` can be in a name by chance, as in `the_acid_test.txt`. Unless every file
    has such a word, it counts only in these cases, and never for source code, which has its own
    `train.py` and `tests`:

    - The word is the whole name, apart from numbers and words such as `data`: `test_data_1.txt`.
    - Another file's name differs only in that word: `wiki_test.txt` beside `wiki_train.txt`.
    - One of the two rules above has found a training file, which shows that this source names its
      files for their splits.

    Args:
        paths: The data files.
        found: All the files that were listed. Only the part of a path below their common folder
            is looked at.
        may_doubt: Whether to raise an error that asks the user about a doubtful file. A file is
            doubtful if its name has a word such as `val` or `test` that does not count by these
            rules. Plain text files are never doubtful.
    """
    relative = _relative_to_common_folder(found)
    parsed = {path: _parse_name(relative[path]) for path in paths}
    if all(name.split for name in parsed.values()):
        return {path: name.split for path, name in parsed.items()}
    candidates = {path: name for path, name in parsed.items() if not may_be_code(path)}
    splits_by_words = defaultdict[tuple[str, ...], set[str | None]](set)
    for name in candidates.values():
        splits_by_words[name.other_words].add(name.split)
    accepted = {
        path: name.split
        for path, name in candidates.items()
        if not name.other_words or len(splits_by_words[name.other_words]) > 1
    }
    if "train" in accepted.values():
        accepted = {path: name.split for path, name in candidates.items()}
    for path, name in candidates.items():
        is_doubtful = name.split in ("validation", "test") and path not in accepted
        if is_doubtful and may_doubt and format_of(path) != "text":
            raise InputError(
                f"Is {path} held out, as its name suggests? If so, add "
                f"data.train.validation={path}. If not, rename it."
            )
    return {path: accepted.get(path) for path in paths}


class _ParsedName(NamedTuple):
    """The split that a name mentions, and the name's other words that are not in `_FILLERS`."""

    split: str | None
    other_words: tuple[str, ...]


def _parse_name(relative: Path) -> _ParsedName:
    """Parses the name of the outermost folder that mentions a split, or else the file's name."""
    file_name = uncompressed_name(relative)
    if not _split_in_name(Path(file_name).suffix):  # The suffix counts in `ptb.train`.
        file_name = Path(file_name).stem
    name = next(filter(_split_in_name, relative.parent.parts), file_name)
    others = (word for word in _words(name) if word not in _FILLERS and word not in _SPLIT_OF_WORD)
    return _ParsedName(_split_in_name(name), tuple(others))


def _split_in_name(name: str) -> str | None:
    """Returns the split that a name mentions, or None if it mentions none or several."""
    mentioned = {_SPLIT_OF_WORD.get(word) for word in _words(name)} - {None}
    return mentioned.pop() if len(mentioned) == 1 else None


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())


def _relative_to_common_folder(paths: list[Path]) -> dict[Path, Path]:
    root = os.path.commonpath([path.parent for path in paths]) if paths else ""
    return {path: path.relative_to(root) for path in paths}


def is_metadata_file(path: Path) -> bool:
    """Returns whether a file only accompanies the data, as a README or Spark's `_SUCCESS` does."""
    is_datasets_state = path.name == "state.json" and path.with_name("dataset_info.json").exists()
    describes_tokens = path.suffix == ".json" and _described_token_file(path) is not None
    return is_datasets_state or describes_tokens or bool(_METADATA_NAME.fullmatch(path.name))


def _described_token_file(path: Path) -> Path | None:
    """Returns the `.bin` file that an `.idx` or a `.meta.json` file belongs to, or else None."""
    if path.name.endswith(".meta.json"):
        tokens = path.with_name(path.name.removesuffix(".meta.json") + ".bin")
        return tokens if tokens.is_file() else None
    return path.with_suffix(".bin") if path.suffix == ".idx" else None


def select_data_files(paths: list[Path]) -> list[Path]:
    """Returns the paths that are neither metadata nor files without text, such as pictures."""
    return [path for path in paths if not is_metadata_file(path) and not has_no_text(path)]


def check_no_duplicates(train: Iterable[Path], held_out: Iterable[Path]) -> None:
    """Raises if a held-out file is also trained on or is held out twice, under any name."""
    by_size = defaultdict[int, list[tuple[Path, str]]](list)
    for path in train:
        by_size[path.stat().st_size].append((path, "is trained on"))
    for path in held_out:
        size = path.stat().st_size
        for other, role in by_size[size]:
            if size and filecmp.cmp(path, other, shallow=False):
                duplicate = "it also" if other == path else f"its copy {other}"
                raise InputError(
                    f"{path} is held out, but {duplicate} {role}. Name the files so that each is "
                    "in one place only."
                )
        by_size[size].append((path, "is held out, so it would be scored twice"))


def log_unused_files(source: object, found: list[Path], used: Iterable[Path]) -> None:
    """Tells the user which of the files that were `found` in `source` are not `used`."""
    relative = _relative_to_common_folder(found)
    unused = sorted(relative.keys() - used)
    if unused:
        shown = ", ".join(str(relative[path]) for path in unused[:5])
        more = f" and {len(unused) - 5} more" if len(unused) > 5 else ""
        log.info("Left out of %s: %s%s", source, shown, more)
