"""Reads a HOCON file as its assignments, in order, with their substitutions left open."""

import contextlib
import functools
import glob
import json
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oarlock.errors import InputError
from oarlock.extras import import_extra
from oarlock.settings.limits import MOST_DEPTH, MOST_FILES, Allowance, too_deep
from oarlock.settings.paths import absolute, check_reachable
from oarlock.settings.reading.formats import empty_file, read_settings_text
from oarlock.settings.reading.hocon.grammar import (
    Concatenation,
    Fields,
    Include,
    parse,
    refuse_include,
)
from oarlock.settings.reading.interpolation import escaped
from oarlock.settings.reading.keys import path_in_lower_case
from oarlock.settings.trees import Assignment, Key

_warn_once = functools.cache(logging.getLogger(__name__).warning)


@dataclass(frozen=True)
class Reference:
    keys: tuple[Key, ...]
    """In a file that is included within an object, the key inside that object comes first."""
    is_optional: bool
    place: str


@dataclass(frozen=True)
class Object:
    """One in a list. The others are taken apart into their assignments."""

    assignments: list[Assignment]


class HoconReader:
    def __init__(self) -> None:
        self._includes = 0
        self._allowance = Allowance()
        self._library: Any = import_extra("pyhocon.config_parser", "hocon", "A HOCON file")
        # The files that are being read, each with the key at which it is included.
        self._open: list[tuple[Path, Key]] = []

    def read(self, file: Path, at: Key = ()) -> list[Assignment]:
        if any(file.resolve() == other.resolve() for other, _ in self._open):
            loop = " -> ".join(other.name for other, _ in (*self._open, (file, at)))
            raise InputError(f"The files include each other in a loop: {loop}.")
        fields = parse(self._library, read_settings_text(file), file)
        if not isinstance(fields, Fields):
            raise InputError(f"{file} is not a settings file: it should map keys to values.")
        if not fields.entries and not self._open:
            raise empty_file(file)
        self._open.append((file, at))
        assignments = list(self._assignments(fields, at))
        self._open.pop()
        return assignments

    def _assignments(self, fields: Fields, at: Key) -> Iterator[Assignment]:
        file = self._open[-1][0]
        for entry in fields.entries:
            if isinstance(entry, self._library.ConfigInclude):
                yield from self._included(entry.tokens[0], at)
                continue
            name, *operator, value = entry
            key = _key((*at, *_split(name)), file)
            self._allowance.spend(name, file)
            tokens = value.pieces if isinstance(value, Concatenation) else [value]
            if operator == ["+="]:
                # pyhocon adds a list's items, and the standard adds anything else as one item.
                added = self._joined(tokens)
                items = added.pieces if tokens and isinstance(tokens[0], list) else [[added]]
                earlier = Reference((key,), True, str(file))
                yield Assignment(key, Concatenation([earlier, *items]), file.parent)
            elif not any(isinstance(token, Fields) for token in tokens):
                yield Assignment(key, self._joined(tokens), file.parent)
            else:
                yield from self._objects(tokens, key)

    def _objects(self, tokens: list[Any], key: Key) -> Iterator[Assignment]:
        """Objects side by side merge, as they do when they are assigned in turn."""
        file = self._open[-1][0]
        for token in tokens:
            if isinstance(token, Fields):
                yield Assignment(key, {}, file.parent)
                yield from self._assignments(token, key)
            elif isinstance(token, self._library.ConfigSubstitution):
                yield Assignment(
                    key, Concatenation([Object([]), self._reference(token)]), file.parent
                )
            else:
                raise InputError(
                    f"{file}: {'.'.join(key)} has no value, or joins an object to text."
                )

    def _included(self, include: Include, at: Key) -> Iterator[Assignment]:
        file = self._open[-1][0]
        name = include.name
        if "://" in name:
            refuse_include(file, name)
        path = Path(absolute(name, file.parent))
        check_reachable(path)
        found = [path, *(Path(f"{path}{suffix}") for suffix in (".json", ".conf"))]
        if "*" in name or "?" in name:
            matches = glob.glob(name, root_dir=file.parent, recursive=True)  # noqa: PTH207
            found = [file.parent / match for match in sorted(matches)]
        if not (found := [each for each in found if each.is_file()]):
            if include.is_required:
                raise InputError(f"{file} includes {path}, but there is no such file.")
            _warn_once(f"{file.name} includes {path}, which is left out: there is no such file.")
        for each in found:
            self._includes += 1
            if self._includes > MOST_FILES:
                raise InputError(f"{file}: settings may include {MOST_FILES} files at most.")
            if each.suffix.lower() in (".yaml", ".yml"):
                raise InputError(f"{file}: {name} is YAML. Name it in extends, not in an include.")
            yield from self.read(each, at)

    def _joined(self, tokens: list[Any]) -> Concatenation:
        pieces: list[Any] = []
        for token, following in zip(tokens, [*tokens[1:], None], strict=False):
            pieces.append(self._piece(token, is_last=following is None))
            gap = getattr(token, "ws", "")
            if isinstance(following, str) and isinstance(pieces[-1], bool | None):
                gap = " " * following[:1].isalnum()  # As in `true story`.
            if gap and following is not None:
                pieces.append(gap)
        return Concatenation(pieces)

    def _piece(self, token: Any, is_last: bool) -> Any:
        library = self._library
        if isinstance(token, library.ConfigSubstitution):
            return self._reference(token)
        if isinstance(token, library.ConfigQuotedString):
            with contextlib.suppress(ValueError):  # pyhocon leaves \u00e9 and \/ as they are.
                return escaped(json.JSONDecoder().raw_decode(token.instring, token.loc)[0])
            return escaped(token.value)
        if isinstance(token, str):
            is_bare = is_last and isinstance(token, library.ConfigUnquotedString)
            return escaped(token.rstrip(" \t") if is_bare else str(token))
        if isinstance(token, library.ConfigInclude):
            token = Fields([token])
        if isinstance(token, Fields):
            inside = self._assignments(token, ("",))  # No key of the schema is called that.
            return Object([each._replace(key=each.key[1:]) for each in inside])
        if isinstance(token, list):
            return [self._joined(item.pieces) for item in token if item.pieces]
        return None if isinstance(token, library.NoneValue) else token

    def _reference(self, token: Any) -> Reference:
        (file, at) = self._open[-1]
        key = _split(token.variable)
        line = token.instring.count("\n", 0, token.loc) + 1
        keys = dict.fromkeys(_key(each, file) for each in ((*at, *key), key))
        return Reference(tuple(keys), token.optional, f"{file}, line {line}")


def _key(parts: Key, file: Path) -> Key:
    if len(parts) > MOST_DEPTH:
        raise too_deep(file)
    return path_in_lower_case(parts)


def _split(name: str) -> Key:
    """`a."b.c"` is two parts."""
    parts = re.findall(r'"((?:[^"\\]|\\.)*)"|([^".]+)', name.strip())
    return tuple(quoted or bare for quoted, bare in parts) or (name,)
