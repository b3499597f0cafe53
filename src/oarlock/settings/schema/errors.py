"""Turns pydantic's validation errors into messages with the key, the bad value and a suggestion."""

import re
import typing
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from pydantic import ValidationError

from oarlock.errors import InputError, closest_name, describe_validation_error, short_repr, suggest
from oarlock.settings.limits import MAX_PROBLEMS
from oarlock.settings.schema.base import Section

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails


def as_input_error(error: ValidationError, root: type[Section], prefix: str = "") -> InputError:
    """Returns an error with a line for each problem that pydantic found.

    Args:
        error: The error that validation raised.
        root: The section that was validated.
        prefix: The dotted key of that section, if it is not the top level.
    """
    problems = error.errors()
    # A key that seems to be missing is usually misspelt, so only the unknown key is reported.
    has_unknown_key = {each["loc"][:-1] for each in problems if each["type"] == "extra_forbidden"}
    problems = [
        each
        for each in problems
        if each["type"] != "missing" or each["loc"][:-1] not in has_unknown_key
    ]
    lines = [_describe(problem, root, prefix) for problem in problems[:MAX_PROBLEMS]]
    if len(problems) > MAX_PROBLEMS:
        lines.append(f"And {len(problems) - MAX_PROBLEMS:,} more.")
    return InputError("\n".join(lines))


def _describe(problem: "ErrorDetails", root: type[Section], prefix: str) -> str:
    location = problem["loc"]
    value = short_repr(problem["input"])
    key = ".".join(map(str, [prefix, *location])).lstrip(".")
    section = _section_at(root, location)
    match problem["type"]:
        case "missing":
            return f"{key} is missing."
        case "extra_forbidden":
            return f"{key} is not a setting (given {value}). {_suggest_key(root, location)}"
        case "model_type" if section:
            keys = ", ".join(section.model_fields)
            return f"{key}: {value} is not allowed: it should be a section, with keys from: {keys}."
        case "literal_error":
            hint = suggest(problem["input"], _literal_choices(problem))
            return f"{key}: {value} is not allowed. {hint}"
    return describe_validation_error(key, problem["input"], problem)


def _literal_choices(problem: "ErrorDetails") -> list[str]:
    """Returns the values that a `Literal` allows. pydantic gives them only as "'a' or 'b'"."""
    return re.findall(r"'([^']*)'", problem["ctx"]["expected"])


def _suggest_key(root: type[Section], location: Sequence[str | int]) -> str:
    """Returns a sentence that offers a similar key in the same section, or this key in another."""
    name = str(location[-1])
    parent = "".join(f"{part}." for part in location[:-1])
    section = _section_at(root, location[:-1])
    siblings = list(section.model_fields) if section else []
    similar = closest_name(name, siblings)
    if name in ("lr", "learning_rate", "weight_decay"):
        elsewhere = ["optimizer." + name.replace("learning_rate", "lr")]
    else:
        elsewhere = [
            key for key in _all_keys(root) if name in (key.split(".")[-1], key.replace(".", "_"))
        ]
    # At the top level, a forgotten section is likelier than a typo. Inside a section it is not.
    if elsewhere and (not parent or not similar):
        return f"Did you mean '{elsewhere[0]}'?"
    if similar:
        return f"Did you mean '{parent}{similar}'?"
    return suggest(name, siblings)


def nested_section(annotation: object) -> type[Section] | None:
    """Returns the section class inside an annotation such as `list[TableConfig] | None`, if any."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    for argument in typing.get_args(annotation):
        section = nested_section(argument)
        if section is not None:
            return section
    return None


def _section_at(root: type[Section], location: Sequence[str | int]) -> type[Section] | None:
    """Returns the class of the section at one of pydantic's locations, if a section is there."""
    section: type[Section] | None = root
    is_entry_name = False
    for part in location:
        if is_entry_name:  # The user chose this part, as NAME in `companions.NAME`.
            is_entry_name = False
        elif section and isinstance(part, str):
            field = section.model_fields.get(part)
            is_entry_name = field is not None and typing.get_origin(field.annotation) is dict
            section = nested_section(field.annotation) if field else None
    return section


def _all_keys(section: type[Section]) -> Iterator[str]:
    """Yields the dotted key of every setting in a section and its subsections."""
    for name, field in section.model_fields.items():
        yield name
        subsection = nested_section(field.annotation)
        if subsection:
            yield from (f"{name}.{key}" for key in _all_keys(subsection))
