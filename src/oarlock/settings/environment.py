"""Which settings hold text from the environment, and how to write them without it."""

import contextvars
import hashlib
import json
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from oarlock import secrets
from oarlock.errors import InputError
from oarlock.settings.trees import Key, leaves

_UNSET = re.compile(r"@unset@([\w.-]+)@")
# These hold credentials. Rotating one changes no result, and even a short digest says too much.
_NOT_COMPARED = re.compile(r"^(data|log|checkpoint|vars)\.|key|token$|secret|pass|credential", re.I)


class Borrowed(NamedTuple):
    """A value that is, or holds, text from the environment."""

    text: str
    """As it was resolved. It is empty for a list or a mapping."""
    expression: str
    """What gives it, in a settings file."""
    base: str = ""
    """The folder that it starts from, if it is a relative path."""

    def written(self, settled: Any) -> str:
        """Returns the expression for the value, which the run may have made an absolute path."""
        if not isinstance(settled, str) or settled == self.text or not self.text:
            return self.expression
        if settled.endswith(self.text):
            return settled.removesuffix(self.text) + self.expression
        is_moved = settled.startswith("/") and not self.text.startswith(("/", "~"))
        return f"{self.base}/{self.expression}" if is_moved else self.expression


@dataclass
class Environment:
    """What one set of settings took from outside: variables, and the files that were read."""

    variable_values: dict[Key, Borrowed] = field(default_factory=dict)
    parts: dict[str, set[str]] = field(default_factory=dict)
    """For each variable, the texts that were parsed out of it."""
    files: list[str] = field(default_factory=list)
    may_lack: bool = False
    """Whether a variable that is not set is refused only where its value is used."""

    def note(self, name: str, parts: set[str]) -> None:
        self.parts[name] = self.parts.get(name, set()) | parts
        secrets.register_reference(name, parts)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A rank that was not forked gets its settings this way."""
        vars(self).update(state)
        for name, parts in self.parts.items():
            secrets.register_reference(name, parts)


current = contextvars.ContextVar[Environment]("environment")
"""That of the settings which are being loaded."""


def unset(name: str) -> str:
    """Returns what stands for the variable. `oc.decode` takes it for plain text."""
    return f"@unset@{name}@"


def refuse_unset(key: str, value: Any) -> None:
    for _, leaf in leaves(value):
        if isinstance(leaf, str) and (found := _UNSET.search(leaf)):
            raise InputError(f"{key} comes from the variable {found[1]}, which is not set.")


def digest_of_setting(key: str, value: Any) -> str | None:
    """Returns 16 bits that are slow to compute: enough to notice a change, and not to undo."""
    if _NOT_COMPARED.search(key):
        return None
    text = json.dumps(value, sort_keys=True).encode()
    return hashlib.scrypt(text, salt=key.encode(), n=2**13, r=8, p=1, dklen=2).hex()
