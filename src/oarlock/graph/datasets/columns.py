"""Decides which columns of a file hold the source, the relation and the target of each edge.

The settings may name the columns. Otherwise they are recognised by the names that other tools give
them. If a column of an unknown name could be the relation, nothing is guessed: an error asks the
user to set `columns`.
"""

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
# Common names for the columns of the source and the target, and for that of the relation.
END_NAMES = [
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
RELATION_NAMES = ("rel", "relation", "predicate", "relationship", "edge_type", "r", "type")
SAMPLE_ROWS = 4096
"""How many of a file's first rows are inspected to find out what its columns are."""

# A column with one of these names is the relation only if it is not empty, and no other column has
# one of the `RELATION_NAMES`.
_FALLBACK_RELATION_NAMES = ("label", "kind")
_NEVER_A_RELATION = re.compile(
    r"|unnamed: \d+|__index_level_\d+__|index|id|key|weight|value|score|count|rating"
    r"|time|timestamp|timeset|ts|date|year"
)
_GEPHI_DIRECTIONS = {"directed", "undirected", "mutual"}  # Gephi has these in its column `Type`.
_TRUTH_VALUES = {"0", "1", "-1", "0.0", "1.0", "true", "false"}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


class EdgeFileOptions(NamedTuple):
    """The arguments of `Edges` that say how to read its files. They are part of the cache key."""

    columns: Sequence[str] | None
    header: bool | None
    ids: str | None = None
    encoding: str | None = None

    @property
    def columns_give_order(self) -> bool:
        """Whether `columns` lists what every column is, for files that have no header."""
        return self.columns is not None and self.header is False

    @property
    def edge_column_names(self) -> Sequence[str] | None:
        """The names from `columns`, as `[source, relation, target]` or `[source, target]`."""
        if self.columns_give_order:
            return [field for field in FIELDS if field in (self.columns or ())]
        return self.columns

    def check(self) -> None:
        """Raises an `InputError` if `columns` cannot describe an edge."""
        columns = self.columns or FIELDS
        if self.columns_give_order and not {"lhs", "rhs"} <= set(columns):
            raise oarlock.InputError(
                "Without a header, columns lists them all in order, as in [lhs, rhs, rel, time]."
            )
        has_repeats = len(set(columns)) < len(columns)
        has_right_length = self.columns_give_order or len(columns) in (2, 3)
        if has_repeats or not has_right_length:
            raise oarlock.InputError(
                "columns names the source, the relation if there is one, and the target, each once."
            )


def is_number(text: str) -> bool:
    """Returns whether the text is a decimal number. `nan` and `inf` are not."""
    return bool(_NUMBER.fullmatch(text))


def names_both_ends(names: Sequence[str], options: EdgeFileOptions) -> bool:
    """Returns whether a row, if taken as a header, has names for the source and the target."""
    choices = [options.edge_column_names] if options.edge_column_names else END_NAMES
    return FieldSelector(choices).find_choice(names) is not None


def find_edge_columns(
    names: Sequence[str],
    options: EdgeFileOptions,
    sample_values: Callable[[int], set[str]],
    where: str,
) -> list[int]:
    """Returns the column indices `[source, relation, target]`, or `[source, target]`.

    Args:
        names: The names in the file's header.
        sample_values: Returns the non-empty values in the first rows of the column at an index.
        where: The header's file and line, for error messages.
    """
    if options.edge_column_names:
        selector = FieldSelector([options.edge_column_names], hint=COLUMNS_HINT)
        return list(selector.locate_fields(names, where).values())
    if not names_both_ends(names, options):
        raise FieldSelector([FIELDS], hint=COLUMNS_HINT).missing_field_error(names, where)
    lhs, rhs = FieldSelector(END_NAMES).locate_fields(names, where).values()

    candidates = _relation_candidates(names, (lhs, rhs), sample_values, where)
    candidate_names = {fold_name(names[index]) for index in candidates}
    for name in (*RELATION_NAMES, *_FALLBACK_RELATION_NAMES):
        if name in candidate_names:
            return [lhs, *FieldSelector([[name]]).locate_fields(names, where).values(), rhs]
    # No column has a known name for the relation. A column of fractional numbers is taken for
    # weights and ignored. Any other could still be the relation, so the user has to say.
    for index, values in candidates.items():
        if not has_fractions(values):
            ends = f"{names[lhs].strip()},{names[rhs].strip()}"
            with_relation = ends.replace(",", f",{names[index].strip()},", 1)
            raise oarlock.InputError(
                f"{where}: is '{names[index]}' the column of relations? If so, add "
                f"data.train.columns=[{with_relation}]. If there is none, add "
                f"data.train.columns=[{ends}]. If the file has no header, add "
                "data.train.header=false."
            )
    return [lhs, rhs]


def has_fractions(values: set[str]) -> bool:
    """Returns whether all the values are numbers, and at least one is not a whole number."""
    return all(map(is_number, values)) and not all(float(value).is_integer() for value in values)


def _relation_candidates(
    names: Sequence[str],
    end_columns: tuple[int, int],
    sample_values: Callable[[int], set[str]],
    where: str,
) -> dict[int, set[str]]:
    """Returns the sampled values of each column that could be the relation, by its index."""
    candidates = {}
    for index, name in enumerate(map(fold_name, names)):
        if index in end_columns or _NEVER_A_RELATION.fullmatch(name):
            continue
        values = {value.casefold() for value in sample_values(index)}
        if name == "label" and len(values) > 1 and values <= _TRUTH_VALUES:
            raise oarlock.InputError(
                f"{where}: does '{names[index]}' mark some edges as false? Every row is trained on "
                f"as true, so take those out. If all are true: {COLUMNS_HINT}"
            )
        is_direction = name == "type" and bool(values) and values <= _GEPHI_DIRECTIONS
        if not is_direction and (values or name in RELATION_NAMES):
            candidates[index] = values
    return candidates
