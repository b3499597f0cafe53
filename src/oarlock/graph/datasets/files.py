"""Finds the files of a graph's splits."""

import itertools
import os
import re
from pathlib import Path

import oarlock
from oarlock.text.readers.listing import files_at
from oarlock.text.readers.splits import data_among, named_splits, report_unused

SPLITS = ("train", "validation", "test")

# Published graphs come with lists of their entities, with false edges, and with scripts.
_NO_EDGES = re.compile(
    r".*\.(dict|py|sh|ipynb|md|pdf|ya?ml|zip|tgz|tar(\.\w+)?)"
    r"|(.*[\W_])?neg(atives?)?([\W_].*)?"
    r"|(entit(y|ies)|relations?|nodes?|vertices)([2_-]?(ids?|names?|labels?|text|types?))?\..*"
    r"|(notes|stats?|info|meta(data)?)\..*",
    re.IGNORECASE,
)


def find_splits(source: str | os.PathLike[str]) -> dict[str, list[Path]]:
    """Returns the files of each split in a file, a folder or a glob.

    If no file is named for training, those that are named for no split are.
    """
    if Path(source).is_file():
        return {"train": [Path(source)]}
    paths = files_at(source)
    # Tools that write tables keep their notes in files that start with an underscore.
    data = [path for path in data_among(paths) if not path.name.startswith("_")]
    edges = [path for path in data if not _NO_EDGES.fullmatch(path.name)] or data
    named: dict[str | None, list[Path]] = {}
    for path, split in named_splits(edges, paths).items():
        named.setdefault(split, []).append(path)
    doubtful = named.get(None, []) if "train" in named else sorted({*data} - {*edges})
    if doubtful:
        raise oarlock.InputError(
            f"Does {doubtful[0]} hold edges to train on? If so, start the names of all such files "
            "with 'train'. If not, move it, or give data.path a glob that leaves it out."
        )
    if not named.setdefault("train", named.get(None, [])):
        raise oarlock.InputError(f"{source} has no file of training edges, such as train.txt.")
    splits = {split: named[split] for split in SPLITS if split in named}
    report_unused(source, paths, itertools.chain(*splits.values()))
    return splits
