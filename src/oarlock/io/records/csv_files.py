"""Reads records from CSV and TSV files, as spreadsheets and scripts write them.

The delimiter is detected from the header line. There may be a title above the header, and the
header may be repeated where files were concatenated. Values stay strings, even if they are numbers.
"""

import csv
import itertools
from collections import deque
from collections.abc import Callable, Iterator

from oarlock.errors import InputError
from oarlock.io.records.fields import FieldSelector, Record, fold_name
from oarlock.io.records.formats import DataFile
from oarlock.io.records.streams import (
    MAX_RECORD_CHARACTERS,
    ReadCallbacks,
    read_lines,
    record_too_long_error,
)

_DELIMITERS = "\t,;|"
# A file of one column is split at this control character, which ordinary text does not have.
_NO_DELIMITER = "\x1f"
_HEADER_SEARCH_LINES = 30


def read_csv_records(
    file: DataFile, selector: FieldSelector, callbacks: ReadCallbacks, header: bool
) -> Iterator[Record]:
    """Yields the selected fields of each row of a table.

    If `header` is False, the columns are named by the first list in `selector.choices`.
    """
    path = file.path
    lines = _LineBuffer(file, callbacks)
    is_blank = not any(map(str.strip, lines.ahead))
    if is_blank and len(lines.ahead) < _HEADER_SEARCH_LINES:
        return
    if header:
        names, delimiter = _find_header(lines, selector, callbacks)
    else:
        names = list(selector.choices[0])
        delimiter = _find_delimiter(lines, len(names), callbacks)
    indices = selector.locate_fields(names, f"{path}, line {len(lines.taken)}")
    # A row need not have the unnamed columns at the end of the header.
    width = max(index for index, name in enumerate(names) if name.strip()) + 1
    # A space after a delimiter belongs to the cell, unless the header has one too, as in `a, b`.
    skip_spaces = delimiter == " " or (header and f"{delimiter} " in lines.taken[-1])
    header_names = set(map(_as_name, names))
    for line, row in _parse_rows(lines, width, delimiter, skip_spaces):
        _check_width(lines, row, width, len(names), delimiter)
        # Files that were joined with `cat` each bring a header, perhaps in another order.
        may_be_header = header and (width > 1 or row[0].startswith("\ufeff"))
        if may_be_header and _repeats_header(row, header_names):
            indices = selector.locate_fields(list(map(_as_name, row)), f"{path}, line {line}")
            callbacks.warn(f"{path}, line {line}: the header comes again, and was left out.")
        else:
            yield Record({field: row[index] for field, index in indices.items()}, path, line)


def read_delimited_rows(
    file: DataFile,
    callbacks: ReadCallbacks,
    delimiter: str,
    width: int,
    is_left_out: Callable[[int, str], bool],
) -> Iterator[tuple[int, list[str]]]:
    """Yields the line number and cells of each row, where the delimiter and width are known.

    `is_left_out` is called with each line's number and text before the line is parsed. A line for
    which it returns True is treated as blank.
    """
    lines = _LineBuffer(file, callbacks, is_left_out)
    for line, row in _parse_rows(lines, width, delimiter, skip_spaces=True):
        _check_width(lines, row, width, width, delimiter)
        yield line, row


def split_cells(line: str, delimiter: str) -> list[str]:
    """Splits one line into cells. It honours quotes, and skips spaces after a delimiter."""
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


class _LineBuffer:
    """An iterator that feeds lines to `csv.reader`, and can look ahead and take lines back.

    Attributes:
        ahead: Lines that have been read from the file, but not yet given out.
        taken: The lines given out since `start_row`. A quoted cell may span several.
        first_line: The number of the first line in `taken`.
    """

    def __init__(
        self,
        file: DataFile,
        callbacks: ReadCallbacks,
        is_left_out: Callable[[int, str], bool] | None = None,
    ) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD_CHARACTERS))
        self.path = file.path
        self._source = read_lines(file, callbacks)
        if is_left_out is not None:
            numbered = enumerate(self._source, 1)
            self._source = ("" if is_left_out(number, line) else line for number, line in numbered)
        self.ahead = deque(itertools.islice(self._source, _HEADER_SEARCH_LINES))
        self.taken: list[str] = []
        self.first_line = 1
        self._row_characters = 0

    def __iter__(self) -> "_LineBuffer":
        return self

    def __next__(self) -> str:
        line = self.ahead.popleft() if self.ahead else next(self._source)
        self.taken.append(line)
        self._row_characters += len(line) + 1
        if self._row_characters > MAX_RECORD_CHARACTERS:
            where = f"{self.path}, line {self.first_line}"
            raise record_too_long_error(where, "Is a closing quote missing")
        return line + "\n"

    def start_row(self) -> None:
        """Forgets the lines of the previous row."""
        self.first_line += len(self.taken)
        self.taken = []
        self._row_characters = 0

    def reread_without_quoting(self) -> list[str]:
        """Returns the row's first line split at its tabs, and puts the other lines back."""
        self.ahead.extendleft(reversed(self.taken[1:]))
        del self.taken[1:]
        return self.taken[0].split("\t")


def _parse_rows(
    lines: _LineBuffer, width: int, delimiter: str, skip_spaces: bool
) -> Iterator[tuple[int, list[str]]]:
    """Yields `(line, cells)` for each row that is not blank. The row begins on that line."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=skip_spaces, strict=True)
    while True:
        lines.start_row()
        try:
            row = next(reader, None)
        except csv.Error as error:
            if delimiter != "\t":
                raise InputError(
                    f"{lines.path}, line {lines.first_line}: a quote is not closed, or text "
                    f'follows it ({error}). Within quotes, write a quote as "".'
                ) from None
            # Most programs that write tabs know nothing of quoting.
            row = lines.reread_without_quoting()
        if row is None:
            return
        spans_lines = len(lines.taken) > 1
        if spans_lines and delimiter == "\t" and _are_whole_rows(lines.taken, width):
            row = lines.reread_without_quoting()  # Quotes in the text had joined several rows.
        if any(map(str.strip, row)):
            yield lines.first_line, row


def _are_whole_rows(lines: list[str], width: int) -> bool:
    """Returns whether each line alone has `width` tab-separated cells. False for one column."""
    return width != 1 and all(line.count("\t") == width - 1 for line in lines)


def _check_width(lines: _LineBuffer, row: list[str], least: int, most: int, delimiter: str) -> None:
    """Raises if a row has fewer than `least` cells, or any text after its first `most` cells."""
    if len(row) < least or any(map(str.strip, row[most:])):
        raise InputError(
            f"{lines.path}, line {lines.first_line}: the row has {len(row)} fields, and should "
            f"have {least}. Put quotes around text that holds {delimiter!r} or a line break."
        )


def _as_name(cell: str) -> str:
    """Returns the field that a cell would name, without a byte-order mark, quotes or case."""
    return fold_name(cell[:200].lstrip("\ufeff").strip('"'))


def _repeats_header(row: list[str], header_names: set[str]) -> bool:
    # The first cell is tested alone, because that rules out most rows cheaply.
    return _as_name(row[0]) in header_names and set(map(_as_name, row)) == header_names


def _find_header(
    lines: _LineBuffer, selector: FieldSelector, callbacks: ReadCallbacks
) -> tuple[list[str], str]:
    """Consumes the lines up to and including the header, which names the selected fields.

    Returns the header's cells, and the delimiter that separates them.
    """
    above: list[str] = []
    while lines.ahead:
        line = next(lines).removesuffix("\n")
        header = _parse_header(line, selector)
        if header and not _is_title(header[0], lines, selector):
            if above:
                _check_no_rows_above(lines, *header)
                callbacks.warn(
                    f"{lines.path}: the header is on line {len(lines.taken)}. "
                    f"What is above it was left out: {above[0]!r:.60}"
                )
            return header
        # Neither empty cells nor Excel's `sep=;` are worth a warning.
        if line.strip(_DELIMITERS + " ") not in ("", "sep="):
            above.append(line)
    # The error lists the cells of whichever line looks most like a header.
    candidates = (split_cells(line, delimiter) for line in above[:5] for delimiter in _DELIMITERS)
    names = max(candidates, key=lambda cells: sum(map(str.isidentifier, cells)), default=[])
    raise selector.missing_field_error(names, f"{lines.path}, line 1")


def _parse_header(line: str, selector: FieldSelector) -> tuple[list[str], str] | None:
    """Tries each delimiter on a line, until the line's cells include the selected fields.

    Returns those cells and that delimiter, or None if the line is not a header.
    """
    present = [delimiter for delimiter in _DELIMITERS if delimiter in line]
    for delimiter in (*present, _NO_DELIMITER):
        cells = split_cells(line, delimiter)
        if selector.find_choice(cells):
            return cells, delimiter
    return None


def _is_title(names: list[str], lines: _LineBuffer, selector: FieldSelector) -> bool:
    """Returns whether the line with the cells `names` is a title that only looks like a header.

    It is a title if the next line also names the selected fields, and is the likelier header. For
    that, each cell of the next line must begin with a letter. It must also have more cells than
    `names`, unless one of `names` does not begin with a letter.
    """
    next_line = next(filter(str.strip, lines.ahead), "")
    header_below = _parse_header(next_line, selector)
    if header_below is None:
        return False
    names_below, _ = header_below
    if not _look_like_names(names_below):
        return False
    return len(names_below) > len(names) or not _look_like_names(names)


def _look_like_names(cells: list[str]) -> bool:
    return all(cell.strip()[:1].isalpha() for cell in cells)


def _check_no_rows_above(lines: _LineBuffer, names: list[str], delimiter: str) -> None:
    """Raises if the two lines right above a header have its width, and so are probably data."""
    widths = [sum(map(bool, split_cells(line, delimiter))) for line in lines.taken[-3:-1]]
    header_width = sum(map(bool, names))
    if widths == [header_width, header_width]:
        raise InputError(
            f"{lines.path}, line {len(lines.taken)}: is this the header? The lines above it look "
            "like rows. Put the header on the first line."
        )


def _find_delimiter(lines: _LineBuffer, width: int, callbacks: ReadCallbacks) -> str:
    """Finds the delimiter of a file with no header from its first row, after skipping comments."""
    while lines.ahead and _is_blank_or_comment(lines.ahead[0]):
        comment = next(lines).strip()
        if comment:
            callbacks.warn(f"{lines.path}: the comment {comment!r:.60} was left out.")
    first_row = lines.ahead[0] if lines.ahead else ""
    if "\t" in first_row:
        candidates = ["\t"]
    else:
        candidates = [delimiter for delimiter in _DELIMITERS if delimiter in first_row] or [" "]
    for delimiter in candidates:
        if len(split_cells(first_row.rstrip(delimiter + " "), delimiter)) == width:
            return delimiter
    return candidates[0]


def _is_blank_or_comment(line: str) -> bool:
    return not line.strip() or line == "#" or line.startswith("# ")
