"""Reads the edges of a text file: delimited columns, with or without a header, or N-Triples.

Edge lists have no standard form, so `EdgeListReader` works out the delimiter, the header and the
comments from the file's first lines. A wrong guess would train on nonsense without any error. So
`_looks_like_a_header` and `_likelier_order` look for signs that the guess is wrong. They never
change how a file is read. They only make the run stop and ask the user for a setting.
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence

import oarlock
from oarlock.graph.datasets.columns import (
    COLUMNS_HINT,
    END_NAMES,
    RELATION_NAMES,
    SAMPLE_ROWS,
    EdgeFileOptions,
    find_edge_columns,
    has_fractions,
    is_number,
    names_both_ends,
)
from oarlock.io.records.csv_files import read_delimited_rows, split_cells
from oarlock.io.records.fields import fold_name
from oarlock.io.records.formats import DataFile
from oarlock.io.records.streams import ReadCallbacks, read_lines

NumberedRow = tuple[int, list[str]]
"""A line or row number, with the cells `[source, relation, target]` or `[source, target]`."""
_Rows = Sequence[Sequence[str]]

_BOM = "\ufeff"
_COMMENT_MARKS = ("#", "%")
_MAX_ROWS_TO_HEADER = 30  # A title may stand above the header, so this many rows are searched.
# The header that pandas writes for a frame without column names: the index, and then numbers.
_PANDAS_HEADERS = (["", "0", "1"], ["", "0", "1", "2"])

_RDF_NODE = r"<[^>]*>|_:[^\s<]*[^\s<.]"
_RDF_LITERAL = r'"(?:[^"\\]|\\.)*"(?:@[\w-]+|\^\^<[^>]*>)?'
_RDF_TRIPLE = re.compile(
    rf"\s*({_RDF_NODE})\s*(<[^>]*>)\s*({_RDF_NODE}|{_RDF_LITERAL})\s*\.\s*(?:#.*)?"
)

_COLUMN_NAME = re.compile(r"[#%:]?[^\W\d][\w .:/()-]{0,39}")
_HEADER_WORDS = {
    *(name for ends in END_NAMES for name in ends if len(name) > 1),
    *(name for name in RELATION_NAMES if len(name) > 1),
    *("user", "item", "node", "vertex", "entity", "id", "name", "parent", "child", "start", "end"),
}
# If the estimated chance that a real edge differs from the other rows in every column is below
# this, a first row that does so is suspected of being a header.
_HEADER_CHANCE_THRESHOLD = 0.02
_MIN_ROWS_FOR_A_PATTERN = 8


class EdgeListReader:
    """Works out the form of a text file, and iterates over its edges as `NumberedRow`s."""

    def __init__(self, file: DataFile, options: EdgeFileOptions, callbacks: ReadCallbacks) -> None:
        self._file = file
        self._options = options
        self._callbacks = callbacks

        numbered_lines = enumerate(itertools.islice(read_lines(file), SAMPLE_ROWS), 1)
        lines = {number: line for number, line in numbered_lines if line.strip()}
        self._first_line = next(iter(lines.values()), "")
        is_matrix_market = self._first_line.startswith("%%MatrixMarket")
        data_lines = {n: line for n, line in lines.items() if not line.startswith(_COMMENT_MARKS)}
        if is_matrix_market and data_lines:
            del data_lines[min(data_lines)]  # This line gives the size of the matrix.
        if not data_lines:  # Every edge may start with a hashtag, such as `#python`.
            data_lines = {n: line for n, line in lines.items() if line[1:2].strip("#% ")}
        self._is_rdf = not options.columns and any(map(_RDF_TRIPLE.fullmatch, data_lines.values()))
        self._delimiter = _guess_delimiter(list(data_lines.values()))

        rows = {number: self._split(line) for number, line in data_lines.items()}
        self._sample = {number: cells for number, cells in rows.items() if cells}  # By line number.
        self._sampled_cells = {pair for cells in self._sample.values() for pair in enumerate(cells)}
        self._lines_to_skip = min(self._sample) - 1 if is_matrix_market else 0
        self._header: list[str] | None = None
        self._width = 0  # The number of cells in a row.
        self._edge_columns: list[int] = []  # Indices of the source, any relation, and the target.
        if self._sample and not self._is_rdf:
            self._choose_columns()

    def __iter__(self) -> Iterator[NumberedRow]:
        if self._is_rdf:
            yield from self._read_triples()
            return
        header = [fold_name(name) for name in self._header or ()]
        header_names = set(header)
        columns = self._edge_columns
        rows = read_delimited_rows(
            self._file, self._callbacks, self._delimiter, self._width, self._should_skip
        )
        for number, row in rows:
            if header and fold_name(row[0].lstrip(_BOM)) in header_names:
                names = [fold_name(cell) for cell in _clean_cells(row)]
                if set(names) == header_names:
                    # Concatenated files each bring their header, perhaps in another order.
                    columns = [names.index(header[n]) for n in self._edge_columns]
                    continue
            yield number, [row[n].lstrip(_BOM).strip() for n in columns]

    def check_unambiguous(self, has_types: bool) -> None:
        """Raises an `InputError` if the guessed header, column order or ids may well be wrong.

        Args:
            has_types: Whether the settings list the relations with their entity types.
        """
        is_bipartite = self._first_line.split()[:2] == ["%", "bip"]  # As KONECT marks it.
        if is_bipartite and not has_types:
            raise self._error(
                1,
                "the graph is bipartite, so its two sides number their ids apart. Add "
                "data.train.relations=[{name: edge, lhs: left, rhs: right}].",
            )
        rows = {n: cells for n, cells in self._sample.items() if len(cells) == self._width}
        if self._is_rdf or self._options.columns or not rows:
            return
        edges = [[cells[n] for n in self._edge_columns] for cells in rows.values()]
        first, *rest = edges
        may_be_header = self._header is None and self._options.header is None
        if may_be_header and _looks_like_a_header(first, rest):
            raise self._error(
                min(rows),
                f"is {', '.join(map(repr, first))} a header? If so, name its source, any relation "
                f"and its target, as in data.train.columns=[{','.join(first)}]. If it is an edge, "
                "add data.train.header=false.",
            )

        has_named_ends = self._header is not None and names_both_ends(self._header, self._options)
        if has_named_ends or has_types or len(first) != 3:
            return
        order = _likelier_order(edges)
        if order is None:
            return
        if self._header is None:
            advice = (
                f"Add data.train.header=false, and data.train.columns=[{order}] or [lhs,rel,rhs]."
            )
        else:
            advice = (
                "Name the source's, any relation's and the target's columns, as in "
                "data.train.columns=[0,1]."
            )
        raise self._error(
            min(rows),
            f"the middle of {' '.join(first)!r:.80} does not look like a relation. {advice}",
        )

    def _split(self, line: str) -> list[str]:
        return _clean_cells(split_cells(line, self._delimiter))

    def _error(self, line_number: int, cause: str) -> oarlock.InputError:
        return oarlock.InputError(f"{self._file.path}, line {line_number}: {cause}")

    def _choose_columns(self) -> None:
        """Finds the header, if there is one, the width of a row, and the columns of an edge."""
        options = self._options
        if options.columns_give_order:
            columns = list(options.columns or ())
            self._width = len(columns)
            self._edge_columns = [columns.index(name) for name in options.edge_column_names or ()]
            return
        first_number, first_row = next(iter(self._sample.items()))
        self._width = len(first_row)
        may_have_header = options.header is not False
        header_number = self._find_header_line() if may_have_header else None
        if header_number is not None:
            header = self._take_header(header_number)
            self._edge_columns = self._columns_in_header(header, header_number)
        elif may_have_header and first_row in _PANDAS_HEADERS:
            self._take_header(first_number)
            self._edge_columns = list(range(1, len(first_row)))
        elif options.header or options.columns:
            # The settings promise a header, and there is none. This raises the error that says so.
            self._columns_in_header(first_row, first_number)
        elif len(first_row) == 3 and _ends_in_weights(self._sample_rows_of_width(3)):
            self._edge_columns = [0, 1]
        elif len(first_row) in (2, 3):
            self._edge_columns = list(range(len(first_row)))
        else:
            fields = "1 field" if len(first_row) == 1 else f"{len(first_row)} fields"
            raise self._error(
                first_number, f"the row has {fields}, and an edge 2 or 3. {COLUMNS_HINT}"
            )

    def _sample_rows_of_width(self, width: int) -> _Rows:
        return [cells for cells in self._sample.values() if len(cells) == width]

    def _take_header(self, line_number: int) -> list[str]:
        """Returns a line's cells as the header, and drops the lines up to it from `_sample`."""
        self._header = self._sample[line_number]
        self._width = len(self._header)
        self._lines_to_skip = line_number
        self._sample = {n: cells for n, cells in self._sample.items() if n > line_number}
        return self._header

    def _columns_in_header(self, header: list[str], line_number: int) -> list[int]:
        """Returns the columns of an edge according to a header, or raises an `InputError`."""

        def sample_values(index: int) -> set[str]:
            rows = (row for row in self._sample.values() if row != header)
            return {row[index] for row in rows if index < len(row) and row[index]}

        where = f"{self._file.path}, line {line_number}"
        return find_edge_columns(header, self._options, sample_values, where)

    def _find_header_line(self) -> int | None:
        """Returns the number of the header's line, or None if the file has no header.

        The candidate is the first row that has names for the source and the target. But words such
        as `head` and `tail` can be entities too, so it may just be an edge.
        """
        top_rows = list(self._sample.items())[:_MAX_ROWS_TO_HEADER]
        candidates = (n for n, cells in top_rows if names_both_ends(cells, self._options))
        number = next(candidates, None)
        if number is None or self._options.header or self._options.columns:
            return number
        names = self._sample[number]
        # Two things suggest that the candidate is an edge: rows of the same width stand above it,
        # or its cells also occur in other rows.
        rows_above = [cells for n, cells in top_rows if n < number and len(cells) == len(names)]
        other_rows = [cells for cells in self._sample.values() if set(cells) != set(names)]
        recurring = set(names) & {cell for cells in other_rows for cell in cells if cell}
        if len(names) > 3 or not (rows_above or recurring):
            return number
        relations = {cells[1] for cells in other_rows if len(cells) == 3}
        if len(names) == 3 and names[1] in relations:
            return None
        if len(rows_above) > 1 and (recurring or not self._is_usable_header(names, number)):
            return None
        raise self._error(
            number,
            f"is {', '.join(map(repr, names))} the header, or an edge? Add data.train.header=true, "
            "which leaves out any lines above it, or data.train.header=false.",
        )

    def _is_usable_header(self, names: list[str], line_number: int) -> bool:
        try:
            return bool(self._columns_in_header(names, line_number))
        except oarlock.InputError:
            return False

    def _should_skip(self, number: int, line: str) -> bool:
        """Returns whether a line is a comment, or stands before the first edge.

        Comments start with `#` or `%`, but so may an id. A line that starts with one of these is
        therefore kept as an edge if it has the right number of cells, has no space after the `#` or
        `%`, and is not a header that has been commented out.
        """
        line = line.lstrip(_BOM)
        if number <= self._lines_to_skip:
            return True
        if not line.startswith(_COMMENT_MARKS):
            return False
        cells = self._split(line)
        looks_like_comment = line.lstrip("#%")[:1] == " " or not line.strip("#% ")
        if len(cells) != self._width:
            return looks_like_comment or number < min(self._sample, default=0)
        # The line's cells, other than its first, that a sampled edge also has in the same column.
        known_cells = [
            cell for n, cell in enumerate(cells) if n and (n, cell) in self._sampled_cells
        ]
        if not looks_like_comment:
            without_mark = [cells[0][1:], *cells[1:]]
            return not known_cells and names_both_ends(without_mark, self._options)
        # Where spaces are the delimiter, a number in a comment can match an id by chance.
        if any(self._delimiter != " " or not is_number(cell) for cell in known_cells):
            raise self._error(
                number,
                f"is {line!r:.60} a comment, or an edge? Delete it, or put its first id in quotes.",
            )
        return True

    def _read_triples(self) -> Iterator[NumberedRow]:
        """Yields the edges of an N-Triples file, with each term as it is written."""
        for number, line in enumerate(read_lines(self._file, self._callbacks), 1):
            triple = _RDF_TRIPLE.fullmatch(line.lstrip(_BOM))
            if triple:
                yield number, list(triple.groups())
            elif line.strip()[:1] not in ("", "#"):
                raise self._error(number, "not N-Triples, as other lines are.")


def _clean_cells(cells: Sequence[str]) -> list[str]:
    """Strips spaces and byte-order marks from the cells, and drops empty cells at the end.

    Concatenated files keep their byte-order marks, and spreadsheets pad their rows.
    """
    cleaned = [cell.lstrip(_BOM).strip() for cell in cells]
    while cleaned and not cleaned[-1]:
        cleaned.pop()
    return cleaned


def _guess_delimiter(lines: Sequence[str]) -> str:
    """Returns the delimiter that splits the most lines into the same number of cells.

    A tab wins if at least half of the lines have one, and a space is the last resort. The ids
    themselves may contain any of the delimiters that are not chosen.
    """
    if 2 * sum("\t" in line.strip() for line in lines) >= len(lines):
        return "\t"
    fits = {}
    for delimiter in ",;|":
        widths = Counter(len(split_cells(line, delimiter)) for line in lines)
        unsplit_lines = widths.pop(1, 0)
        if 2 * unsplit_lines <= len(lines) and widths:
            width, line_count = widths.most_common(1)[0]
            fits[delimiter] = (line_count, width)
    return max(fits, key=lambda delimiter: fits[delimiter], default=" ")


def _ends_in_weights(rows: _Rows) -> bool:
    """Returns whether rows of three cells are clearly `source, target, weight`.

    The last column must hold fractional numbers, and the first two must hold ids of the same kind.
    """
    first, middle, last = (set(column) for column in zip(*rows, strict=True))
    if not has_fractions(last):
        return False
    are_similar = bool(first & middle) or all(map(str.isdecimal, first | middle))
    return are_similar and (len(middle) > 1 or len(rows) == 1)


def _looks_like_a_header(first: Sequence[str], rest: _Rows) -> bool:
    """Returns whether the first row differs from the rest in every column, as edges seldom do."""
    columns = [Counter(map(_digit_pattern, column)) for column in zip(*rest, strict=True)]
    if not rest:
        return False
    if any(_digit_pattern(cell) in column for cell, column in zip(first, columns, strict=True)):
        return False
    if list(first) == [str(n) for n in range(len(first))]:  # pandas's default column names.
        return True
    if not all(map(_COLUMN_NAME.fullmatch, first)):
        return False
    if all(_HEADER_WORDS.intersection(re.findall("[a-z]+", cell.lower())) for cell in first):
        return True
    for cell, column in zip(first, columns, strict=True):
        if len(rest) > 1 and not _has_digit(cell) and all(map(_has_digit, column)):
            return True
    # The share of a column's values that occur once estimates the chance of meeting a new value.
    chances = [(list(column.values()).count(1) + 1) / (len(rest) + 1) for column in columns]
    return math.prod(chances) < _HEADER_CHANCE_THRESHOLD


def _digit_pattern(cell: str) -> str:
    """Returns the cell with each run of digits as `0`, so that `Q42` and `Q7` count as alike."""
    return re.sub(r"\d+", "0", cell)


def _has_digit(cell: str) -> bool:
    return any(map(str.isdigit, cell))


def _likelier_order(rows: _Rows) -> str | None:
    """Returns a likelier order of three columns, such as `lhs,rhs,weight`, or None for the usual.

    The usual order is `lhs,rel,rhs`. It is doubted if the middle column does not look like
    relations, which have few distinct values and share none with the columns of entities.
    """
    first, middle, last = (set(column) for column in zip(*rows, strict=True))
    last_is_numeric = all(map(is_number, last))
    both_are_numeric = last_is_numeric and all(map(is_number, middle))
    entities_first = "lhs,rhs,weight" if last_is_numeric else "lhs,rhs,rel"
    if has_fractions(last):
        return entities_first
    if len(middle) == 1 and not both_are_numeric:
        return None
    first_counts_rows = all(row[0] == str(n) for n, row in enumerate(rows))
    if len(rows) >= _MIN_ROWS_FOR_A_PATTERN and len(middle) > 1 and first_counts_rows:
        return "index,lhs,rhs"
    if len(middle) > 1 and not first & last:
        # Two columns are taken for entities if they share at least a quarter of the distinct values
        # of the column that has fewer.
        if 4 * len(first & middle) >= min(len(first), len(middle)):
            return entities_first
        if 4 * len(middle & last) >= min(len(middle), len(last)):
            return "rel,lhs,rhs"
    if both_are_numeric:
        middle_is_small = 2 * len(middle) <= len(last) and 4 * len(middle) <= max(len(rows), 4)
        return None if middle_is_small else entities_first
    middle_is_large = len(middle) >= max(2 * len(last), _MIN_ROWS_FOR_A_PATTERN)
    return entities_first if middle_is_large else None
