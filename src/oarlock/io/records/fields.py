"""A record, and how the fields that a caller wants are found among those of a file."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import oarlock


class Record(NamedTuple):
    values: dict[str, Any]
    """Under the names that were asked for. An optional field may be absent or None."""
    path: Path
    number: int
    unit: str = "line"

    @property
    def where(self) -> str:
        return f"{self.path}, {self.unit} {self.number}"

    def error(self, cause: str) -> oarlock.InputError:
        return oarlock.InputError(f"{self.where}: {cause}.")

    def text(self, name: str) -> str:
        return self.as_text(self.values[name], f"'{name}'")

    def as_text(self, value: Any, what: str) -> str:
        """Numbers are spelled out, and bytes are UTF-8."""
        try:
            if isinstance(value, str):
                if not value.isascii():
                    value.encode()  # JSON can spell half of a surrogate pair.
                return value
            if isinstance(value, bytes):
                return value.decode()
        except UnicodeError as error:
            raise self.error(f"{what} is not valid Unicode: {error}") from None
        if type(value) in (int, float) and value == value:
            return str(value)
        raise self.error(f"{what} is {'null' if value is None else f'{value!r:.60}'}, not text")


class JsonObject(dict[str, Any]):
    """An object that a table held as JSON, and so with no key that was not written."""


def fold_name(name: str) -> str:
    return name.strip().casefold()


@dataclass(frozen=True)
class FieldSelector:
    """Of the `choices`, the first whose fields a file has is read from all of its records."""

    choices: Sequence[Sequence[str]]
    optional: Sequence[str] = ()
    hint: str = ""
    takes_all: bool = False
    """Whether the other fields are read too, and each record of JSON has a choice of its own."""

    def find_choice(self, names: Iterable[str]) -> Sequence[str] | None:
        present = set(map(fold_name, names))
        return next((c for c in self.choices if present.issuperset(map(fold_name, c))), None)

    def locate_fields(self, names: Sequence[str], where: str) -> dict[str, int]:
        """Where each wanted field is among the `names`. Case counts only to settle a tie."""
        choice = self.find_choice(names)
        if choice is None:
            raise self.missing_field_error(names, where)
        places = {}
        for field in (*choice, *self.optional):
            found = [n for n, name in enumerate(names) if name == field]
            found = found or [
                n for n, name in enumerate(names) if fold_name(name) == fold_name(field)
            ]
            if len(found) > 1:
                raise oarlock.InputError(f"{where}: {len(found)} fields are named '{field}'.")
            if found:
                places[field] = found[0]
        if self.takes_all:
            taken = set(places.values())
            places |= {n: p for p, n in enumerate(names) if p not in taken and n not in places}
        return places

    def missing_field_error(self, names: Sequence[str], where: str) -> oarlock.InputError:
        wanted = " or ".join(" with ".join(map(repr, choice)) for choice in self.choices)
        present = ", ".join(f"'{name:.40}'" for name in names[:20]) or "none"
        return oarlock.InputError(
            f"{where}: there is no field {wanted}. It has: {present}. {self.hint}".strip()
        )
