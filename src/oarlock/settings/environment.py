"""Tracks which settings came from environment variables.

A variable may hold a secret, so its text must not reach the run folder. While settings are loaded,
an `Environment` records each such value with the `${oc.env:NAME}` expression that produced it.
Stored settings then hold the expression in place of the value.
"""

import contextvars
import hashlib
import json
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from oarlock import secrets
from oarlock.errors import InputError
from oarlock.settings.trees import Key, iter_leaves

_UNSET_MARKER = re.compile(r"@unset@([\w.-]+)@")
# Settings with these keys may hold credentials, and so get no digest. Rotating a credential changes
# no result, and even a short digest of one would reveal too much.
_NOT_COMPARED = re.compile(r"^(data|log|checkpoint|vars)\.|key|token$|secret|pass|credential", re.I)


class VariableValue(NamedTuple):
    """The value of a setting that is, or contains, text from an environment variable."""

    text: str
    """The value as it was resolved. It is empty for a list or a mapping."""
    expression: str
    """The expression that produces the value in a settings file."""
    base: str = ""
    """The folder against which the value is resolved, if it is a relative path."""

    def expression_for(self, value: object) -> str:
        """Returns an expression that gives `value`, which is the setting's final value.

        `value` differs from `text` if it was a relative path that has been made absolute. The
        folder is then put in front, as in `/home/me/${oc.env:DATA}`.
        """
        if not isinstance(value, str) or value == self.text or not self.text:
            return self.expression
        if value.endswith(self.text):
            return value.removesuffix(self.text) + self.expression
        was_made_absolute = value.startswith("/") and not self.text.startswith(("/", "~"))
        return f"{self.base}/{self.expression}" if was_made_absolute else self.expression


@dataclass
class Environment:
    """The environment variables and the files from which one set of settings was loaded."""

    variable_values: dict[Key, VariableValue] = field(default_factory=dict)
    """The settings that hold text from a variable, by their keys."""
    variable_parts: dict[str, set[str]] = field(default_factory=dict)
    """For each variable that was read, the pieces of its value that settings hold, such as the
    items of a list that `oc.decode` has parsed."""
    files: list[str] = field(default_factory=list)
    """The absolute paths of the settings files that were read."""
    allows_unset: bool = False
    """Whether a variable that is not set is an error only where its value is used."""

    def record_variable(self, name: str, parts: set[str]) -> None:
        """Records that a variable was read, so that it and its `parts` are hidden in output."""
        self.variable_parts[name] = self.variable_parts.get(name, set()) | parts
        secrets.register_reference(name, parts)

    def __setstate__(self, state: dict[str, object]) -> None:
        """Registers the variables as secrets again, in a process that unpickles the settings."""
        vars(self).update(state)
        for name, parts in self.variable_parts.items():
            secrets.register_reference(name, parts)


current_environment = contextvars.ContextVar[Environment]("environment")
"""The `Environment` of the settings that are being loaded."""


def unset_marker(name: str) -> str:
    """Returns the text that stands in for an unset variable. `oc.decode` leaves it as text."""
    return f"@unset@{name}@"


def check_variables_are_set(key: str, value: object) -> None:
    """Raises an `InputError` if the value at `key` contains the marker of an unset variable."""
    for _, leaf in iter_leaves(value):
        marker = _UNSET_MARKER.search(leaf) if isinstance(leaf, str) else None
        if marker:
            raise InputError(f"{key} comes from the variable {marker[1]}, which is not set.")


def digest_of_setting(key: str, value: object) -> str | None:
    """Returns a digest by which a resumed run notices that a variable's value has changed.

    The digest has only 16 bits and is slow to compute, so the value cannot be recovered from it.
    A key that may hold a credential gets None.
    """
    if _NOT_COMPARED.search(key):
        return None
    text = json.dumps(value, sort_keys=True).encode()
    return hashlib.scrypt(text, salt=key.encode(), n=2**13, r=8, p=1, dklen=2).hex()
