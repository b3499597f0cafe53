"""What a sample of rows can show against reading them as source, relation and target.

A doubt never changes how a file is read. It makes the user say what the file is.

The edges in a text file: delimited columns, with or without a header, or N-Triples.
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence

import oarlock
from oarlock.graph.datasets.columns import (
    COLUMNS_HINT,
    ENDS,
    RELATIONS,
    SAMPLE,
    EdgeFileOptions,
    edge_places,
    has_ends,
    is_number,
)
from oarlock.io.records.csv_files import read_delimited_rows, split_cells
from oarlock.io.records.fields import fold_name
from oarlock.io.records.formats import DataFile
from oarlock.io.records.streams import ReadCallbacks, read_lines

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


_MARKS = ("#", "%")
_LINES_FOR_A_TITLE = 30
_NODE = r"<[^>]*>|_:[^\s<]*[^\s<.]"
_LITERAL = r'"(?:[^"\\]|\\.)*"(?:@[\w-]+|\^\^<[^>]*>)?'
_TRIPLE = re.compile(rf"\s*({_NODE})\s*(<[^>]*>)\s*({_NODE}|{_LITERAL})\s*\.\s*(?:#.*)?")


def _tidy(cells: Sequence[str]) -> list[str]:
    """Files that were joined keep their byte-order marks, and spreadsheets pad their rows."""
    tidy = [cell.lstrip("\ufeff").strip() for cell in cells]
    while tidy and not tidy[-1]:
        tidy.pop()
    return tidy


def _delimiter_of(lines: Sequence[str]) -> str:
    """Returns the one that splits the most lines alike. Ids may hold any of the others."""
    if 2 * sum("\t" in line.strip() for line in lines) >= len(lines):
        return "\t"
    fits = []
    for delimiter in ",;|":
        widths = Counter(len(split_cells(line, delimiter)) for line in lines)
        if 2 * widths.pop(1, 0) <= len(lines) and widths:
            fits.append((*widths.most_common(1)[0][::-1], delimiter))
    return max(fits, key=lambda fit: fit[:2])[2] if fits else " "


class EdgeList:
    """Iterates over the lines' numbers, each with a source, perhaps a relation, and a target."""

    def __init__(self, file: DataFile, layout: EdgeFileOptions, watcher: ReadCallbacks) -> None:
        self._file = file
        self._layout = layout
        self._watcher = watcher
        lines = enumerate(itertools.islice(read_lines(file), SAMPLE), 1)
        sample = {number: line for number, line in lines if line.strip()}
        self._top = next(iter(sample.values()), "")
        plain = {n: line for n, line in sample.items() if not line.startswith(_MARKS)}
        if self._top.startswith("%%MatrixMarket") and plain:
            del plain[min(plain)]  # The matrix's size.
        # Every edge may start at a hashtag.
        plain = plain or {n: line for n, line in sample.items() if line[1:2].strip("#% ")}
        self._is_rdf = not layout.columns and any(map(_TRIPLE.fullmatch, plain.values()))
        self._delimiter = _delimiter_of(list(plain.values()))
        rows = {n: self._cells(line) for n, line in plain.items()}
        self._rows = {n: cells for n, cells in rows.items() if cells}
        self._start = min(self._rows) - 1 if self._top.startswith("%%MatrixMarket") else 0
        self._values = {(n, c) for row in self._rows.values() for n, c in enumerate(row)}
        self._header: list[str] | None = None
        self._width = 0
        self._places: list[int] = []
        if self._rows and not self._is_rdf:
            self._find_columns()

    def _cells(self, line: str) -> list[str]:
        return _tidy(split_cells(line, self._delimiter))

    def _error(self, line: int, cause: str) -> oarlock.InputError:
        return oarlock.InputError(f"{self._file.path}, line {line}: {cause}")

    def _find_columns(self) -> None:
        layout = self._layout
        first, cells = next(iter(self._rows.items()))
        self._width = len(layout.columns or ()) if layout.gives_order else len(cells)
        if layout.gives_order:
            self._places = [list(layout.columns or ()).index(name) for name in layout.names or ()]
        elif layout.header is not False and (line := self._header_line()):
            self._take_header(line)
            self._places = self._places_in(self._header or [], line)
        elif layout.header is not False and cells in (["", "0", "1"], ["", "0", "1", "2"]):
            self._take_header(first)  # pandas's index, and its names for columns that have none.
            self._places = list(range(1, len(cells)))
        elif layout.header or layout.columns:
            self._places_in(cells, first)
        elif len(cells) == 3 and ends_in_weights([r for r in self._rows.values() if len(r) == 3]):
            self._places = [0, 1]
        elif len(cells) in (2, 3):
            self._places = list(range(len(cells)))
        else:
            count = f"{len(cells)} field{'s' * (len(cells) > 1)}"
            raise self._error(first, f"the row has {count}, and an edge 2 or 3. {COLUMNS_HINT}")

    def _take_header(self, line: int) -> None:
        self._header = self._rows[line]
        self._width = len(self._header)
        self._start = line
        self._rows = {n: cells for n, cells in self._rows.items() if n > line}

    def _places_in(self, header: list[str], line: int) -> list[int]:
        def values_at(place: int) -> set[str]:
            rows = (row for row in self._rows.values() if row != header)
            return {row[place] for row in rows if place < len(row) and row[place]}

        return edge_places(header, self._layout, values_at, f"{self._file.path}, line {line}")

    def _header_line(self) -> int | None:
        """Returns the first line that names the ends, unless it can be an edge."""
        top = list(self._rows.items())[:_LINES_FOR_A_TITLE]
        line, names = next(((n, c) for n, c in top if has_ends(c, self._layout)), (None, []))
        if line is None or self._layout.header or self._layout.columns:
            return line
        above = [cells for n, cells in top if n < line and len(cells) == len(names)]
        others = [cells for cells in self._rows.values() if set(cells) != set(names)]
        recurring = set(names) & {cell for cells in others for cell in cells if cell}
        if len(names) > 3 or not (above or recurring):
            return line
        if len(names) == 3 and names[1] in {cells[1] for cells in others if len(cells) == 3}:
            return None
        if len(above) > 1 and (recurring or not self._reads_as_a_header(names, line)):
            return None
        raise self._error(
            line,
            f"is {', '.join(map(repr, names))} the header, or an edge? Add data.train.header=true, "
            "which leaves out any lines above it, or data.train.header=false.",
        )

    def _reads_as_a_header(self, names: list[str], line: int) -> bool:
        try:
            return bool(self._places_in(names, line))
        except oarlock.InputError:
            return False

    def refuse_doubts(self, has_types: bool) -> None:
        """Refuses a file that could well be something else than what it would be read as."""
        if self._top.split()[:2] == ["%", "bip"] and not has_types:
            raise self._error(
                1,
                "the graph is bipartite, so its two sides number their ids apart. Add "
                "data.train.relations=[{name: edge, lhs: left, rhs: right}].",
            )
        rows = {n: cells for n, cells in self._rows.items() if len(cells) == self._width}
        if self._is_rdf or self._layout.columns or not rows:
            return
        first, *rest = edges = [[cells[n] for n in self._places] for cells in rows.values()]
        may_be_header = self._header is None and self._layout.header is None
        if may_be_header and looks_like_a_header(first, rest):
            raise self._error(
                min(rows),
                f"is {', '.join(map(repr, first))} a header? If so, name its source, any relation "
                f"and its target, as in data.train.columns=[{','.join(first)}]. If it is an edge, "
                "add data.train.header=false.",
            )
        is_unnamed = self._header is None or not has_ends(self._header, self._layout)
        if is_unnamed and len(first) == 3 and not has_types and (order := likelier_order(edges)):
            advice = (
                f"Add data.train.header=false, and data.train.columns=[{order}] or [lhs,rel,rhs]."
                if self._header is None
                else "Name the source's, any relation's and the target's columns, as in "
                "data.train.columns=[0,1]."
            )
            raise self._error(
                min(rows),
                f"the middle of {' '.join(first)!r:.80} does not look like a relation. {advice}",
            )

    def _is_left_out(self, number: int, line: str) -> bool:
        """Whether it is a comment, or comes before the rows. An id may also start with a mark."""
        line = line.lstrip("\ufeff")
        if number <= self._start:
            return True
        if not line.startswith(_MARKS):
            return False
        cells = self._cells(line)
        is_set_off = line.lstrip("#%")[:1] == " " or not line.strip("#% ")
        if len(cells) != self._width:
            return is_set_off or number < min(self._rows, default=0)
        known = [cell for n, cell in enumerate(cells) if n and (n, cell) in self._values]
        if is_set_off and any(self._delimiter != " " or not is_number(cell) for cell in known):
            raise self._error(
                number,
                f"is {line!r:.60} a comment, or an edge? Delete it, or put its first id in quotes.",
            )
        return is_set_off or (not known and has_ends([cells[0][1:], *cells[1:]], self._layout))

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        if self._is_rdf:
            yield from self._triples()
            return
        names = set(map(fold_name, self._header or ()))
        places = self._places
        for line, row in read_delimited_rows(
            self._file, self._watcher, self._delimiter, self._width, self._is_left_out
        ):
            is_name = self._header is not None and fold_name(row[0].lstrip("\ufeff")) in names
            if is_name and set(map(fold_name, again := _tidy(row))) == names:
                # Files that were joined each bring a header, perhaps in another order.
                header = self._header or []
                places = [
                    list(map(fold_name, again)).index(fold_name(header[n])) for n in self._places
                ]
            else:
                yield line, [row[n].lstrip("\ufeff").strip() for n in places]

    def _triples(self) -> Iterator[tuple[int, list[str]]]:
        for number, line in enumerate(read_lines(self._file, self._watcher), 1):
            if triple := _TRIPLE.fullmatch(line.lstrip("\ufeff")):
                yield number, list(triple.groups())
            elif line.strip()[:1] not in ("", "#"):
                raise self._error(number, "not N-Triples, as other lines are.")
