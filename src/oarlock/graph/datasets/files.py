"""Finds the files of a graph's splits, and reads the edges that they name by text."""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import oarlock
from oarlock.text.readers.formats import format_of
from oarlock.text.readers.listing import files_at
from oarlock.text.readers.reading import read_records
from oarlock.text.readers.records import Record
from oarlock.text.readers.splits import named_splits, report_unused, split_of
from oarlock.text.readers.streams import Watcher, text_blocks

SPLITS = ("train", "validation", "test")
COLUMNS_HINT = (
    "Name a header's columns as in data.train.columns=[user,action,item], or give the order of "
    "others as in data.train.header=false data.train.columns=[lhs,rhs,rel,time]."
)

_FIELDS = ("lhs", "rel", "rhs")
_ENDS = [
    ("lhs", "rhs"),
    ("head", "tail"),
    ("source", "target"),
    ("source", "destination"),
    ("subject", "object"),
    ("src", "dst"),
    ("from", "to"),
]
RELATIONS = ("rel", "relation", "predicate", "relationship", "edge_type", "type")


class Layout(NamedTuple):
    """Which columns hold an edge."""

    columns: Sequence[str] | None
    header: bool | None

    @property
    def gives_order(self) -> bool:
        """Whether `columns` says what each column is, in files that have no header."""
        return self.columns is not None and self.header is False

    def check(self) -> None:
        columns = self.columns or _FIELDS
        if self.gives_order and not {"lhs", "rhs"} <= set(columns):
            raise oarlock.InputError(
                "Without a header, columns lists them all in order, as in [lhs, rhs, rel, time]."
            )
        if len(set(columns)) < len(columns) or not (self.gives_order or len(columns) in (2, 3)):
            raise oarlock.InputError(
                "columns names the source, the relation if there is one, and the target, each once."
            )

    def choices(self) -> list[Sequence[str]]:
        """Those with a relation come first."""
        if self.columns is not None:
            return [self.columns]
        triples = [(lhs, rel, rhs) for lhs, rhs in _ENDS for rel in RELATIONS]
        return [*triples, ("h", "r", "t"), *_ENDS]


def find_splits(source: str | os.PathLike[str]) -> dict[str, list[Path]]:
    """From a file, a folder or a glob. Files that no name gives a split are for training."""
    if Path(source).is_file():
        return {"train": [Path(source)]}
    paths, named = files_at(source), dict[str | None, list[Path]]()
    for path, split in named_splits(paths).items():
        if not path.name.startswith("_"):  # Tools that write tables keep their notes in these.
            named.setdefault(split, []).append(path)
    if not named.setdefault("train", named.get(None, [])):
        raise oarlock.InputError(f"{source} has no file of training edges, such as train.txt.")
    splits = {split: _plainest(named[split]) for split in SPLITS if split in named}
    report_unused(source, paths, itertools.chain(*splits.values()))
    return splits


def _plainest(paths: list[Path]) -> list[Path]:
    """Beside `valid.txt`, a `valid_negatives.txt` is something else."""
    stems = {path: path.name.partition(".")[0] for path in paths}
    return [path for path, stem in stems.items() if stem.isalpha() and split_of(stem)] or paths


class Named(NamedTuple):
    lhs: str
    rel: str | None
    rhs: str
    record: Record


def _name(record: Record, field: str) -> str:
    """pandas makes floats of integers after a gap, and joined files keep byte-order marks."""
    value = record.values[field]
    is_whole = isinstance(value, float) and value.is_integer()
    return str(int(value)) if is_whole else record.text(field).lstrip("\ufeff").strip()


def named_edges(path: Path, layout: Layout, watcher: Watcher) -> Iterator[Named]:
    fields = [f for f in _FIELDS if f in (layout.columns or ())] if layout.gives_order else None
    for record in _records(path, layout, watcher):
        fields = fields or list(record.values)
        names = [_name(record, field) for field in fields]
        if not all(names):
            raise record.error(f"'{fields[names.index('')]}' is empty")
        yield Named(names[0], names[1] if len(names) == 3 else None, names[-1], record)


def _is_among_edges(path: Path, first: Record) -> bool:
    """Whether a line such as `head antonym tail` has been taken for a header below other edges."""
    lines = next(text_blocks(path, Watcher(warn=lambda _: None)), "").split("\n")
    *above, header = [line for line in lines[: first.number - 1] if line.strip()] or [""]
    delimiter = max("\t,; ", key=header.count)
    rows = (line for line in above if not line.startswith(("#", "%")))
    # A spreadsheet pads its title with empty cells.
    width, *widths = (line.rstrip(delimiter).count(delimiter) for line in (header, *rows))
    return widths.count(width) > 1


def _records(path: Path, layout: Layout, watcher: Watcher) -> Iterator[Record]:
    """Of the first form in which the file's first edge can be read."""
    has_names = format_of(path) not in ("text", "csv")
    forms: list[tuple[list[Sequence[str]], bool]] = []
    if layout.header is not False or has_names:
        forms.append((layout.choices(), True))
    if layout.gives_order and not has_names:
        forms.append((layout.choices(), False))
    elif not layout.header and not has_names and layout.columns is None:
        forms += [([fields], False) for fields in (_FIELDS, _FIELDS[::2])]
    errors = []
    for choices, header in forms:
        records = read_records(path, *choices, header=header, watcher=watcher)
        try:
            first = list(itertools.islice(records, 1))
            if not (header and len(forms) > 1 and first and _is_among_edges(path, first[0])):
                return itertools.chain(first, records)
        except oarlock.InputError as error:
            errors.append(str(error))
    cause = errors[max(len(errors) - 2, 0)]
    if layout.columns is None and "there is no field" in cause:
        cause = f"{path} has no fields lhs, rel, rhs. {cause[cause.rindex('It has') :]}"
    raise oarlock.InputError(f"{cause} {COLUMNS_HINT}" if " field" in cause else cause)
