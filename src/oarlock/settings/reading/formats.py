"""Parses YAML, JSON and TOML into plain data, with errors that name the file and the line.

Numbers in YAML are read as people expect, and not by the rules of YAML 1.1, under which `1e-4` is
text and `007` is octal.
"""

import contextlib
import json
import re
import tomllib
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import yaml

from oarlock.errors import InputError, first_line
from oarlock.extras import import_extra
from oarlock.io.decoding import read_small_file
from oarlock.settings.coercion import RawTexts, collect_raw_texts
from oarlock.settings.environment import Environment, current_environment
from oarlock.settings.limits import SizeBudget, nesting_error
from oarlock.settings.reading.keys import lowercase_keys
from oarlock.settings.trees import SCALAR_TYPES, map_leaves

_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = ("null", "bool", "int", "float", "str", "seq", "map")
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9_]{0,99}|0x[0-9a-fA-F]{1,99})$")
_FLOAT = re.compile(
    r"[-+]?(([0-9][0-9_]*\.[0-9_]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+"
    r"|\.(inf|Inf|INF|nan|NaN|NAN))$"
)


def read_settings_file(path: Path) -> dict[str, Any]:
    """Returns the content of one settings file, without following its `extends`."""
    return read_settings_with_raw_texts(path)[0]


def read_settings_with_raw_texts(path: Path) -> tuple[dict[str, Any], RawTexts]:
    """Returns the content of a settings file, and the text that was typed for its numbers.

    A file whose suffix is not `.json` or `.toml` is read as YAML.
    """
    parse, parse_raw = _PARSERS.get(path.suffix.lower(), (parse_yaml, parse_raw_yaml))
    text = read_settings_text(path)
    data = parse(text, str(path)) if text.strip() else None
    if data is None:
        raise empty_file_error(path)
    if not isinstance(data, dict):
        raise InputError(f"{path} is not a settings file: it should map keys to values.")
    data = lowercase_keys(data, path)
    return data, collect_raw_texts("", data, lowercase_keys(parse_raw(text), path))


def read_settings_text(path: Path) -> str:
    """Returns the text of a settings file, and records the file in the current `Environment`."""
    current_environment.get(Environment()).files.append(str(path.absolute()))
    return read_small_file(path, "settings file")


def empty_file_error(path: Path) -> InputError:
    """Returns the error for a settings file that holds nothing."""
    message = f"The settings file {path} is empty."
    if path.is_fifo():
        message += " It is a pipe, which can be read only once. Save it as a file."
    return InputError(message)


class _YamlLoader(yaml.SafeLoader):
    """Reads `1e-4` as a float, and `007`, `1:30` and dates as text. A repeated key is an error."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """Builds a dict, after checking that no key is repeated."""
        if isinstance(node, yaml.MappingNode):  # `!!map` can tag any node, which PyYAML rejects.
            seen = set()
            for key, _ in node.value:
                if isinstance(key, yaml.ScalarNode) and key.tag != _TAG + "merge":
                    if key.value in seen:
                        problem = f"the key '{key.value}' is repeated"
                        raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                    seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> object:
        """Builds plain data, and rejects every other tag."""
        tag = node.tag.removeprefix(_TAG)
        if tag in _PLAIN_TAGS:
            with contextlib.suppress(LookupError, ValueError):
                return super().construct_object(node, deep)
        problem = f"not a valid {tag}" if tag in _PLAIN_TAGS else f"settings take no tag '{tag}'"
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


class _YamlDumper(yaml.SafeDumper):
    """Quotes any text that `_YamlLoader` would read as a number."""

    def ignore_aliases(self, data: object) -> bool:
        """Writes a repeated value out in full, and not as an alias."""
        return True


_YamlLoader.yaml_implicit_resolvers = {
    first_character: [
        (tag, pattern)
        for tag, pattern in resolvers
        if tag.removeprefix(_TAG) not in ("int", "float", "timestamp", "value")
    ]
    for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _class in (_YamlLoader, _YamlDumper):
    _class.add_implicit_resolver(_TAG + "int", _INTEGER, list("-+0123456789"))
    _class.add_implicit_resolver(_TAG + "float", _FLOAT, list("-+.0123456789"))


def parse_yaml(text: str, source: str) -> Any:
    """Parses YAML into plain data. Errors name the `source`."""
    try:
        root = yaml.compose(text, _YamlLoader)
        SizeBudget().spend(root, source)
        return None if root is None else _YamlLoader("").construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise InputError(f"{source}{line}: {problem}{_yaml_hint(error, text)}.") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise InputError(f"{source}: {first_line(error)}.") from None
    except RecursionError:
        raise nesting_error(source) from None


def _yaml_hint(error: yaml.MarkedYAMLError, text: str) -> str:
    """Returns advice for a common mistake. Only PyYAML's message says which character was wrong."""
    problem = str(error.problem)
    line = error.problem_mark.line if error.problem_mark else 0
    if "'\\t'" in problem:
        return ". Indent with spaces, not tabs"
    if "{" in problem and "${" in text:
        return '. Inside braces or brackets, put quotes around "${...}"'
    if "\xa0" in "".join(text.split("\n")[max(0, line - 1) : line + 1]):
        return ". There is a no-break space here or in the line before. Type a plain one"
    return ""


def parse_raw_yaml(text: str) -> object:
    """Parses YAML that `parse_yaml` has already accepted, and leaves every scalar as text."""
    return yaml.load(text, yaml.BaseLoader)


def parse_scalar(text: str) -> Any:
    """Returns the number, boolean or null that `text` is in YAML, or else the text itself."""
    is_one_word = re.fullmatch(r"[\w.+~-]+", text) and text not in ("-", "---", "...")
    if is_one_word:
        with contextlib.suppress(InputError):
            return parse_yaml(text, text)
    return text


def dump_yaml(data: object, compact: bool = False) -> str:
    """Returns YAML that `parse_yaml` reads back as `data`, with the keys in their order.

    With `compact`, a list or a mapping that holds only scalars is written in brackets or braces.
    """
    flow_style = None if compact else False
    return yaml.dump(
        data,
        Dumper=_YamlDumper,
        sort_keys=False,
        allow_unicode=True,
        width=100,
        default_flow_style=flow_style,
    )


def parse_json(text: str, source: str, allow_hjson: bool = False) -> Any:
    """Parses JSON into plain data. A repeated key is an error, and errors name the `source`.

    With `allow_hjson`, the text may also be Hjson, which has comments and trailing commas.
    """

    def make_dict(pairs: list[tuple[str, object]]) -> dict[str, object]:
        mapping = {}
        for key, value in pairs:
            if key in mapping:
                raise InputError(f"{source}: the key '{key}' is repeated.")
            mapping[key] = value
        return mapping

    try:
        try:
            data = json.loads(text, object_pairs_hook=make_dict)
        except json.JSONDecodeError as error:
            if not allow_hjson:
                raise
            data = _parse_hjson(text, source, error, make_dict)
    except json.JSONDecodeError as error:
        raise InputError(f"{source}, line {error.lineno}: {_describe_json_error(error)}") from None
    except (ValueError, OverflowError):
        raise InputError(f"{source} holds a number that is too large.") from None
    except RecursionError:
        raise nesting_error(source) from None
    SizeBudget().spend(data, source)
    return data


def _describe_json_error(error: json.JSONDecodeError) -> str:
    rest_of_line = error.doc[error.pos :].partition("\n")[0][:40]
    place = repr(rest_of_line) if rest_of_line else "the end of the line"
    message = f"{error.msg.removesuffix(' at')} at {place}."
    if rest_of_line.startswith(("/", "#", "}", "]", ",")):
        message += " JSON has no comments, and no comma before a closing bracket."
    return message


def _parse_hjson(
    text: str,
    source: str,
    json_error: json.JSONDecodeError,
    make_dict: Callable[[list[tuple[str, object]]], object],
) -> object:
    """Parses as Hjson a text that failed as JSON with `json_error`."""
    json_message = f"{source}, line {json_error.lineno}: {json_error.msg}."
    hjson = import_extra("hjson", "hjson", f"{json_message} Reading more than plain JSON")
    try:
        return hjson.loads(text, object_pairs_hook=make_dict)
    except hjson.HjsonDecodeError as error:
        raise InputError(f"{source}, line {error.lineno}: {error.msg}.") from None
    except IndexError:  # hjson runs off the end of a comment or a string that is not closed.
        raise InputError(json_message) from None


def _parse_toml(text: str, source: str) -> object:
    """Parses TOML into plain data, with dates and times as text."""
    try:
        data = tomllib.loads(text)
    except ValueError as error:
        raise InputError(f"{source} is not valid TOML: {error}.") from None
    except RecursionError:
        raise nesting_error(source) from None
    SizeBudget().spend(data, source)
    return map_leaves(data, lambda leaf: leaf if type(leaf) in SCALAR_TYPES else leaf.isoformat())


# For each suffix, the parser, and a second one that leaves floats as the text that was typed.
_PARSERS: dict[str, tuple[Callable[[str, str], object], Callable[[str], object]]] = {
    ".json": (parse_json, lambda text: json.loads(text, parse_float=str)),
    ".toml": (_parse_toml, lambda text: tomllib.loads(text, parse_float=str)),
}
