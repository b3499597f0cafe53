"""What a sample of rows can show against reading them as source, relation and target.

A doubt never changes how a file is read. It makes the user say what the file is.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence

from oarlock.graph.datasets.columns import ENDS, RELATIONS, is_number

Rows = Sequence[Sequence[str]]

_WORD = re.compile(r"[#%:]?[^\W\d][\w .:/()-]{0,39}")
_WORDS_OF_HEADERS = {
    *(name for ends in ENDS for name in ends if len(name) > 1),
    *(name for name in RELATIONS if len(name) > 1),
    *("user", "item", "node", "vertex", "entity", "id", "name", "parent", "child", "start", "end"),
}
_MOST_CHANCE_OF_A_HEADER = 0.02
_ROWS_THAT_SHOW_A_PATTERN = 8


def _pattern(cell: str) -> str:
    return re.sub(r"\d+", "0", cell)


def _has_digit(cell: str) -> bool:
    return any(map(str.isdigit, cell))


def looks_like_a_header(first: Sequence[str], rest: Rows) -> bool:
    """Whether the first row is unlike the rest in every column, in a way that edges seldom are."""
    columns = [Counter(map(_pattern, column)) for column in zip(*rest, strict=True)]
    if not rest or any(_pattern(c) in column for c, column in zip(first, columns, strict=True)):
        return False
    if list(first) == [str(n) for n in range(len(first))]:  # pandas's names for columns.
        return True
    if not all(map(_WORD.fullmatch, first)):
        return False
    if all(_WORDS_OF_HEADERS.intersection(re.findall("[a-z]+", c.lower())) for c in first):
        return True
    for cell, column in zip(first, columns, strict=True):
        if len(rest) > 1 and not _has_digit(cell) and all(map(_has_digit, column)):
            return True
    # The share of a column's values that stand once estimates the chance of meeting a new one.
    chances = ((list(column.values()).count(1) + 1) / (len(rest) + 1) for column in columns)
    return math.prod(chances) < _MOST_CHANCE_OF_A_HEADER


def ends_in_weights(rows: Rows) -> bool:
    """Whether three columns are beyond doubt two of like ids, and then fractions."""
    first, middle, last = (set(column) for column in zip(*rows, strict=True))
    if not all(map(is_number, last)) or all(float(value).is_integer() for value in last):
        return False
    are_alike = bool(first & middle) or all(map(str.isdecimal, first | middle))
    return are_alike and (len(middle) > 1 or len(rows) == 1)


def likelier_order(rows: Rows) -> str | None:
    """Returns what three columns seem to be, if the middle one does not look like a relation."""
    first, middle, last = (set(column) for column in zip(*rows, strict=True))
    are_numbers = all(map(is_number, last))
    otherwise = "lhs,rhs,weight" if are_numbers else "lhs,rhs,rel"
    is_large = len(rows) >= _ROWS_THAT_SHOW_A_PATTERN
    if are_numbers and not all(float(value).is_integer() for value in last):
        return otherwise
    if len(middle) == 1 and not (are_numbers and all(map(is_number, middle))):
        return None
    if is_large and len(middle) > 1 and all(row[0] == str(n) for n, row in enumerate(rows)):
        return "index,lhs,rhs"
    if len(middle) > 1 and not first & last:
        if 4 * len(first & middle) >= min(len(first), len(middle)):
            return otherwise
        if 4 * len(middle & last) >= min(len(middle), len(last)):
            return "rel,lhs,rhs"
    if are_numbers and all(map(is_number, middle)):
        is_few = 2 * len(middle) <= len(last) and 4 * len(middle) <= max(len(rows), 4)
        return None if is_few else otherwise
    return otherwise if len(middle) >= max(2 * len(last), _ROWS_THAT_SHOW_A_PATTERN) else None
