"""What the names of files say of their splits. The rules are the same for text and for graphs."""

import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path

log = logging.getLogger(__name__)

SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
    "test": "test",
}
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e)(\..*)?|citation(\.(cff|bib|md|txt))?"
    r"|(dataset_(infos?|dict)|state)\.json|cache-\w+\.arrow"  # The datasets library's.
    r"|_(success|(common_)?metadata|(started|committed)_\d+)",  # Spark's.
    re.IGNORECASE,
)


def split_of(name: str) -> str | None:
    found = {SPLIT_OF_WORD.get(word) for word in re.findall("[a-z]+", name.lower())} - {None}
    return found.pop() if len(found) == 1 else None


def _within_their_folder(paths: list[Path]) -> dict[Path, Path]:
    root = os.path.commonpath([path.parent for path in paths]) if paths else ""
    return {path: path.relative_to(root) for path in paths}


def named_splits(paths: list[Path]) -> dict[Path, str | None]:
    """Of all but a README and the like. A folder's name counts before a file's."""
    return {
        path: split_of(str(short.parent)) or split_of(path.name)
        for path, short in _within_their_folder(paths).items()
        if not _ABOUT_THE_DATA.fullmatch(path.name)
    }


def report_unused(source: object, found: list[Path], used: Iterable[Path]) -> None:
    names = _within_their_folder(found)
    if unused := sorted(names.keys() - used):
        shown = ", ".join(str(names[path]) for path in unused[:5])
        more = f" and {len(unused) - 5} more" if len(unused) > 5 else ""
        level = logging.WARNING if named_splits(unused) else logging.INFO
        log.log(level, "Left out of %s: %s%s", source, shown, more)


def warn_of_held_out(train: list[Path]) -> None:
    """For files that are all trained on, because their names made no whole set of splits."""
    names = {f"{path.parent.name}/{path.name}": path for path in train}
    in_one_folder = len({path.parent for path in names.values()}) == 1
    splits = {name: split_of(path.name if in_one_folder else name) for name, path in names.items()}
    held = [name for name, split in splits.items() if split in ("validation", "test")]
    if 0 < len(held) < len(train):
        log.warning(
            "Files that are named as if held out are trained on: %d, such as %s. To hold some out, "
            "name them in data.train.validation.",
            *(len(held), held[0]),
        )
