"""CSV and TSV as spreadsheets and scripts write them. Every value stays text."""

import csv
import itertools
from collections import deque
from collections.abc import Callable, Iterator

import oarlock
from oarlock.io.records.fields import FieldSelector, Record, fold_name
from oarlock.io.records.formats import DataFile
from oarlock.io.records.streams import (
    MOST_CHARACTERS,
    ReadCallbacks,
    read_lines,
    record_too_long_error,
)

_DELIMITERS = "\t,;|"
_NO_DELIMITER = "\x1f"
_LINES_FOR_A_TITLE = 30


class _Lines:
    """Feeds the parser, and keeps the lines of the row that it is reading."""

    def __init__(
        self,
        file: DataFile,
        watcher: ReadCallbacks,
        is_left_out: Callable[[int, str], bool] | None = None,
    ) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), 2 * MOST_CHARACTERS))
        self.path = file.path
        self._source = read_lines(file, watcher)
        if is_left_out is not None:
            numbered = enumerate(self._source, 1)
            self._source = ("" if is_left_out(n, line) else line for n, line in numbered)
        self.ahead = deque(itertools.islice(self._source, _LINES_FOR_A_TITLE))
        self.taken: list[str] = []
        self.first = 1
        self._size = 0

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        self.taken.append(self.ahead.popleft() if self.ahead else next(self._source))
        self._size += len(self.taken[-1]) + 1
        if self._size > MOST_CHARACTERS:
            raise record_too_long_error(
                f"{self.path}, line {self.first}", "Is a closing quote missing"
            )
        return self.taken[-1] + "\n"

    def next_row(self) -> None:
        self.first = self.first + len(self.taken)
        self.taken = []
        self._size = 0


def _unquoted(lines: _Lines) -> list[str]:
    """The first of the lines that were taken. The others are read again."""
    lines.ahead.extendleft(reversed(lines.taken[1:]))
    del lines.taken[1:]
    return lines.taken[0].split("\t")


def _rows(
    lines: _Lines, width: int, delimiter: str, is_spaced: bool
) -> Iterator[tuple[int, list[str]]]:
    """Those that are not blank, with the line on which each begins."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    while True:
        lines.next_row()
        try:
            row = next(reader, None)
        except csv.Error as error:
            if delimiter != "\t":
                raise oarlock.InputError(
                    f"{lines.path}, line {lines.first}: a quote is not closed, or text follows it "
                    f'({error}). Within quotes, write a quote as "".'
                ) from None
            # Most programs that write tabs know nothing of quoting.
            row = _unquoted(lines)
        if row is None:
            return
        tabs = {line.count("\t") for line in lines.taken}
        if delimiter == "\t" and len(lines.taken) > 1 and tabs == {width - 1} != {0}:
            row = _unquoted(lines)  # Each line is a whole row, so its quotes are only text.
        if any(map(str.strip, row)):
            yield lines.first, row


def split_cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _bare(cells: list[str]) -> list[str]:
    return [fold_name(cell[:200].lstrip("\ufeff").strip('"')) for cell in cells]


def _as_header(line: str, wanted: FieldSelector) -> tuple[list[str], str] | None:
    delimiters = *(d for d in _DELIMITERS if d in line), _NO_DELIMITER
    splits = ((split_cells(line, delimiter), delimiter) for delimiter in delimiters)
    return next((split for split in splits if wanted.find_choice(split[0])), None)


def _is_title(names: list[str], lines: _Lines, wanted: FieldSelector) -> bool:
    """A title may have a field's name in it. Then the next line is a header, and a likelier one."""
    below = _as_header(next(filter(str.strip, lines.ahead), ""), wanted)

    def are_names(cells: list[str]) -> bool:
        return all(cell.strip()[:1].isalpha() for cell in cells)

    return bool(
        below and are_names(below[0]) and (len(below[0]) > len(names) or not are_names(names))
    )


def _refuse_rows_above(lines: _Lines, names: list[str], delimiter: str) -> None:
    """Lines that run right up to a header, and have its width, are likelier data than a title."""
    widths = [sum(map(bool, split_cells(line, delimiter))) for line in lines.taken[-3:-1]]
    if widths == [sum(map(bool, names))] * 2:
        raise oarlock.InputError(
            f"{lines.path}, line {len(lines.taken)}: is this the header? The lines above it look "
            "like rows. Put the header on the first line."
        )


def _find_header(
    lines: _Lines, wanted: FieldSelector, watcher: ReadCallbacks
) -> tuple[list[str], str]:
    """The first line that names the wanted fields, and the delimiter with which it does."""
    above: list[str] = []
    while lines.ahead:
        line = next(lines).removesuffix("\n")
        if (found := _as_header(line, wanted)) and not _is_title(found[0], lines, wanted):
            if above:
                _refuse_rows_above(lines, *found)
                watcher.warn(
                    f"{lines.path}: the header is on line {len(lines.taken)}. "
                    f"What is above it was left out: {above[0]!r:.60}"
                )
            return found
        above += [line] if line.strip(_DELIMITERS + " ") not in ("", "sep=") else []
    splits = (split_cells(line, delimiter) for line in above[:5] for delimiter in _DELIMITERS)
    names = max(splits, key=lambda cells: sum(c.isidentifier() for c in cells), default=[])
    raise wanted.missing_field_error(names, f"{lines.path}, line 1")


def _find_delimiter(lines: _Lines, width: int, watcher: ReadCallbacks) -> str:
    """For a file with no header, by its first row. Comments above that are passed over."""
    while lines.ahead and (not lines.ahead[0].strip() or lines.ahead[0][:2] in ("# ", "#")):
        if line := next(lines).strip():
            watcher.warn(f"{lines.path}: the comment {line!r:.60} was left out.")
    first = lines.ahead[0] if lines.ahead else ""
    present = ["\t"] if "\t" in first else [d for d in _DELIMITERS if d in first] or [" "]
    fits = (d for d in present if len(split_cells(first.rstrip(d + " "), d)) == width)
    return next(fits, present[0])


def read_delimited_rows(
    file: DataFile,
    watcher: ReadCallbacks,
    delimiter: str,
    width: int,
    is_left_out: Callable[[int, str], bool],
) -> Iterator[tuple[int, list[str]]]:
    """Yields each row with its line. `is_left_out` gets each line's number and text beforehand."""
    lines = _Lines(file, watcher, is_left_out)
    for line, row in _rows(lines, width, delimiter, is_spaced=True):
        _check_width(lines, row, width, width, delimiter)
        yield line, row


def _check_width(lines: _Lines, row: list[str], least: int, most: int, delimiter: str) -> None:
    if len(row) < least or any(map(str.strip, row[most:])):
        raise oarlock.InputError(
            f"{lines.path}, line {lines.first}: the row has {len(row)} fields, and should have "
            f"{least}. Put quotes around text that holds {delimiter!r} or a line break."
        )


def read_csv_records(
    file: DataFile, wanted: FieldSelector, watcher: ReadCallbacks, header: bool
) -> Iterator[Record]:
    path = file.path
    lines = _Lines(file, watcher)
    first = next(filter(str.strip, lines.ahead), None)
    if first is None and len(lines.ahead) < _LINES_FOR_A_TITLE:
        return
    if header:
        names, delimiter = _find_header(lines, wanted, watcher)
    else:
        names = list(wanted.choices[0])
        delimiter = _find_delimiter(lines, len(names), watcher)
    places = wanted.locate_fields(names, f"{path}, line {len(lines.taken)}")
    width = max(n for n, name in enumerate(names) if name.strip()) + 1
    # Only the header can show that a space after each delimiter is no part of the text.
    is_spaced = delimiter == " " or (header and f"{delimiter} " in lines.taken[-1])
    known = set(_bare(names))
    for line, row in _rows(lines, width, delimiter, is_spaced):
        _check_width(lines, row, width, len(names), delimiter)
        # Files that were joined with `cat` each bring a header, perhaps in another order.
        may_be_header = header and (width > 1 or row[0].startswith("\ufeff"))
        if may_be_header and _bare(row[:1])[0] in known and set(again := _bare(row)) == known:
            places = wanted.locate_fields(again, f"{path}, line {line}")
            watcher.warn(f"{path}, line {line}: the header comes again, and was left out.")
        else:
            yield Record({field: row[n] for field, n in places.items()}, path, line)
