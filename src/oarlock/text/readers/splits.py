"""What the names of files say of their splits. The rules are the same for text and for graphs."""

import filecmp
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import oarlock
from oarlock.text.readers.formats import bare_name, format_of, has_no_text, may_be_code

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


def is_about_the_data(path: Path) -> bool:
    is_state = path.name == "state.json" and path.with_name("dataset_info.json").exists()
    return is_state or bool(_ABOUT_THE_DATA.fullmatch(path.name))


def _within_their_folder(paths: list[Path]) -> dict[Path, Path]:
    root = os.path.commonpath([path.parent for path in paths]) if paths else ""
    return {path: path.relative_to(root) for path in paths}


def _parsed(short: Path) -> tuple[str | None, tuple[str, ...]]:
    """Returns the split that a path mentions, and the other words of that name.

    A folder's name counts before a file's.
    """
    name = bare_name(short)
    stem = name if split_of(Path(name).suffix) else Path(name).stem
    name = next((part for part in short.parent.parts if split_of(part)), stem)
    others = (word for word in _words(name) if word not in _FILLERS and word not in SPLIT_OF_WORD)
    return split_of(name), tuple(others)


def named_splits(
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


def data_among(paths: list[Path]) -> list[Path]:
    return [path for path in paths if not is_about_the_data(path) and not has_no_text(path)]


def refuse_copies(train: Iterable[Path], held: Iterable[Path]) -> None:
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


def report_unused(source: object, found: list[Path], used: Iterable[Path]) -> None:
    names = _within_their_folder(found)
    if unused := sorted(names.keys() - used):
        shown = ", ".join(str(names[path]) for path in unused[:5])
        more = f" and {len(unused) - 5} more" if len(unused) > 5 else ""
        log.info("Left out of %s: %s%s", source, shown, more)
