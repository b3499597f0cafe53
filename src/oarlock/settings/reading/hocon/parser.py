"""Parses HOCON text into a syntax tree, with pyhocon's grammar and without its side effects."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple, NoReturn

from oarlock.errors import InputError
from oarlock.extras import import_extra
from oarlock.patching import patch

# The size of a file is limited, because pyparsing takes most of a millisecond for each key.
_MAX_TOKENS = 60_000
_TOKEN = re.compile(r'"(?:[^"\\\n]|\\.)*"?|[\w./-]+|\S')
# Matches text in triple quotes, or in quotes, closed or not, or else any space but a newline.
_QUOTED_OR_SPACE = re.compile(r'("""[\s\S]*?(?:"""|\Z))|("(?:[^"\\\n]|\\.)*"?)|[^\S\n]')


@dataclass(frozen=True)
class Concatenation:
    """A HOCON value: pieces that stand side by side, as in `${root}"/data"` or `[1] [2]`.

    A piece is a scalar, a substitution, an object, or a list of concatenations.
    """

    pieces: list[Any]


class ParsedObject(NamedTuple):
    """The entries between a pair of braces, or those of a whole file, as pyhocon's tokens."""

    entries: list[Any]


class Include(NamedTuple):
    """An `include` statement."""

    name: str
    is_required: bool


def reject_include(file: Path, name: str) -> NoReturn:
    """Raises the error for an `include` of a URL or a package."""
    raise InputError(f"{file}: it includes {name}, but only files can be included. Save a copy.")


def parse(pyhocon: ModuleType, text: str, file: Path) -> object:
    """Returns the syntax tree of `text`, which is a `ParsedObject` for a valid settings file.

    pyhocon's parse actions would fetch URLs, import packages, turn `5m` into a duration, and merge
    keys before the overrides are known. It has no hooks for them, so they are patched meanwhile.

    Args:
        pyhocon: The module `pyhocon.config_parser`.
        text: The text to parse.
        file: The file that errors name.
    """
    if len(_TOKEN.findall(text)) > _MAX_TOKENS:
        raise InputError(
            f"{file} has more than {_MAX_TOKENS:,} words and signs, too many for HOCON."
        )
    pyparsing = import_extra("pyparsing", "hocon", "A HOCON file")

    def collect_into(node: Callable[[list[Any]], object]) -> Callable[..., object]:
        """Returns a stand-in for a pyhocon converter, which only puts the tokens in a `node`."""

        def converter(grammar: object, root: bool = False) -> object:
            return pyparsing.Group(grammar).set_parse_action(lambda group: [node(list(group[0]))])

        return converter

    def reject(name: str, **_: object) -> NoReturn:
        reject_include(file, name)

    def include(name: str, required: bool, **_: object) -> list[Include]:
        return [Include(name, required)]

    text = _QUOTED_OR_SPACE.sub(_normalize_spaces, text)
    try:
        with (
            patch(pyhocon.ConfigParser, resolve_package_path=reject),
            patch(
                pyhocon,
                ConfigFactory=SimpleNamespace(parse_file=include, parse_URL=reject),
                ConfigTreeParser=collect_into(ParsedObject),
                ConcatenatedValueParser=collect_into(Concatenation),
                get_period_expr=pyparsing.NoMatch,
                glob=lambda pattern, recursive: [pattern],
                urlopen=reject,
            ),
            # After an error, pyhocon would leave pyparsing's global whitespace setting changed.
            pyparsing.testing.reset_pyparsing_context(),
        ):
            return pyhocon.ConfigParser.parse(text, resolve=False)
    except pyparsing.ParseBaseException as error:
        rest_of_line = error.line[error.column - 1 :].strip()[:40]
        if rest_of_line:
            hint = "Text with any of $ { } [ ] = , + # ` ^ ? ! @ * & needs quotes"
            problem = f"cannot read {rest_of_line!r}. {hint}"
        else:
            problem = "a value or a closing bracket is missing"
        raise InputError(f"{file}, line {error.lineno}: {problem}.") from None
    except RecursionError:
        raise InputError(f"{file}: the settings are nested too deep.") from None


def _normalize_spaces(match: re.Match[str]) -> str:
    """Replaces one match of `_QUOTED_OR_SPACE`, to work around two faults of pyhocon.

    Whitespace outside quotes becomes a plain space, because pyhocon takes a no-break space for an
    error. A tab inside quotes is escaped, because pyhocon would expand it to spaces.
    """
    triple_quoted, quoted = match.groups()
    if triple_quoted:
        return triple_quoted
    return quoted.replace("\t", "\\t") if quoted else " "
