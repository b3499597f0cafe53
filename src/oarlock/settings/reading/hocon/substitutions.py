"""Resolves HOCON's `${...}` substitutions against all the layers, so that they see overrides."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from oarlock import secrets
from oarlock.errors import InputError, suggest
from oarlock.settings.limits import SizeBudget
from oarlock.settings.reading.formats import parse_scalar
from oarlock.settings.reading.hocon.parser import Concatenation
from oarlock.settings.reading.hocon.reader import InlineObject, Substitution
from oarlock.settings.trees import (
    ABSENT,
    Assignment,
    Key,
    flatten,
    keys_overlap,
    merge_trees,
    nest,
    value_at,
)

# A resolved value with its base. If a substitution fetched the value, the base is the folder of the
# file that defined it, and otherwise None. A relative path is resolved against that folder, and not
# against the folder of the file that refers to it.
_ValueAndBase = tuple[Any, Path | None]


class SubstitutionResolver:
    """Turns the values of assignments into plain data, each when it is first needed.

    Assignments that did not come from HOCON pass through unchanged, but can be referred to. The
    methods know an assignment by its index in the list.

    Attributes:
        referenced_keys: The keys that substitutions have looked up so far.
    """

    def __init__(self, assignments: Sequence[Assignment]) -> None:
        self._assignments = assignments
        self._resolved: dict[int, Assignment] = {}
        self._in_progress: set[int] = set()
        self._budget = SizeBudget()
        self.referenced_keys: set[Key] = set()

    def resolve(self, index: int) -> Assignment:
        """Returns an assignment with a plain value, or with `ABSENT` if it should be skipped.

        An assignment that cannot be resolved is no error if a later one replaces its value.
        """
        key = self._assignments[index].key
        try:
            return self._resolve_strictly(index)
        except RecursionError:
            raise InputError(f"{'.'.join(key)}: its substitutions are nested too deep.") from None
        except InputError:
            for later in range(index + 1, len(self._assignments)):
                later_key = self._assignments[later].key
                if key[: len(later_key)] == later_key:
                    value = value_at(self.resolve(later).value, key[len(later_key) :])
                    if value is not ABSENT and not isinstance(value, dict):
                        return Assignment(key, ABSENT, Path())
            raise

    def _resolve_strictly(self, index: int) -> Assignment:
        assignment = self._assignments[index]
        if not isinstance(assignment.value, Concatenation):
            return assignment
        if index not in self._resolved:
            self._in_progress.add(index)
            try:
                value, base = self._concatenate(assignment.value, index)
            finally:
                self._in_progress.remove(index)
            self._resolved[index] = Assignment(assignment.key, value, base or assignment.base)
        return self._resolved[index]

    def _concatenate(self, concatenation: Concatenation, index: int) -> _ValueAndBase:
        """Joins texts, appends lists or merges objects, for the assignment at `index`.

        If the first piece is a text, the result has that piece's base folder, so that
        `${root}/data` is relative to the file that set `root`.
        """
        resolved = [self._resolve_piece(piece, index) for piece in concatenation.pieces]
        if not resolved:
            return "", None
        first_value, first_base = resolved[0]
        base = first_base if isinstance(first_value, str) else None
        pieces = [value for value, _ in resolved if value is not ABSENT]
        if not pieces:
            return ABSENT, base
        if any(isinstance(piece, list | dict) for piece in pieces):
            pieces = [piece for piece in pieces if not (isinstance(piece, str) and piece.isspace())]
            if not all(type(piece) is type(pieces[0]) for piece in pieces):
                name = ".".join(self._assignments[index].key)
                raise InputError(f"{name}: a list or an object cannot be joined to something else.")
        value = pieces[0]
        for piece in pieces[1:]:
            if isinstance(value, list):
                value = value + piece
            elif isinstance(value, dict):
                value = merge_trees(value, piece)
            else:
                value = _to_text(value) + _to_text(piece)
        return value, base

    def _resolve_piece(self, piece: object, index: int) -> _ValueAndBase:
        if isinstance(piece, Substitution):
            value, base = self._substitute(piece, index)
            self._budget.spend(value, piece.location)
            return value, base
        if isinstance(piece, list):
            items = (self._concatenate(item, index)[0] for item in piece)
            return [item for item in items if item is not ABSENT], None
        if isinstance(piece, InlineObject):
            mapping: dict[str, object] = {}
            for key, value, _ in piece.assignments:
                if isinstance(value, Concatenation):
                    value, _ = self._concatenate(value, index)
                if value is not ABSENT:
                    mapping = merge_trees(mapping, nest(key, value))
            return mapping, None
        return piece, None

    def _substitute(self, substitution: Substitution, index: int) -> _ValueAndBase:
        """Returns a substitution's value, from the settings or else from the environment."""
        own_key = self._assignments[index].key
        name = ".".join(substitution.keys[-1])
        if substitution.keys[-1][0] == "facts":  # They are filled in when the block is built.
            return f"${{{name}}}", None
        for key in substitution.keys:
            # A key that refers to itself means the value that it had before this assignment.
            is_self_reference = key[: len(own_key)] == own_key
            end = index if is_self_reference else len(self._assignments)
            value, base = self._merged_value(key, end, substitution)
            if not is_self_reference:
                self.referenced_keys.add(key)
            if value is not ABSENT:
                return value, base
        if name in os.environ:
            is_part_of_text = len(self._assignments[index].value.pieces) > 1
            return _variable_value(name, is_part_of_text), Path.cwd()
        if substitution.is_optional:
            return ABSENT, None
        others = (each for each in self._assignments if each.key != own_key)
        known = {key for each in others for key in flatten(nest(each.key, each.value))}
        raise InputError(
            f"{substitution.location}: ${{{name}}} is set neither in the settings nor in the "
            f"environment. {suggest(name, sorted(known))}"
        )

    def _merged_value(self, key: Key, end: int, substitution: Substitution) -> _ValueAndBase:
        """Returns the value that the assignments before index `end` give to `key`, or `ABSENT`."""
        newest_first: list[tuple[object, Path]] = []
        for index in reversed(range(end)):
            if not keys_overlap(key, self._assignments[index].key):
                continue
            if index in self._in_progress:
                raise InputError(
                    f"{substitution.location}: ${{{'.'.join(key)}}} depends on itself."
                )
            assigned_key, assigned, base = self._resolve_strictly(index)
            if assigned is ABSENT:
                continue
            # The assignment is to `key` itself, to a key inside it, or to a section that contains
            # it. In each case, this gives the value that it puts at `key`.
            value = value_at(nest(assigned_key[len(key) :], assigned), key[len(assigned_key) :])
            if value is not ABSENT:
                newest_first.append((value, base))
            # Objects merge with earlier values. Anything else at or above `key` hides them.
            is_object = isinstance(assigned if value is ABSENT else value, dict)
            if len(assigned_key) <= len(key) and not is_object:
                break
        merged = ABSENT
        for value, _ in reversed(newest_first):
            merged = merge_trees(merged, value)
        return merged, newest_first[0][1] if newest_first else None


def _variable_value(name: str, is_part_of_text: bool) -> object:
    """Returns an environment variable's value, as a `${oc.env:NAME}` if it might be a secret."""
    text = os.environ[name]
    scalar = parse_scalar(text)
    reference = secrets.env_reference(name)
    if is_part_of_text or isinstance(scalar, str):
        return reference
    # A password may be all digits, so even a whole number stays a reference.
    is_digits = str(scalar) == text and text.isdecimal() and len(text) < 20
    return f"${{oc.decode:{reference}}}" if is_digits else scalar


def _to_text(value: object) -> str:
    """Returns a scalar as HOCON spells it, with `true`, `false` and `null` in lower case."""
    return json.dumps(value) if isinstance(value, bool | None) else str(value)
