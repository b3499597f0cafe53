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
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

from oarlock.errors import InputError, import_extra
from oarlock.settings.letter_case import path_in_lower_case
from oarlock.settings.paths import absolute
from oarlock.settings.syntax import MOST_DEPTH, MOST_VALUES, escaped, read_settings_text

_warn_once = functools.cache(logging.getLogger(__name__).warning)

SUFFIXES = (".conf", ".hocon")
_MOST_INCLUDES = 100
_SPACING = re.compile(r'("""[\s\S]*?""")|("(?:[^"\\\n]|\\.)*")|[^\S\n]')

Key = tuple[str, ...]


@dataclass(frozen=True)
class Reference:
    keys: tuple[Key, ...]
    """In a file that is included within an object, the key inside that object comes first."""
    is_optional: bool
    place: str


@dataclass(frozen=True)
class Joined:
    """Pieces side by side: text, references, lists of `Joined`, or objects."""

    pieces: list[Any]


class Assignment(NamedTuple):
    key: Key
    value: Any
    base: Path
    """The folder that its relative paths start from."""


@dataclass(frozen=True)
class Object:
    """One in a list. The others are taken apart into their assignments."""

    assignments: list[Assignment]


class _Fields(NamedTuple):
    entries: list[Any]


class _Include(NamedTuple):
    name: str
    is_required: bool


class Reader:
    def __init__(self) -> None:
        self._includes = self._values = 0
        self._library: Any = import_extra("pyhocon.config_parser", "hocon", "A HOCON file")
        # The files that are being read, each with the key at which it is included.
        self._open: list[tuple[Path, Key]] = []

    def read(self, file: Path, at: Key = ()) -> list[Assignment]:
        if any(file.resolve() == other.resolve() for other, _ in self._open):
            loop = " -> ".join(other.name for other, _ in (*self._open, (file, at)))
            raise InputError(f"The files include each other in a loop: {loop}.")
        fields = _parse(self._library, read_settings_text(file), file)
        if not isinstance(fields, _Fields):
            raise InputError(f"{file} is not a settings file: it should map keys to values.")
        if not fields.entries and not self._open:
            raise InputError(f"The settings file {file} is empty.")
        self._open.append((file, at))
        assignments = list(self._assignments(fields, at))
        self._open.pop()
        return assignments

    def _assignments(self, fields: _Fields, at: Key) -> Iterator[Assignment]:
        file = self._open[-1][0]
        for entry in fields.entries:
            if isinstance(entry, self._library.ConfigInclude):
                yield from self._included(entry.tokens[0], at)
                continue
            name, *operator, value = entry
            key = path_in_lower_case((*at, *_split(name)))
            self._values += 1
            if len(key) > MOST_DEPTH or self._values > MOST_VALUES:
                raise InputError(
                    f"{file}: settings may hold at most {MOST_VALUES:,} values, "
                    f"nested {MOST_DEPTH} deep."
                )
            tokens = value.pieces if isinstance(value, Joined) else [value]
            if operator == ["+="]:
                # pyhocon adds a list's items, and the standard adds anything else as one item.
                added = self._joined(tokens)
                items = added.pieces if tokens and isinstance(tokens[0], list) else [[added]]
                earlier = Reference((key,), True, str(file))
                yield Assignment(key, Joined([earlier, *items]), file.parent)
            elif not any(isinstance(token, _Fields) for token in tokens):
                yield Assignment(key, self._joined(tokens), file.parent)
            else:
                yield from self._objects(tokens, key)

    def _objects(self, tokens: list[Any], key: Key) -> Iterator[Assignment]:
        """Objects side by side merge, as they do when they are assigned in turn."""
        file = self._open[-1][0]
        for token in tokens:
            if isinstance(token, _Fields):
                yield Assignment(key, {}, file.parent)
                yield from self._assignments(token, key)
            elif isinstance(token, self._library.ConfigSubstitution):
                yield Assignment(key, Joined([Object([]), self._reference(token)]), file.parent)
            else:
                raise InputError(
                    f"{file}: {'.'.join(key)} has no value, or joins an object to text."
                )

    def _included(self, include: _Include, at: Key) -> Iterator[Assignment]:
        file, name = self._open[-1][0], include.name
        if "://" in name:
            _refuse_include(file, name)
        path = Path(absolute(name, file.parent))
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
            if self._includes > _MOST_INCLUDES:
                raise InputError(f"{file}: settings may include {_MOST_INCLUDES} files at most.")
            if each.suffix.lower() in (".yaml", ".yml"):
                raise InputError(f"{file}: {name} is YAML. Name it in extends, not in an include.")
            yield from self.read(each, at)

    def _joined(self, tokens: list[Any]) -> Joined:
        pieces: list[Any] = []
        for token, following in zip(tokens, [*tokens[1:], None], strict=False):
            pieces.append(self._piece(token, is_last=following is None))
            gap = getattr(token, "ws", "")
            if isinstance(following, str) and isinstance(pieces[-1], bool | None):
                gap = " " * following[:1].isalnum()  # As in `true story`.
            if gap and following is not None:
                pieces.append(gap)
        return Joined(pieces)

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
            token = _Fields([token])
        if isinstance(token, _Fields):
            inside = self._assignments(token, ("",))  # No key of the schema is called that.
            return Object([each._replace(key=each.key[1:]) for each in inside])
        if isinstance(token, list):
            return [self._joined(item.pieces) for item in token if item.pieces]
        return None if isinstance(token, library.NoneValue) else token

    def _reference(self, token: Any) -> Reference:
        (file, at), key = self._open[-1], _split(token.variable)
        line = token.instring.count("\n", 0, token.loc) + 1
        keys = dict.fromkeys(path_in_lower_case(each) for each in ((*at, *key), key))
        return Reference(tuple(keys), token.optional, f"{file}, line {line}")


def _split(name: str) -> Key:
    """`a."b.c"` is two parts."""
    parts = re.findall(r'"((?:[^"\\]|\\.)*)"|([^".]+)', name.strip())
    return tuple(quoted or bare for quoted, bare in parts) or (name,)


def _refuse_include(file: Path, name: str) -> NoReturn:
    raise InputError(f"{file}: it includes {name}, but only files can be included. Save a copy.")


def _parse(library: Any, text: str, file: Path) -> Any:
    """pyhocon's grammar without its actions.

    They have no hooks, and would fetch URLs, import packages, turn `5m` into a duration, and merge
    keys before the overrides are known.
    """
    from unittest.mock import patch

    pyparsing = import_extra("pyparsing", "hocon", "A HOCON file")

    def gathering(kind: Any) -> Any:
        def gather(grammar: Any, root: bool = False) -> Any:
            return pyparsing.Group(grammar).set_parse_action(lambda found: [kind(list(found[0]))])

        return gather

    def refuse(name: str, **_: Any) -> NoReturn:
        _refuse_include(file, name)

    def include(name: str, required: bool, **_: Any) -> list[_Include]:
        return [_Include(name, required)]

    # pyhocon takes no-break spaces for errors, and would expand a tab in quotes.
    text = _SPACING.sub(lambda m: m[1] or (m[2] or " ").replace("\t", "\\t"), text)
    try:
        with (
            patch.object(library.ConfigParser, "resolve_package_path", refuse),
            patch.multiple(
                library,
                ConfigFactory=SimpleNamespace(parse_file=include, parse_URL=refuse),
                ConfigTreeParser=gathering(_Fields),
                ConcatenatedValueParser=gathering(Joined),
                get_period_expr=pyparsing.NoMatch,
                glob=lambda pattern, recursive: [pattern],
                urlopen=refuse,
            ),
            pyparsing.testing.reset_pyparsing_context(),  # An error would leave its spaces changed.
        ):
            return library.ConfigParser.parse(text, resolve=False)
    except pyparsing.ParseBaseException as error:
        found = error.line[error.column - 1 :].strip()[:40]
        hint = ". Text with any of $ { } [ ] = , + # ` ^ ? ! @ * & needs quotes" * bool(found)
        what = f"cannot read {found!r}" if found else "a value or a closing bracket is missing"
        raise InputError(f"{file}, line {error.lineno}: {what}{hint}.") from None
    except RecursionError:
        raise InputError(f"{file}: the settings are nested too deep.") from None
