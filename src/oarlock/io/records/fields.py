"""Defines a record, and finds the fields that a caller asks for among those that a file has."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from oarlock.errors import InputError


class Record(NamedTuple):
    """One row of a table or one JSON object, with its location in the file for error messages.

    Attributes:
        values: The fields, under the names that the caller asked for. An optional field may be
            absent or None.
        path: The file that the record came from.
        number: The line on which the record begins, or its row. Both count from 1.
        unit: What `number` counts: "line" in a text file, and "row" in Parquet or Arrow.
    """

    values: dict[str, Any]
    path: Path
    number: int
    unit: str = "line"

    @property
    def where(self) -> str:
        """The record's location, such as `data.csv, line 7`."""
        return f"{self.path}, {self.unit} {self.number}"

    def error(self, cause: str) -> InputError:
        """Returns an error that gives the record's location and then `cause`."""
        return InputError(f"{self.where}: {cause}.")

    def text(self, name: str) -> str:
        """Returns the field `name` as text, by the rules of `as_text`."""
        return self.as_text(self.values[name], f"'{name}'")

    def as_text(self, value: object, what: str) -> str:
        """Converts a value from this record to text. Numbers are spelled out, and bytes are UTF-8.

        Any other value is an error. `what` is what its message calls the value, such as "'text'".
        """
        try:
            if isinstance(value, str):
                if not value.isascii():
                    value.encode()  # This raises for a lone surrogate, which JSON allows.
                return value
            if isinstance(value, bytes):
                return value.decode()
        except UnicodeError as error:
            raise self.error(f"{what} is not valid Unicode: {error}") from None
        if type(value) in (int, float) and value == value:  # A NaN does not equal itself.
            return str(value)
        shown = "null" if value is None else f"{value!r:.60}"
        raise self.error(f"{what} is {shown}, not text")


class JsonObject(dict[str, Any]):
    """An object that a Parquet or Arrow file stored as JSON text.

    Such an object has only the keys that its author wrote, so a null in it is real data. An Arrow
    struct, by contrast, also has the keys of every other row, with nulls for their values. This
    class lets a caller tell the two apart.
    """


def fold_name(name: str) -> str:
    """Returns the form in which field names are compared: without case or surrounding spaces."""
    return name.strip().casefold()


@dataclass(frozen=True)
class FieldSelector:
    """Says which fields to read from a file.

    Attributes:
        choices: Alternative lists of fields, such as `[["question", "answer"], ["text"]]`. Each
            list is called a choice. The first choice for which the file has every field is read
            from all of its records.
        optional: Further fields, which are read where they exist.
        hint: Advice to add to the error for a missing field.
        takes_all: Whether all other fields are read too. Each record of a JSON file may then match
            a different choice.
    """

    choices: Sequence[Sequence[str]]
    optional: Sequence[str] = ()
    hint: str = ""
    takes_all: bool = False

    def find_choice(self, names: Iterable[str]) -> Sequence[str] | None:
        """Returns the first list in `choices` whose fields are all among `names`, or None."""
        present = set(map(fold_name, names))
        for choice in self.choices:
            if present.issuperset(map(fold_name, choice)):
                return choice
        return None

    def locate_fields(self, names: Sequence[str], where: str) -> dict[str, int]:
        """Returns the index of each field to read in `names`, which are a file's columns or keys.

        A name that matches exactly is preferred to one that differs in letter case. Error messages
        begin with `where`, such as `data.csv, line 1`.
        """
        choice = self.find_choice(names)
        if choice is None:
            raise self.missing_field_error(names, where)
        indices = {}
        for field in (*choice, *self.optional):
            matches = [n for n, name in enumerate(names) if name == field]
            if not matches:
                matches = [n for n, name in enumerate(names) if fold_name(name) == fold_name(field)]
            if len(matches) > 1:
                raise InputError(f"{where}: {len(matches)} fields are named '{field}'.")
            if matches:
                indices[field] = matches[0]
        if self.takes_all:
            taken = set(indices.values())
            indices |= {
                name: index
                for index, name in enumerate(names)
                if index not in taken and name not in indices
            }
        return indices

    def missing_field_error(self, names: Sequence[str], where: str) -> InputError:
        """Returns the error for a file whose fields, `names`, match none of the choices."""
        wanted = " or ".join(" with ".join(map(repr, choice)) for choice in self.choices)
        present = ", ".join(f"'{name:.40}'" for name in names[:20]) or "none"
        return InputError(
            f"{where}: there is no field {wanted}. It has: {present}. {self.hint}".strip()
        )
