"""JSON Lines and JSON arrays, a record at a time. The content says which of them a file is."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import oarlock
from oarlock.io.records.fields import FieldSelector, Record
from oarlock.io.records.formats import DataFile
from oarlock.io.records.streams import (
    MOST_CHARACTERS,
    ReadCallbacks,
    read_text_blocks,
    record_too_long_error,
)

# Files that were joined with `cat` have byte-order marks between their records.
_CONTENT = re.compile(r"[^\s\ufeff]")
_LONGEST_WORD = 16
_decode = json.JSONDecoder().raw_decode


class _Scanner:
    def __init__(self, file: DataFile, watcher: ReadCallbacks) -> None:
        self._path = file.path
        self._blocks = read_text_blocks(file, watcher)
        self._text = ""
        self._place = 0
        self.line = 1

    def _read(self, least: int) -> bool:
        """Adds at least so many characters, and says whether there were any left."""
        blocks = []
        while least > 0 and (block := next(self._blocks, "")):
            blocks.append(block)
            least -= len(block)
        if blocks:
            self._text = "".join([self._text[self._place :], *blocks])
            self._place = 0
        return bool(blocks)

    def _move_to(self, place: int) -> None:
        self.line += self._text.count("\n", self._place, place)
        self._place = place

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while not (found := _CONTENT.search(self._text, self._place)):
            self._move_to(len(self._text))
            if not self._read(1):
                return ""
        self._move_to(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        is_next = self.peek() == character
        self._place += is_next
        return is_next

    def value(self) -> Any:
        while True:
            held = len(self._text) - self._place
            try:
                value, end = _decode(self._text, self._place)
            except json.JSONDecodeError as error:
                is_open = error.msg.startswith("Unterminated")
                may_go_on = is_open or error.pos > len(self._text) - _LONGEST_WORD
                if may_go_on and held > MOST_CHARACTERS:
                    raise record_too_long_error(self.where) from None
                if may_go_on and self._read(held):
                    continue
                raise self.error(self._explained(error)) from None
            except (RecursionError, ValueError) as error:
                raise self.error(str(error)) from None
            if end - self._place > MOST_CHARACTERS:
                raise record_too_long_error(self.where)
            self._move_to(end)
            return value

    def _explained(self, error: json.JSONDecodeError) -> str:
        later = self._text.count("\n", self._place, error.pos)
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        if cause.startswith("Invalid control") and self._text[error.pos] == "\n":
            cause = "The line ends within a string"
        return cause + (f" on line {self.line + later}" if later else "")

    @property
    def where(self) -> str:
        return f"{self._path}, line {self.line}"

    def error(self, cause: str) -> oarlock.InputError:
        return oarlock.InputError(f"{self.where}: not valid JSON. {cause}.")


def _values(scanner: _Scanner) -> Iterator[tuple[int, Any]]:
    while scanner.peek():
        if not scanner.take("["):
            yield scanner.line, scanner.value()
            continue
        while not scanner.take("]"):
            if not scanner.peek():
                raise scanner.error("The file ends within the array")
            yield scanner.line, scanner.value()
            if not scanner.take(",") and scanner.peek() not in ("]", ""):
                raise scanner.error("Expecting ',' or ']'")


def _unwrapped(
    values: Iterator[tuple[int, Any]], wanted: FieldSelector
) -> Iterator[tuple[int, Any]]:
    """An object may hold the records in its only list, as in `{"version": 2, "data": [...]}`."""
    for line, value in values:
        records = [value]
        if isinstance(value, dict) and wanted.find_choice(value) is None:
            lists = [item for item in value.values() if isinstance(item, list) and item]
            if len(lists) == 1 and type(lists[0][0]) is dict and wanted.find_choice(lists[0][0]):
                records = lists[0]
        yield from ((line, record) for record in records)


def read_json_records(
    file: DataFile, wanted: FieldSelector, watcher: ReadCallbacks
) -> Iterator[Record]:
    """A bare string stands for a record of one field."""
    path = file.path
    names: list[str] | None = None
    for line, value in _unwrapped(_values(_Scanner(file, watcher)), wanted):
        if isinstance(value, str) and len(wanted.choices[0]) == 1:
            value = {wanted.choices[0][0]: value}
        if not isinstance(value, dict):
            raise oarlock.InputError(f"{path}, line {line}: {value!r:.60} is not a JSON object.")
        if list(value) != names:
            names = list(value)
            places = wanted.locate_fields(names, f"{path}, line {line}")
            if not wanted.takes_all:
                wanted = replace(wanted, choices=[wanted.find_choice(names) or ()])
        yield Record({field: value[names[n]] for field, n in places.items()}, path, line)
