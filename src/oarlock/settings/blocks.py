"""Checks a block's keyword arguments against the signature of what it names.

`type` blocks: the name of a class or function, and its keyword arguments.
"""

import functools
import inspect
import os
import re
import types
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from oarlock.errors import InputError, describe_validation_error, suggest
from oarlock.settings import registry
from oarlock.settings.coercion import (
    Spellings,
    as_numbers_if_wanted,
    as_text_if_wanted,
    spellings_within,
)
from oarlock.settings.environment import refuse_unset
from oarlock.settings.paths import absolute, absolute_if_path

_PLAIN = (bool, int, float, str, type(None), Path)
_CONTAINERS = (list, tuple, Sequence, dict, Mapping)
_UNIONS = (typing.Union, types.UnionType)


class Signature:
    """The parameters that a callable takes by name."""

    def __init__(self, target: Callable[..., Any]) -> None:
        try:
            found = list(inspect.signature(target).parameters.values())
        except (TypeError, ValueError):  # Written in C.
            found = [inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)]
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in found)
        self.parameters = {
            p.name: p for p in found if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        }
        function = target.__init__ if inspect.isclass(target) else target
        self._globals = getattr(inspect.unwrap(function), "__globals__", {})

    def takes(self, name: str) -> bool:
        return self.takes_any or name in self.parameters

    def required(self) -> list[str]:
        return [name for name, p in self.parameters.items() if p.default is p.empty]

    def annotation(self, name: str) -> Any:
        """One at a time, so that a name imported only for type checkers spoils no other."""
        if (
            name not in self.parameters
            or self.parameters[name].annotation is inspect.Parameter.empty
        ):
            return Any
        holder = types.SimpleNamespace(__annotations__={name: self.parameters[name].annotation})
        try:
            return typing.get_type_hints(holder, self._globals)[name]
        except Exception:
            return Any

    def _default(self, name: str) -> Any:
        return self.parameters[name].default if name in self.parameters else None

    def is_path(self, name: str) -> bool:
        return _mentions_path(self.annotation(name))

    def validate(self, name: str, value: Any, key: str) -> Any:
        """The value as its annotation wants it. Only annotations of plain data are enforced."""
        annotation = self.annotation(name)
        if not _is_data(value):
            return value
        if not _is_plain(annotation):
            return as_numbers_if_wanted(value, annotation, self._default(name))
        if value is None and self.parameters[name].default is None:
            return None
        try:
            if isinstance(value, bool) and annotation in (int, float, int | None, float | None):
                raise InputError(f"{key}: {str(value).lower()} is not a number.")
            return TypeAdapter(annotation).validate_python(value)
        except ValidationError as error:
            raise InputError(describe_validation_error(key, value, error.errors()[0])) from None


def _mentions_path(annotation: Any) -> bool:
    origin = typing.get_origin(annotation) or annotation
    return origin in (Path, os.PathLike) or any(map(_mentions_path, typing.get_args(annotation)))


def _is_plain(annotation: Any) -> bool:
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin is Literal:
        return True
    if origin in _UNIONS:
        return all(_is_plain(option) for option in arguments)
    if origin in _CONTAINERS:
        return all(argument is ... or _is_plain(argument) for argument in arguments)
    return annotation in _PLAIN


def _is_data(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_data, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_data, value))
    return isinstance(value, _PLAIN) and not (isinstance(value, str) and "${facts." in value)


FACT_PATTERN = re.compile(r"\$\{facts\.(\w+)\}")


@dataclass
class TypeBlock:
    """What to call and with what, or from Python a finished object in place of both."""

    type: Any
    arguments: dict[str, Any] = field(default_factory=dict)
    key: str = ""
    # The folder that each argument's relative paths start from.
    bases: dict[str, Path] = field(default_factory=dict)
    # Arguments that were written for a type that a later file or override replaced.
    leftovers: set[str] = field(default_factory=set)
    # Arguments that follow from another setting, and so are not written out.
    implied: set[str] = field(default_factory=set)
    # How the arguments were typed, by their keys within the block.
    spellings: Spellings = field(default_factory=dict)

    @classmethod
    def parse(cls, value: Any) -> "TypeBlock":
        if not isinstance(value, dict):
            if isinstance(value, bool | int | float | None):
                raise ValueError("it should be a block with a 'type'")
            return value if isinstance(value, TypeBlock) else cls(value)
        arguments = {str(name): argument for name, argument in value.items() if name != "type"}
        if not (isinstance(value.get("type"), str) or callable(value.get("type"))):
            raise ValueError("it needs a 'type', such as 'file.py:Name'")
        return cls(value["type"], arguments)

    def target(self) -> Any:
        return (
            registry.resolve_type(self.type, self.key) if isinstance(self.type, str) else self.type
        )

    @property
    def name(self) -> str:
        name = self.type if isinstance(self.type, str) else registry.qualified_name(self.type)
        return name.rpartition(":")[2]

    def is_factory(self) -> bool:
        """Whether it makes the object, and is not the object itself."""
        target = self.target()
        return (
            inspect.isclass(target)
            or inspect.isroutine(target)
            or isinstance(target, functools.partial)
        )

    def is_function_of(self, count: int) -> bool:
        """Whether it is itself a function of `count` inputs, and not a factory for one."""
        target = self.target()
        if inspect.isclass(target) or not self.is_factory():
            return False
        unfilled = set(Signature(target).required()) - {*self.arguments, "context"}
        return len(unfilled) >= count

    def check(self, inputs: int = 0, supplied: Collection[str] = ()) -> list[str]:
        """Checks the arguments and settles their values. Returns the leftovers that it dropped.

        The caller passes the first `inputs` parameters itself, and those named in `supplied`.
        """
        if not self.is_factory():
            if self.arguments:
                raise InputError(f"{self.key}: {self.name} is an object, and takes no arguments.")
            return []
        signature = Signature(self.target())
        reserved = [*list(signature.parameters)[:inputs], *supplied]
        dropped = [n for n in self.arguments if n in self.leftovers and not signature.takes(n)]
        self.arguments = {n: value for n, value in self.arguments.items() if n not in dropped}
        for name, value in self.arguments.items():
            if name in reserved or not signature.takes(name):
                known = [known for known in signature.parameters if known not in reserved]
                raise InputError(
                    f"{self.key}.{name}: {self.name} takes no such argument "
                    f"(given {value!r}). {suggest(name, known)}"
                )
            refuse_unset(f"{self.key}.{name}", value)
            value = as_text_if_wanted(value, signature.annotation(name), name, self.spellings)
            value = self._settled(name, value, signature.is_path(name))
            self.arguments[name] = signature.validate(name, value, f"{self.key}.{name}")
        for name in signature.required():
            if name not in self.arguments and name not in reserved:
                raise InputError(f"{self.key}.{name} is missing: {self.name} needs it.")
        return [f"{self.key}.{name}" for name in dropped]

    def _settled(self, name: str, value: Any, is_path: bool) -> Any:
        base = self.bases.get(name, Path.cwd())
        if isinstance(value, str) and not FACT_PATTERN.search(value):
            if is_path and not value:
                raise InputError(f"{self.key}.{name} is empty. Give a path.")
            return absolute(value, base) if is_path else absolute_if_path(name, value, base)
        if type(value) is list:
            return [self._settled(name, item, is_path) for item in value]
        if type(value) is dict and registry.names_code(value.get("type")):
            value = TypeBlock.parse(value)
            value.key = f"{self.key}.{name}"
            value.bases = dict.fromkeys(value.arguments, base)
            value.spellings = spellings_within(name, self.spellings)
            if value.arguments or inspect.isclass(value.target()):
                value.check()
        return value

    def resolve_arguments(self, facts: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The arguments, with the dataset's facts filled in and nested blocks built."""

        def filled(value: Any, key: str) -> Any:
            def fact(match: re.Match[str]) -> Any:
                if match[1] not in (facts or {}):
                    raise InputError(
                        f"{key}: the training dataset publishes no fact '{match[1]}' in its "
                        f"'facts' attribute. {suggest(match[1], facts or {})}"
                    )
                return (facts or {})[match[1]]

            if isinstance(value, TypeBlock):
                # A bare function that needs inputs, such as an activation, is passed as it is.
                return value.target() if value.is_function_of(1) else value.build(facts=facts)
            if isinstance(value, str):
                whole = FACT_PATTERN.fullmatch(value)
                return (
                    fact(whole)
                    if whole
                    else FACT_PATTERN.sub(lambda match: str(fact(match)), value)
                )
            if type(value) in (list, tuple):
                return type(value)(filled(item, key) for item in value)
            if type(value) is dict:
                return {name: filled(item, f"{key}.{name}") for name, item in value.items()}
            return value

        return {name: filled(value, f"{self.key}.{name}") for name, value in self.arguments.items()}

    def build(self, *inputs: Any, facts: Mapping[str, Any] | None = None, **extra: Any) -> Any:
        if not self.is_factory():
            return self.target()
        target = self.target()
        keywords = self.resolve_arguments(facts)
        try:
            return target(*inputs, **{**extra, **keywords})
        except InputError as error:
            raise InputError(f"{self.key}: {error}") from error
        except (ValueError, OSError) as error:  # How constructors refuse their arguments.
            raise InputError(f"{self.key}: {registry.format_error(error)}") from error

    def build_function(
        self, inputs: int, facts: Mapping[str, Any] | None = None
    ) -> Callable[..., Any]:
        """A callable of `inputs` inputs: the named function itself, or what its factory makes."""
        if self.is_function_of(inputs):
            keywords = self.resolve_arguments(facts)
            return functools.partial(self.target(), **keywords) if keywords else self.target()
        function = self.build(facts=facts)
        if not callable(function):
            raise InputError(f"{self.key}: {self.name} gave {function!r}, which is not callable.")
        return function
