"""The kinds of rule from which a trainer's `Translation` is made.

Every key of a config ends up in one place. A rule reads it, or it is reported as unused, or it is
reported as unknown. Where a rule takes a function, that function is given the `Source`.
"""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from oarlock.errors import InputError, closest_name, short_repr
from oarlock.settings import patterns
from oarlock.settings.conversion.result import Conversion
from oarlock.settings.conversion.source import Source
from oarlock.settings.trees import ABSENT

Condition = Callable[[Source], object]

_ALWAYS_DIFFERS = (
    "The initial weights, the order of the samples and all other random draws are Oarlock's own."
)


class Rule:
    """The base class of the rules."""

    def apply(self, source: Source, result: Conversion) -> None:
        """Reads from the config, and adds to the result."""


@dataclass(frozen=True)
class Key(Rule):
    """Declares a key with its type and the trainer's default, and copies it to the setting `to`."""

    name: str
    kind: Any
    default: Any = ABSENT
    to: str | None = None

    def apply(self, source: Source, result: Conversion) -> None:
        """Copies the value, if the rule names a setting."""
        if self.to:
            result.set(self.to, source[self.name])


@dataclass(frozen=True)
class Set(Rule):
    """Gives a setting a value, or the result of a function. `when` may limit the rule."""

    setting: str
    value: Callable[[Source], object] | bool | float | str | list[Any] | None
    when: Condition | None = None

    def apply(self, source: Source, result: Conversion) -> None:
        """Writes the setting."""
        if self.when is None or self.when(source):
            result.set(self.setting, self.value(source) if callable(self.value) else self.value)


@dataclass(frozen=True)
class Only(Rule):
    """Refuses a config whose key is not one of the `values`, because the recipe `lacks` that.

    The trainer's `default` for the key is the first of the values, unless it is given.
    """

    name: str
    values: Sequence[object]
    lacks: str
    default: object = ABSENT

    def apply(self, source: Source, result: Conversion) -> None:
        """Raises unless the key has one of the values."""
        value = source.take(self.name, self.values[0] if self.default is ABSENT else self.default)
        if value not in self.values:
            allowed = json.dumps(self.values[0]).strip('"')
            raise InputError(
                f"{self.name} is {short_repr(value)}, which has no counterpart: {self.lacks}. To "
                f"convert the rest, add {self.name}={allowed}"
            )


@dataclass(frozen=True)
class Differs(Rule):
    """Reports a difference in the mathematics, which the `keys` give rise to, if there are any."""

    keys: str
    text: str | Callable[[Source], str]
    when: Condition | None = None

    def apply(self, source: Source, result: Conversion) -> None:
        """Adds the difference to the report."""
        if self.when is None or self.when(source):
            names = self.keys.split()
            for name in names:
                source.take(name)
            text = self.text(source) if callable(self.text) else self.text
            result.differences.append(f"{', '.join(names)}: {text}" if names else text)


@dataclass(frozen=True)
class Group(Rule):
    """Some rules that apply only `when` a condition holds."""

    when: Condition
    rules: Sequence[Rule]

    def apply(self, source: Source, result: Conversion) -> None:
        """Applies the rules, if the condition holds."""
        if self.when(source):
            _apply_all(self.rules, source, result)


@dataclass(frozen=True)
class Translation:
    """How one trainer's config becomes settings.

    Attributes:
        trainer: The trainer's name in messages.
        signs: Any of these shows that a config is this trainer's. A sign is a key, or several.
        rules: The rules, in the order of the settings that they write.
        unused: Patterns of the keys that change no mathematics, separated by white space.
        types: For each key that names code, the only name that the rules are about.
    """

    trainer: str
    signs: Sequence[str]
    rules: Sequence[Rule]
    unused: str
    types: Mapping[str, str] = field(default_factory=dict)

    def keys(self) -> dict[str, tuple[Any, Any]]:
        """Returns the type and the default of each key that the rules declare."""
        rules = _flatten(self.rules)
        return {rule.name: (rule.kind, rule.default) for rule in rules if isinstance(rule, Key)}

    def apply(self, source: Source, result: Conversion, variables: Collection[str]) -> None:
        """Applies the rules, and sorts the keys that none has read into unused and unknown ones.

        `variables` are the top-level keys whose values the config has substituted elsewhere.
        """
        for key, name in self.types.items():
            if source.take(key) != name:
                raise InputError(
                    f"{key} is {short_repr(source.peek(key))}, and only {name} has a recipe. For "
                    "code of your own, write settings that name it. They may be in HOCON, with "
                    "type_ and the names that oarlock.register gives."
                )
        _apply_all(self.rules, source, result)
        result.differences.append(_ALWAYS_DIFFERS)
        result.missing_paths = source.missing_paths
        # A declared key that no rule has read is one that the other keys have turned off.
        limited = [rule.name for rule in _flatten(self.rules) if isinstance(rule, Only)]
        harmless = [*self.unused.split(), *source.declared, *limited]
        for key in source.unread_keys():
            if any(patterns.matches(pattern, key, below=True) for pattern in harmless):
                result.unused_keys.append(key)
            elif key.partition(".")[0] not in variables:
                similar = closest_name(key, source.declared, cutoff=0.9)
                result.unknown_keys.append(f"{key} (did you mean {similar}?)" if similar else key)


def _apply_all(rules: Sequence[Rule], source: Source, result: Conversion) -> None:
    """Applies every rule, and then raises one error with all the problems."""
    problems = []
    for rule in rules:
        try:
            rule.apply(source, result)
        except InputError as error:
            problems += str(error).splitlines()
    if problems:
        raise InputError("\n".join(dict.fromkeys(problems)))


def _flatten(rules: Sequence[Rule]) -> list[Rule]:
    nested = (_flatten(rule.rules) if isinstance(rule, Group) else [rule] for rule in rules)
    return [rule for group in nested for rule in group]
