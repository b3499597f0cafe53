"""Parses HOCON's text with pyhocon, and acts on none of it."""

import re
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

from oarlock.errors import InputError
from oarlock.extras import import_extra

# pyparsing takes most of a millisecond for each key.
_MOST_TOKENS = 60_000
_TOKEN = re.compile(r'"(?:[^"\\\n]|\\.)*"?|[\w./-]+|\S')
# Text in quotes, closed or not, and else a space of any kind.
_SPACING = re.compile(r'("""[\s\S]*?(?:"""|\Z))|("(?:[^"\\\n]|\\.)*"?)|[^\S\n]')


@dataclass(frozen=True)
class Concatenation:
    """Pieces side by side: text, references, lists of `Joined`, or objects."""

    pieces: list[Any]


class Fields(NamedTuple):
    entries: list[Any]


class Include(NamedTuple):
    name: str
    is_required: bool


def refuse_include(file: Path, name: str) -> NoReturn:
    raise InputError(f"{file}: it includes {name}, but only files can be included. Save a copy.")


def parse(library: Any, text: str, file: Path) -> Any:
    """pyhocon's grammar without its actions.

    They have no hooks, and would fetch URLs, import packages, turn `5m` into a duration, and merge
    keys before the overrides are known.
    """
    from unittest.mock import patch

    if len(_TOKEN.findall(text)) > _MOST_TOKENS:
        raise InputError(
            f"{file} has more than {_MOST_TOKENS:,} words and signs, too many for HOCON."
        )
    pyparsing = import_extra("pyparsing", "hocon", "A HOCON file")

    def gathering(kind: Any) -> Any:
        def gather(grammar: Any, root: bool = False) -> Any:
            return pyparsing.Group(grammar).set_parse_action(lambda found: [kind(list(found[0]))])

        return gather

    def refuse(name: str, **_: Any) -> NoReturn:
        refuse_include(file, name)

    def include(name: str, required: bool, **_: Any) -> list[Include]:
        return [Include(name, required)]

    # pyhocon takes no-break spaces for errors, and would expand a tab in quotes.
    text = _SPACING.sub(lambda m: m[1] or (m[2] or " ").replace("\t", "\\t"), text)
    try:
        with (
            patch.object(library.ConfigParser, "resolve_package_path", refuse),
            patch.multiple(
                library,
                ConfigFactory=SimpleNamespace(parse_file=include, parse_URL=refuse),
                ConfigTreeParser=gathering(Fields),
                ConcatenatedValueParser=gathering(Concatenation),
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
