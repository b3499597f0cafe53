"""Reads a HOCON file and its includes as a list of assignments, with substitutions unresolved."""

import contextlib
import functools
import glob
import json
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from oarlock.errors import InputError
from oarlock.extras import import_extra
from oarlock.settings.limits import MAX_DEPTH, MAX_FILES, SizeBudget, nesting_error
from oarlock.settings.paths import absolute_path, check_reachable
from oarlock.settings.reading.formats import empty_file_error, read_settings_text
from oarlock.settings.reading.hocon.parser import (
    Concatenation,
    Include,
    ParsedObject,
    parse,
    reject_include,
)
from oarlock.settings.reading.interpolation import escape_references
from oarlock.settings.reading.keys import normalize_key
from oarlock.settings.trees import Assignment, Key

_warn_once = functools.cache(logging.getLogger(__name__).warning)


@dataclass(frozen=True)
class Substitution:
    """A `${key}`, or an optional `${?key}`."""

    keys: tuple[Key, ...]
    """The keys to try, in order. For a file that is included inside an object, the key within that
    object comes before the key from the root."""
    is_optional: bool
    location: str
    """The file and the line, for error messages."""


@dataclass(frozen=True)
class InlineObject:
    """An object inside a list. Any other object is flattened into the file's own assignments."""

    assignments: list[Assignment]


class _OpenFile(NamedTuple):
    path: Path
    included_at: Key


class HoconReader:
    """Reads one HOCON file with the files that it includes."""

    def __init__(self) -> None:
        self._pyhocon = import_extra("pyhocon.config_parser", "hocon", "A HOCON file")
        self._budget = SizeBudget()
        self._include_count = 0
        self._stack: list[_OpenFile] = []  # Each file here was included by the one before it.

    def read(self, file: Path, prefix: Key = ()) -> list[Assignment]:
        """Returns a file's assignments in order, with `prefix` in front of their keys."""
        open_paths = [each.path for each in self._stack]
        if any(file.resolve() == path.resolve() for path in open_paths):
            loop = " -> ".join(path.name for path in (*open_paths, file))
            raise InputError(f"The files include each other in a loop: {loop}.")
        root = parse(self._pyhocon, read_settings_text(file), file)
        if not isinstance(root, ParsedObject):
            raise InputError(f"{file} is not a settings file: it should map keys to values.")
        if not root.entries and not self._stack:
            raise empty_file_error(file)
        self._stack.append(_OpenFile(file, prefix))
        assignments = list(self._read_object(root, prefix))
        self._stack.pop()
        return assignments

    def _read_object(self, node: ParsedObject, prefix: Key) -> Iterator[Assignment]:
        """Yields the assignments of the object at the key `prefix`."""
        file = self._stack[-1].path
        for entry in node.entries:
            if isinstance(entry, self._pyhocon.ConfigInclude):
                yield from self._read_include(entry.tokens[0], prefix)
                continue
            name, *operator, value = entry
            key = _checked_key((*prefix, *_split_key(name)), file)
            self._budget.spend(name, file)
            tokens = value.pieces if isinstance(value, Concatenation) else [value]
            if operator == ["+="]:
                # `a += x` means `a = ${?a} [x]`. If x is a list, pyhocon appends its items instead.
                appended = self._concatenate(tokens)
                is_list = tokens and isinstance(tokens[0], list)
                pieces = appended.pieces if is_list else [[appended]]
                earlier = Substitution((key,), is_optional=True, location=str(file))
                yield Assignment(key, Concatenation([earlier, *pieces]), file.parent)
            elif any(isinstance(token, ParsedObject) for token in tokens):
                yield from self._read_adjacent_objects(tokens, key)
            else:
                yield Assignment(key, self._concatenate(tokens), file.parent)

    def _read_adjacent_objects(self, tokens: list[Any], key: Key) -> Iterator[Assignment]:
        """Yields the assignments of `key = ${defaults} {...}`, whose objects merge in turn."""
        file = self._stack[-1].path
        for token in tokens:
            if isinstance(token, ParsedObject):
                yield Assignment(key, {}, file.parent)
                yield from self._read_object(token, key)
            elif isinstance(token, self._pyhocon.ConfigSubstitution):
                # The empty object makes it an error if the substitution gives anything else.
                pieces = [InlineObject([]), self._to_substitution(token)]
                yield Assignment(key, Concatenation(pieces), file.parent)
            else:
                raise InputError(
                    f"{file}: {'.'.join(key)} has no value, or joins an object to text."
                )

    def _read_include(self, include: Include, prefix: Key) -> Iterator[Assignment]:
        """Yields the assignments of each file that an `include` names."""
        file = self._stack[-1].path
        name = include.name
        if "://" in name:
            reject_include(file, name)
        path = Path(absolute_path(name, file.parent))
        check_reachable(path)
        if "*" in name or "?" in name:
            matches = glob.glob(name, root_dir=file.parent, recursive=True)  # noqa: PTH207
            candidates = [file.parent / match for match in sorted(matches)]
        else:
            candidates = [path, Path(f"{path}.json"), Path(f"{path}.conf")]
        included_files = [candidate for candidate in candidates if candidate.is_file()]
        if not included_files:
            if include.is_required:
                raise InputError(f"{file} includes {path}, but there is no such file.")
            _warn_once(f"{file.name} includes {path}, which is left out: there is no such file.")
        for included in included_files:
            self._include_count += 1
            if self._include_count > MAX_FILES:
                raise InputError(f"{file}: settings may include {MAX_FILES} files at most.")
            if included.suffix.lower() in (".yaml", ".yml"):
                raise InputError(f"{file}: {name} is YAML. Name it in extends, not in an include.")
            yield from self.read(included, prefix)

    def _concatenate(self, tokens: list[Any]) -> Concatenation:
        """Converts pyhocon's tokens for one value, and keeps the spaces between them as pieces."""
        pieces: list[object] = []
        for token, following in zip(tokens, [*tokens[1:], None], strict=False):
            piece = self._to_piece(token, is_last=following is None)
            pieces.append(piece)
            gap = getattr(token, "ws", "")
            if isinstance(following, str) and isinstance(piece, bool | None):
                # pyhocon drops the space after a keyword, as in `true story`.
                gap = " " if following[:1].isalnum() else ""
            if gap and following is not None:
                pieces.append(gap)
        return Concatenation(pieces)

    def _to_piece(self, token: Any, is_last: bool) -> object:
        """Converts one of pyhocon's tokens to a piece of a `Concatenation`."""
        pyhocon = self._pyhocon
        if isinstance(token, pyhocon.ConfigSubstitution):
            return self._to_substitution(token)
        if isinstance(token, pyhocon.ConfigQuotedString):
            with contextlib.suppress(ValueError):  # pyhocon does not decode \u00e9 and \/.
                text, _ = json.JSONDecoder().raw_decode(token.instring, token.loc)
                return escape_references(text)
            return escape_references(token.value)
        if isinstance(token, str):
            ends_unquoted = is_last and isinstance(token, pyhocon.ConfigUnquotedString)
            return escape_references(token.rstrip(" \t") if ends_unquoted else str(token))
        if isinstance(token, pyhocon.ConfigInclude):
            token = ParsedObject([token])
        if isinstance(token, ParsedObject):
            # Under a prefix that the schema lacks, the object's keys keep their letter case.
            assignments = self._read_object(token, ("",))
            return InlineObject([each._replace(key=each.key[1:]) for each in assignments])
        if isinstance(token, list):
            return [self._concatenate(item.pieces) for item in token if item.pieces]
        return None if isinstance(token, pyhocon.NoneValue) else token

    def _to_substitution(self, token: Any) -> Substitution:
        file, included_at = self._stack[-1]
        key = _split_key(token.variable)
        line = token.instring.count("\n", 0, token.loc) + 1
        keys = dict.fromkeys([_checked_key((*included_at, *key), file), _checked_key(key, file)])
        return Substitution(tuple(keys), token.optional, f"{file}, line {line}")


def _checked_key(key: Key, file: Path) -> Key:
    """Returns the key in the schema's spelling, after checking that it is not too deep."""
    if len(key) > MAX_DEPTH:
        raise nesting_error(file)
    return normalize_key(key)


def _split_key(name: str) -> Key:
    """Splits a key at the dots that are outside quotes, so that `a."b.c"` has two parts."""
    parts = re.findall(r'"((?:[^"\\]|\\.)*)"|([^".]+)', name.strip())
    return tuple(quoted or bare for quoted, bare in parts) or (name,)
