"""Reads records from JSON Lines files and JSON arrays, one record at a time.

The content of a file, and not its suffix, decides which of the two it is.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import replace

from oarlock.errors import InputError
from oarlock.io.records.fields import FieldSelector, Record
from oarlock.io.records.formats import DataFile
from oarlock.io.records.streams import (
    MAX_RECORD_CHARACTERS,
    ReadCallbacks,
    read_text_blocks,
    record_too_long_error,
)

# Files that were joined with `cat` have byte-order marks between their records.
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
# A parse error within this many characters of the buffer's end may only mean that the buffer ends
# in the middle of a literal such as `-Infinity`, or of an escape sequence.
_LONGEST_LITERAL = 16
_raw_decode = json.JSONDecoder().raw_decode

_NumberedValues = Iterator[tuple[int, object]]
"""Pairs of a line number and the JSON value that begins on that line."""


def read_json_records(
    file: DataFile, selector: FieldSelector, callbacks: ReadCallbacks
) -> Iterator[Record]:
    """Yields the selected fields of each JSON object. A bare string is a record of one field."""
    path = file.path
    names: list[str] | None = None
    values = _top_level_values(_JsonScanner(file, callbacks))
    for line, value in _unwrap_records(values, selector):
        if isinstance(value, str) and len(selector.choices[0]) == 1:
            value = {selector.choices[0][0]: value}
        if not isinstance(value, dict):
            raise InputError(f"{path}, line {line}: {value!r:.60} is not a JSON object.")
        if list(value) != names:
            names = list(value)
            indices = selector.locate_fields(names, f"{path}, line {line}")
            if not selector.takes_all:  # All later records must have the same required fields.
                selector = replace(selector, choices=[selector.find_choice(names) or ()])
        yield Record({field: value[names[index]] for field, index in indices.items()}, path, line)


class _JsonScanner:
    """Parses JSON values from a file one after another, and buffers only as much as one needs."""

    def __init__(self, file: DataFile, callbacks: ReadCallbacks) -> None:
        self._path = file.path
        self._blocks = read_text_blocks(file, callbacks)
        self._buffer = ""
        self._offset = 0
        self.line = 1

    @property
    def where(self) -> str:
        """The current file and line, for error messages."""
        return f"{self._path}, line {self.line}"

    def error(self, cause: str) -> InputError:
        """Returns the error for invalid JSON at the current line."""
        return InputError(f"{self.where}: not valid JSON. {cause}.")

    def peek(self) -> str:
        """Skips white space, and returns the next character, or "" at the end of the file."""
        while not (match := _NOT_SPACE.search(self._buffer, self._offset)):
            self._advance_to(len(self._buffer))
            if not self._read_more(1):
                return ""
        self._advance_to(match.start())
        return match[0]

    def accept(self, character: str) -> bool:
        """Consumes `character` if it comes next, and returns whether it did."""
        is_next = self.peek() == character
        if is_next:
            self._offset += 1
        return is_next

    def read_value(self) -> object:
        """Parses the next value. The buffer is doubled until it holds all of the value."""
        while True:
            buffered = len(self._buffer) - self._offset
            try:
                value, end = _raw_decode(self._buffer, self._offset)
            except json.JSONDecodeError as error:
                is_near_end = error.pos > len(self._buffer) - _LONGEST_LITERAL
                may_continue = _is_unterminated_string(error) or is_near_end
                if may_continue and buffered > MAX_RECORD_CHARACTERS:
                    raise record_too_long_error(self.where) from None
                if may_continue and self._read_more(buffered):
                    continue
                raise self.error(self._explain(error)) from None
            except (RecursionError, ValueError) as error:
                raise self.error(str(error)) from None
            if end - self._offset > MAX_RECORD_CHARACTERS:
                raise record_too_long_error(self.where)
            self._advance_to(end)
            return value

    def _read_more(self, count: int) -> bool:
        """Buffers `count` or more further characters. Returns False if the file had none left."""
        blocks = []
        while count > 0 and (block := next(self._blocks, "")):
            blocks.append(block)
            count -= len(block)
        if blocks:
            self._buffer = "".join([self._buffer[self._offset :], *blocks])
            self._offset = 0
        return bool(blocks)

    def _advance_to(self, offset: int) -> None:
        self.line += self._buffer.count("\n", self._offset, offset)
        self._offset = offset

    def _explain(self, error: json.JSONDecodeError) -> str:
        """Rewords the decoder's error, and adds its line if the record began on an earlier one."""
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        if _is_line_break_in_string(error):
            cause = "The line ends within a string"
        lines_further = self._buffer.count("\n", self._offset, error.pos)
        if lines_further:
            cause += f" on line {self.line + lines_further}"
        return cause


def _is_unterminated_string(error: json.JSONDecodeError) -> bool:
    """Returns whether the text ended within a string. Only the error's wording shows this."""
    return error.msg.startswith("Unterminated")


def _is_line_break_in_string(error: json.JSONDecodeError) -> bool:
    """Returns whether a string holds a raw line break. Only the error's wording shows this."""
    return error.msg.startswith("Invalid control") and error.doc[error.pos] == "\n"


def _top_level_values(scanner: _JsonScanner) -> _NumberedValues:
    """Yields a file's values in turn. A top-level array is replaced by its items."""
    while scanner.peek():
        if not scanner.accept("["):
            yield scanner.line, scanner.read_value()
            continue
        while not scanner.accept("]"):
            if not scanner.peek():
                raise scanner.error("The file ends within the array")
            yield scanner.line, scanner.read_value()
            if not scanner.accept(",") and scanner.peek() not in ("]", ""):
                raise scanner.error("Expecting ',' or ']'")


def _unwrap_records(values: _NumberedValues, selector: FieldSelector) -> _NumberedValues:
    """Replaces an object such as `{"version": 2, "data": [...]}` by the items of its only list."""
    for line, value in values:
        records = [value]
        if isinstance(value, dict) and selector.find_choice(value) is None:
            lists = [item for item in value.values() if isinstance(item, list) and item]
            if len(lists) == 1 and type(lists[0][0]) is dict and selector.find_choice(lists[0][0]):
                records = lists[0]
        for record in records:
            yield line, record
