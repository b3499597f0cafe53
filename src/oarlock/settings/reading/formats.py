"""Reads YAML, JSON and TOML as plain data, without YAML 1.1's surprises about numbers."""

import contextlib
import json
import re
import tomllib
from pathlib import Path
from typing import Any

import yaml

from oarlock.errors import InputError, first_line
from oarlock.extras import import_extra
from oarlock.io.decoding import read_small_file
from oarlock.settings.coercion import Spellings, spellings_of
from oarlock.settings.environment import Environment, current
from oarlock.settings.limits import Allowance, too_deep
from oarlock.settings.reading.keys import in_lower_case
from oarlock.settings.trees import SCALARS, map_leaves

_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = ("null", "bool", "int", "float", "str", "seq", "map")
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9_]{0,99}|0x[0-9a-fA-F]{1,99})$")
_FLOAT = re.compile(
    r"[-+]?(([0-9][0-9_]*\.[0-9_]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+"
    r"|\.(inf|Inf|INF|nan|NaN|NAN))$"
)


class _Loader(yaml.SafeLoader):
    """`1e-4` is a float; `007`, `1:30` and dates are text; a repeated key is an error."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode) and key.tag != _TAG + "merge":
                if key.value in seen:
                    problem = f"the key '{key.value}' is repeated"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        tag = node.tag.removeprefix(_TAG)
        if tag in _PLAIN_TAGS:
            with contextlib.suppress(LookupError, ValueError):
                return super().construct_object(node, deep)
        problem = f"not a valid {tag}" if tag in _PLAIN_TAGS else f"settings take no tag '{tag}'"
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


class _Dumper(yaml.SafeDumper):
    """Quotes text that `_Loader` would read as a number."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Loader.yaml_implicit_resolvers = {
    first: [
        (tag, pattern)
        for tag, pattern in resolvers
        if tag.removeprefix(_TAG) not in ("int", "float", "timestamp", "value")
    ]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver(_TAG + "int", _INTEGER, list("-+0123456789"))
    _side.add_implicit_resolver(_TAG + "float", _FLOAT, list("-+.0123456789"))


def parse_yaml(text: str, source: str) -> Any:
    try:
        root = yaml.compose(text, _Loader)
        Allowance().spend(root, source)
        return root and _Loader("").construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise InputError(f"{source}{line}: {problem}{_yaml_hint(error, text)}.") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise InputError(f"{source}: {first_line(error)}.") from None
    except RecursionError:
        raise too_deep(source) from None


def yaml_as_typed(text: str) -> Any:
    """Returns what `parse_yaml` has accepted, with every scalar as its text."""
    return yaml.load(text, yaml.BaseLoader)


def _yaml_hint(error: yaml.MarkedYAMLError, text: str) -> str:
    problem = str(error.problem)
    number = error.problem_mark.line if error.problem_mark else 0
    if "'\\t'" in problem:
        return ". Indent with spaces, not tabs"
    if "{" in problem and "${" in text:
        return '. Inside braces or brackets, put quotes around "${...}"'
    if "\xa0" in "".join(text.split("\n")[max(0, number - 1) : number + 1]):
        return ". There is a no-break space here or in the line before. Type a plain one"
    return ""


def parse_word(text: str) -> Any:
    """A number, a boolean or null as in YAML, or else the text itself."""
    is_word = re.fullmatch(r"[\w.+~-]+", text) and text not in ("-", "---", "...")
    with contextlib.suppress(InputError):
        return parse_yaml(text, text) if is_word else text
    return text


def dump_yaml(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)


def parse_json(text: str, source: str, is_loose: bool = False) -> Any:
    """If `is_loose`, it may be Hjson, which has comments and trailing commas."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in pairs:
            if key in mapping:
                raise InputError(f"{source}: the key '{key}' is repeated.")
            mapping[key] = value
        return mapping

    try:
        try:
            data = json.loads(text, object_pairs_hook=unique)
        except json.JSONDecodeError as error:
            if not is_loose:
                raise
            data = _parse_hjson(text, source, error, unique)
    except json.JSONDecodeError as error:
        raise InputError(f"{source}, line {error.lineno}: {_json_problem(error)}") from None
    except (ValueError, OverflowError):
        raise InputError(f"{source} holds a number that is too large.") from None
    except RecursionError:
        raise too_deep(source) from None
    Allowance().spend(data, source)
    return data


def _json_problem(error: json.JSONDecodeError) -> str:
    found = error.doc[error.pos :].partition("\n")[0][:40]
    hint = " JSON has no comments, and no comma before a closing bracket."
    place = repr(found) if found else "the end of the line"
    return f"{error.msg.removesuffix(' at')} at {place}.{hint * found.startswith((*'/#}],',))}"


def _parse_hjson(text: str, source: str, as_json: json.JSONDecodeError, gather: Any) -> Any:
    fault = f"{source}, line {as_json.lineno}: {as_json.msg}."
    hjson = import_extra("hjson", "hjson", f"{fault} Reading more than plain JSON")
    try:
        return hjson.loads(text, object_pairs_hook=gather)
    except hjson.HjsonDecodeError as error:
        raise InputError(f"{source}, line {error.lineno}: {error.msg}.") from None
    except IndexError:  # It runs off the end of a comment or a text that is not closed.
        raise InputError(fault) from None


def read_settings_text(path: Path) -> str:
    current.get(Environment()).files.append(str(path.absolute()))
    return read_small_file(path, "settings file")


def empty_file(path: Path) -> InputError:
    why = " It is a pipe, which can be read only once. Save it as a file." * path.is_fifo()
    return InputError(f"The settings file {path} is empty.{why}")


def _parse_toml(text: str, source: str) -> Any:
    try:
        data = tomllib.loads(text)
    except ValueError as error:
        raise InputError(f"{source} is not valid TOML: {error}.") from None
    except RecursionError:
        raise too_deep(source) from None
    Allowance().spend(data, source)
    return map_leaves(data, lambda leaf: leaf if type(leaf) in SCALARS else leaf.isoformat())


def read_spelt_settings(path: Path) -> tuple[dict[str, Any], Spellings]:
    """Reads a JSON or TOML file by its suffix, and any other as YAML."""
    readers: dict[str, Any] = {
        ".json": (parse_json, lambda text: json.loads(text, parse_float=str)),
        ".toml": (_parse_toml, lambda text: tomllib.loads(text, parse_float=str)),
    }
    parse, as_typed = readers.get(path.suffix.lower(), (parse_yaml, yaml_as_typed))
    text = read_settings_text(path)
    data = parse(text, str(path)) if text.strip() else None
    if data is None:
        raise empty_file(path)
    if not isinstance(data, dict):
        raise InputError(f"{path} is not a settings file: it should map keys to values.")
    data = in_lower_case(data, path)
    return data, spellings_of("", data, in_lower_case(as_typed(text), path))


def read_settings_file(path: Path) -> dict[str, Any]:
    return read_spelt_settings(path)[0]
