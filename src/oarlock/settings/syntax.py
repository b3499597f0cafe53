"""Reads YAML and JSON as plain data, without YAML 1.1's surprises about numbers."""

import contextlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from oarlock.errors import InputError, import_extra
from oarlock.settings.decoding import read_small_file
from oarlock.settings.letter_case import in_lower_case

MOST_VALUES = 100_000
MOST_DEPTH = 32

_TAG = "tag:yaml.org,2002:"
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9_]*|0x[0-9a-fA-F]+)$")
_FLOAT = re.compile(
    r"[-+]?(([0-9][0-9_]*\.[0-9_]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+"
    r"|\.(inf|Inf|INF|nan|NaN|NAN))$"
)


class _Loader(yaml.SafeLoader):
    """`1e-4` is a float; `007`, `1:30` and dates are text; a repeated key is an error."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _TAG + "merge":
                if key.value in seen:
                    problem = f"the key '{key.value}' is repeated"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_document(self, node: yaml.Node) -> Any:
        _check_size(node)
        return super().construct_document(node)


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


def _check_size(root: yaml.Node) -> None:
    """Counts values with aliases expanded, so that a small file cannot stand for a huge one."""
    pending, count = [(root, 0)], 0
    while pending:
        node, depth = pending.pop()
        count += 1
        if count > MOST_VALUES or depth > MOST_DEPTH:
            raise yaml.YAMLError(
                f"settings may hold at most {MOST_VALUES:,} values, nested {MOST_DEPTH} deep"
            )
        if isinstance(node, yaml.MappingNode):
            pending += [(part, depth + 1) for pair in node.value for part in pair]
        elif isinstance(node, yaml.SequenceNode):
            pending += [(item, depth + 1) for item in node.value]


def parse_yaml(text: str, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = ". Indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        if "{" in str(error.problem) and "${" in text:
            hint = '. Inside braces or brackets, put quotes around "${...}"'
        raise InputError(f"{source}{line}: {error.problem}{hint}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{source}: {str(error).splitlines()[0]}.") from None
    except RecursionError:
        raise InputError(f"{source}: settings may be nested {MOST_DEPTH} deep at most.") from None


def parse_word(text: str) -> Any:
    """A number, a boolean or null as in YAML, or else the text itself."""
    is_word = re.fullmatch(r"[\w.+~-]+", text) and text not in ("-", "---", "...")
    with contextlib.suppress(InputError):
        return parse_yaml(text, text) if is_word else text
    return text


def escaped(value: Any) -> Any:
    """Text in which nothing is taken for a reference, but for facts."""
    if not isinstance(value, str):
        return value
    return re.sub(r"(\\*)\$\{(?!facts\.\w+\})", r"\1\1\\${", value)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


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
        _check_size(_Dumper(None).represent_data(data))  # type: ignore[arg-type]
    except json.JSONDecodeError as error:
        raise InputError(f"{source}, line {error.lineno}: {error.msg}.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{source}: {error}.") from None
    except RecursionError:
        raise InputError(f"{source}: settings may be nested {MOST_DEPTH} deep at most.") from None
    return data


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
    return read_small_file(path, "settings file")


def read_settings_file(path: Path) -> dict[str, Any]:
    """A YAML or JSON one."""
    parse = parse_json if path.suffix.lower() == ".json" else parse_yaml
    data = parse(read_settings_text(path), str(path))
    if data is None:
        raise InputError(f"The settings file {path} is empty.")
    if not isinstance(data, dict):
        raise InputError(f"{path} is not a settings file: it should map keys to values.")
    return in_lower_case(data, path)
