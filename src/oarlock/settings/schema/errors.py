"""Puts the schema's findings in words: the key, the bad value and the nearest right name."""

import re
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from oarlock.errors import InputError, describe_validation_error, short_repr, suggest
from oarlock.settings.limits import MOST_PROBLEMS
from oarlock.settings.schema.base import Section


def as_input_error(error: ValidationError, root: type[Section], prefix: str = "") -> InputError:
    findings = error.errors()
    # A key that seems to be missing is usually the misspelt one beside it.
    misspelt = {f["loc"][:-1] for f in findings if f["type"] == "extra_forbidden"}
    findings = [f for f in findings if f["type"] != "missing" or f["loc"][:-1] not in misspelt]
    lines = [_describe(finding, root, prefix) for finding in findings[:MOST_PROBLEMS]]
    more = [f"And {len(findings) - len(lines):,} more."] * (len(findings) > len(lines))
    return InputError("\n".join(lines + more))


def _describe(finding: Mapping[str, Any], root: type[Section], prefix: str) -> str:
    location = finding["loc"]
    value = short_repr(finding["input"])
    key = ".".join(map(str, [prefix, *location])).lstrip(".")
    section = _section_at(root, location)
    match finding["type"]:
        case "missing":
            return f"{key} is missing."
        case "extra_forbidden":
            return f"{key} is not a setting (given {value}). {_nearest_key(root, location)}"
        case "model_type" if section:
            keys = ", ".join(section.model_fields)
            return f"{key}: {value} is not allowed: it should be a section, with keys from: {keys}."
        case "literal_error":
            choices = re.findall(r"'([^']*)'", finding["ctx"]["expected"])
            return f"{key}: {value} is not allowed. {suggest(finding['input'], choices)}"
    return describe_validation_error(key, finding["input"], finding)


def _nearest_key(root: type[Section], location: Sequence[str | int]) -> str:
    name = str(location[-1])
    parent = "".join(f"{part}." for part in location[:-1])
    elsewhere = [key for key in _keys(root) if name in (key.split(".")[-1], key.replace(".", "_"))]
    if name in ("lr", "learning_rate", "weight_decay"):
        elsewhere = ["optimizer." + name.replace("learning_rate", "lr")]
    section = _section_at(root, location[:-1])
    nearby = suggest(name, section.model_fields if section else [])
    if elsewhere and (not parent or not nearby.startswith("Did")):
        return f"Did you mean '{elsewhere[0]}'?"
    return nearby.replace("mean '", f"mean '{parent}")


def nested_section(annotation: Any) -> type[Section] | None:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(nested_section, typing.get_args(annotation))), None)


def _section_at(root: type[Section], location: Sequence[str | int]) -> type[Section] | None:
    section: type[Section] | None = root
    is_entry = False
    for part in location:
        if is_entry:  # A name of the user's, for one of several sections.
            is_entry = False
        elif section and isinstance(part, str):
            found = section.model_fields.get(part)
            is_entry = found is not None and typing.get_origin(found.annotation) is dict
            section = nested_section(found.annotation) if found else None
    return section


def _keys(section: type[Section]) -> Iterator[str]:
    for name, found in section.model_fields.items():
        yield name
        if inner := nested_section(found.annotation):
            yield from (f"{name}.{key}" for key in _keys(inner))
