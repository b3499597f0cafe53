"""Which of a file's columns hold an edge: by the settings, or by the names in its header."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import oarlock
from oarlock.io.records.fields import FieldSelector, fold_name

FIELDS = ("lhs", "rel", "rhs")
COLUMNS_HINT = (
    "Name a header's columns as in data.train.columns=[user,action,item], or give the order of "
    "others as in data.train.header=false data.train.columns=[lhs,rhs,rel,time]."
)
ENDS = [
    ("lhs", "rhs"),
    ("head", "tail"),
    ("source", "target"),
    ("source", "destination"),
    ("subject", "object"),
    ("src", "dst"),
    ("from", "to"),
    ("h", "t"),
    ("node1", "node2"),
    ("node_1", "node_2"),
    ("id1", "id2"),
    ("id_1", "id_2"),
]
RELATIONS = ("rel", "relation", "predicate", "relationship", "edge_type", "r", "type")
SAMPLE = 4096
"""How many of a file's first rows show what its columns are."""

_PERHAPS_RELATIONS = ("label", "kind")
_GEPHI_DIRECTIONS = {"directed", "undirected", "mutual"}
_TRUTHS = {"0", "1", "-1", "0.0", "1.0", "true", "false"}
_NO_RELATION = re.compile(
    r"|unnamed: \d+|__index_level_\d+__|index|id|key|weight|value|score|count|rating"
    r"|time|timestamp|timeset|ts|date|year"
)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


class EdgeFileOptions(NamedTuple):
    """What the settings say of the files."""

    columns: Sequence[str] | None
    header: bool | None
    ids: str | None = None
    encoding: str | None = None

    @property
    def gives_order(self) -> bool:
        """Whether `columns` says what each column is, in files that have no header."""
        return self.columns is not None and self.header is False

    @property
    def names(self) -> Sequence[str] | None:
        """The names that `columns` gives to the source, any relation, and the target."""
        if self.gives_order:
            return [field for field in FIELDS if field in (self.columns or ())]
        return self.columns

    def check(self) -> None:
        columns = self.columns or FIELDS
        if self.gives_order and not {"lhs", "rhs"} <= set(columns):
            raise oarlock.InputError(
                "Without a header, columns lists them all in order, as in [lhs, rhs, rel, time]."
            )
        if len(set(columns)) < len(columns) or not (self.gives_order or len(columns) in (2, 3)):
            raise oarlock.InputError(
                "columns names the source, the relation if there is one, and the target, each once."
            )


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def has_ends(names: Sequence[str], layout: EdgeFileOptions) -> bool:
    return FieldSelector([layout.names] if layout.names else ENDS).find_choice(names) is not None


def edge_places(
    names: Sequence[str], layout: EdgeFileOptions, values_at: Callable[[int], set[str]], where: str
) -> list[int]:
    """Returns the places of the source, any relation, and the target among a header's `names`.

    `values_at` gives a sample of a column, without its empty cells.
    """
    if layout.names:
        return list(
            FieldSelector([layout.names], hint=COLUMNS_HINT).locate_fields(names, where).values()
        )
    if not has_ends(names, layout):
        raise FieldSelector([FIELDS], hint=COLUMNS_HINT).missing_field_error(names, where)
    lhs, rhs = FieldSelector(ENDS).locate_fields(names, where).values()
    others = {n: fold_name(name) for n, name in enumerate(names) if n not in (lhs, rhs)}
    others = {n: name for n, name in others.items() if not _NO_RELATION.fullmatch(name)}
    values = {n: {value.casefold() for value in values_at(n)} for n in others}
    ends = f"{names[lhs].strip()},{names[rhs].strip()}"
    for n, name in list(others.items()):
        if name == "label" and len(values[n]) > 1 and values[n] <= _TRUTHS:
            raise oarlock.InputError(
                f"{where}: does '{names[n]}' mark some edges as false? Every row is trained on as "
                f"true, so take those out. If all are true: {COLUMNS_HINT}"
            )
        is_direction = name == "type" and values[n] and values[n] <= _GEPHI_DIRECTIONS
        if is_direction or not (values[n] or name in RELATIONS):
            del others[n]
    for relation in (*RELATIONS, *_PERHAPS_RELATIONS):
        if relation in others.values():
            return [lhs, *FieldSelector([[relation]]).locate_fields(names, where).values(), rhs]
    for n in others:
        if not all(map(is_number, values[n])) or all(float(v).is_integer() for v in values[n]):
            raise oarlock.InputError(
                f"{where}: is '{names[n]}' the column of relations? If so, add data.train.columns="
                f"[{ends.replace(',', f',{names[n].strip()},', 1)}]. If there is none, add "
                f"data.train.columns=[{ends}]. If the file has no header, add "
                "data.train.header=false."
            )
    return [lhs, rhs]
