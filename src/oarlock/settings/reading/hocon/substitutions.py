"""Resolves HOCON's substitutions against all layers, so that they see the overrides."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from oarlock import secrets
from oarlock.errors import InputError, suggest
from oarlock.settings.limits import Allowance
from oarlock.settings.reading.formats import parse_word
from oarlock.settings.reading.hocon.grammar import Concatenation
from oarlock.settings.reading.hocon.reader import Object, Reference
from oarlock.settings.trees import (
    ABSENT,
    Assignment,
    Key,
    flatten,
    merged,
    nested,
    overlaps,
    within,
)


class Substitutions:
    def __init__(self, assignments: Sequence[Assignment]) -> None:
        self._assignments = assignments
        self._done: dict[int, Assignment] = {}
        self._begun: set[int] = set()
        self._allowance = Allowance()
        self.used: set[Key] = set()

    def final(self, number: int) -> Assignment:
        """With a plain value. One that is replaced later need not have what it refers to."""
        key = self._assignments[number].key
        try:
            return self._resolved(number)
        except RecursionError:
            raise InputError(f"{'.'.join(key)}: its substitutions are nested too deep.") from None
        except InputError:
            for later in range(number + 1, len(self._assignments)):
                if key[: len(above := self._assignments[later].key)] == above:
                    value = within(self.final(later).value, key[len(above) :])
                    if value is not ABSENT and not isinstance(value, dict):
                        return Assignment(key, ABSENT, Path())
            raise

    def _resolved(self, number: int) -> Assignment:
        key, value, base = given = self._assignments[number]
        if not isinstance(value, Concatenation):
            return given
        if number not in self._done:
            self._begun.add(number)
            try:
                value, moved = self._join(value, number)
            finally:
                self._begun.remove(number)
            self._done[number] = Assignment(key, value, moved or base)
        return self._done[number]

    def _join(self, joined: Concatenation, number: int) -> tuple[Any, Path | None]:
        """Also the folder of what a text begins with, since a path is relative to that."""
        found = [self._piece(piece, number) for piece in joined.pieces]
        pieces = [value for value, _ in found if value is not ABSENT]
        base = found[0][1] if found and isinstance(found[0][0], str) else None
        name = ".".join(self._assignments[number].key)
        if any(isinstance(piece, list | dict) for piece in pieces):
            pieces = [piece for piece in pieces if not (isinstance(piece, str) and piece.isspace())]
            if not all(type(piece) is type(pieces[0]) for piece in pieces):
                raise InputError(f"{name}: a list or an object cannot be joined to something else.")
        value = pieces[0] if pieces else ABSENT if found else ""
        for piece in pieces[1:]:
            if isinstance(value, list | dict):
                value = value + piece if isinstance(value, list) else merged(value, piece)
            else:
                value = _text(value) + _text(piece)
        return value, base

    def _piece(self, piece: Any, number: int) -> tuple[Any, Path | None]:
        if isinstance(piece, Reference):
            value, base = self._look_up(piece, number)
            self._allowance.spend(value, piece.place)
            return value, base
        if isinstance(piece, list):
            items = (self._join(item, number)[0] for item in piece)
            return [item for item in items if item is not ABSENT], None
        if isinstance(piece, Object):
            whole: dict[str, Any] = {}
            for key, value, _ in piece.assignments:
                value = self._join(value, number)[0] if isinstance(value, Concatenation) else value
                whole = whole if value is ABSENT else merged(whole, nested(key, value))
            return whole, None
        return piece, None

    def _look_up(self, reference: Reference, number: int) -> tuple[Any, Path | None]:
        own = self._assignments[number].key
        name = ".".join(reference.keys[-1])
        if reference.keys[-1][0] == "facts":  # No dataset has given them yet.
            return f"${{{name}}}", None
        for key in reference.keys:
            # A key that refers to itself means the value that it had before.
            is_own = key[: len(own)] == own
            value, base = self._value(key, number if is_own else len(self._assignments), reference)
            if not is_own:
                self.used.add(key)
            if value is not ABSENT:
                return value, base
        if name in os.environ:
            text = os.environ[name]
            word = parse_word(text)
            is_part = len(self._assignments[number].value.pieces) > 1
            if is_part or isinstance(word, str):
                return secrets.env_reference(name), Path.cwd()
            # A password may be all digits.
            is_digits = str(word) == text and text.isdecimal() and len(text) < 20
            return (
                f"${{oc.decode:{secrets.env_reference(name)}}}" if is_digits else word,
                Path.cwd(),
            )
        if reference.is_optional:
            return ABSENT, None
        others = (each for each in self._assignments if each.key != own)
        known = {key for each in others for key in flatten(nested(each.key, each.value))}
        raise InputError(
            f"{reference.place}: ${{{name}}} is set neither in the settings nor in the "
            f"environment. {suggest(name, sorted(known))}"
        )

    def _value(self, key: Key, before: int, reference: Reference) -> tuple[Any, Path | None]:
        found: list[tuple[Any, Path]] = []
        for number in reversed(range(before)):
            if not overlaps(key, self._assignments[number].key):
                continue
            if number in self._begun:
                raise InputError(f"{reference.place}: ${{{'.'.join(key)}}} depends on itself.")
            at, whole, base = self._resolved(number)
            if whole is ABSENT:
                continue
            value = within(nested(at[len(key) :], whole), key[len(at) :])
            if value is not ABSENT:
                found.append((value, base))
            if len(at) <= len(key) and not isinstance(whole if value is ABSENT else value, dict):
                break
        value = ABSENT
        for later, _ in reversed(found):
            value = merged(value, later)
        return value, found[0][1] if found else None


def _text(value: Any) -> str:
    return json.dumps(value) if isinstance(value, bool | None) else str(value)
