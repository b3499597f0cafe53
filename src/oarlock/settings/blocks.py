"""Checks and instantiates `type` blocks, with which settings name a class or a function to call.

    model:
      type: net.py:Net
      width: 256
      vocabulary: ${facts.vocabulary}

This block builds `Net(width=256, vocabulary=...)`. A `${facts.NAME}` is filled in when the block is
built, from the `facts` attribute of the training dataset. `registry` finds the code that `type`
names, and `Signature` validates the arguments against that code's annotations.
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
from oarlock.settings.coercion import RawTexts, coerce_to_numbers, coerce_to_text, raw_texts_under
from oarlock.settings.environment import check_variables_are_set
from oarlock.settings.paths import absolute_if_path, absolute_path

FACT_PATTERN = re.compile(r"\$\{facts\.(\w+)\}")

_PLAIN_TYPES = (bool, int, float, str, type(None), Path)
_CONTAINERS = (list, tuple, Sequence, dict, Mapping)
_UNIONS = (typing.Union, types.UnionType)


@dataclass
class TypeBlock:
    """A class or a function to call, with its keyword arguments.

    Attributes:
        type: A name such as `net.py:Net`. From Python it may also be the class or the function
            itself, or a finished object, which takes no arguments.
        arguments: The keyword arguments.
        key: The block's dotted key in the settings, for error messages.
        bases: For each argument, the folder against which its relative paths are resolved.
        stale: The arguments that were written for a type which a later file or override replaced.
            They are dropped if the new type does not take them.
        implied: The arguments that were filled in from another setting, as a dataset's `path` is
            from `data.path`. They are left out when the settings are saved.
        raw_texts: The original text of the arguments that were parsed as something else, such as
            "1.10" for the float 1.1, by their keys within the block.
    """

    type: Any
    arguments: dict[str, Any] = field(default_factory=dict)
    key: str = ""
    bases: dict[str, Path] = field(default_factory=dict)
    stale: set[str] = field(default_factory=set)
    implied: set[str] = field(default_factory=set)
    raw_texts: RawTexts = field(default_factory=dict)

    @classmethod
    def parse(cls, value: object) -> "TypeBlock":
        """Makes a block from a dict that has a `type`, or from a bare name, callable or object."""
        if isinstance(value, TypeBlock):
            return value
        if isinstance(value, bool | int | float | None):
            raise ValueError("it should be a block with a 'type'")
        if not isinstance(value, dict):
            return cls(value)
        arguments = {str(name): argument for name, argument in value.items() if name != "type"}
        if not (isinstance(value.get("type"), str) or callable(value.get("type"))):
            raise ValueError("it needs a 'type', such as 'file.py:Name'")
        return cls(value["type"], arguments)

    def target(self) -> Any:
        """Returns the class, function or object that `type` names, importing it if need be."""
        if isinstance(self.type, str):
            return registry.resolve_type(self.type, self.key)
        return self.type

    @property
    def name(self) -> str:
        """The target's name without its file or module, for messages."""
        name = self.type if isinstance(self.type, str) else registry.qualified_name(self.type)
        return name.rpartition(":")[2]

    def is_factory(self) -> bool:
        """Returns whether the target is a class or a function, and not a finished object."""
        target = self.target()
        return (
            inspect.isclass(target)
            or inspect.isroutine(target)
            or isinstance(target, functools.partial)
        )

    def is_function_of(self, count: int) -> bool:
        """Returns whether the target is a function of `count` inputs, and not a factory for one.

        It is such a function if at least `count` required parameters are left, apart from
        `context`, once the block's arguments are given. So `loss(output, batch)` is a function of 2
        inputs, and `make_loss(weight)` is not.
        """
        target = self.target()
        if inspect.isclass(target) or not self.is_factory():
            return False
        unfilled = set(Signature(target).required()) - {*self.arguments, "context"}
        return len(unfilled) >= count

    def check(self, inputs: int = 0, supplied: Collection[str] = ()) -> list[str]:
        """Validates the arguments against the target's signature, and converts them in place.

        Args:
            inputs: How many leading parameters the caller passes itself, such as an optimizer's
                `params`.
            supplied: The names of other parameters that the caller passes itself.

        Returns:
            The keys of the stale arguments that were dropped.
        """
        if not self.is_factory():
            if self.arguments:
                raise InputError(f"{self.key}: {self.name} is an object, and takes no arguments.")
            return []
        signature = Signature(self.target())
        reserved = [*list(signature.parameters)[:inputs], *supplied]
        dropped = [
            name for name in self.arguments if name in self.stale and not signature.takes(name)
        ]
        self.arguments = {
            name: value for name, value in self.arguments.items() if name not in dropped
        }
        for name, value in self.arguments.items():
            key = f"{self.key}.{name}"
            if name in reserved or not signature.takes(name):
                known = [other for other in signature.parameters if other not in reserved]
                raise InputError(
                    f"{key}: {self.name} takes no such argument "
                    f"(given {value!r}). {suggest(name, known)}"
                )
            check_variables_are_set(key, value)
            value = coerce_to_text(value, signature.annotation(name), name, self.raw_texts)
            value = self._prepare_argument(name, value, signature)
            self.arguments[name] = signature.validate(name, value, key)
        for name in signature.required():
            if name not in self.arguments and name not in reserved:
                raise InputError(f"{self.key}.{name} is missing: {self.name} needs it.")
        return [f"{self.key}.{name}" for name in dropped]

    def _prepare_argument(self, name: str, value: Any, signature: "Signature") -> Any:
        """Makes the paths in an argument absolute, and parses and checks the blocks inside it."""
        base = self.bases.get(name, Path.cwd())
        is_path = signature.is_path(name)
        if isinstance(value, str) and not FACT_PATTERN.search(value):
            if is_path and not value:
                raise InputError(f"{self.key}.{name} is empty. Give a path.")
            return absolute_path(value, base) if is_path else absolute_if_path(name, value, base)
        if type(value) is list:
            return [self._prepare_argument(name, item, signature) for item in value]
        if type(value) is dict and registry.names_code(value.get("type")):
            nested = TypeBlock.parse(value)
            nested.key = f"{self.key}.{name}"
            nested.bases = dict.fromkeys(nested.arguments, base)
            nested.raw_texts = raw_texts_under(name, self.raw_texts)
            if nested.arguments and signature.is_callable(name) and nested.is_function_of(1):
                inputs = set(Signature(nested.target()).required()) - set(nested.arguments)
                nested.check(supplied=inputs)
            elif nested.arguments or inspect.isclass(nested.target()):
                nested.check()
            return nested
        return value

    def resolve_arguments(self, facts: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Returns the arguments, with the dataset's facts filled in and nested blocks built."""
        return {
            name: _resolve_argument(value, f"{self.key}.{name}", facts or {})
            for name, value in self.arguments.items()
        }

    def build(self, *inputs: Any, facts: Mapping[str, Any] | None = None, **extra: Any) -> Any:
        """Calls the target and returns the result. A finished object is returned as it is.

        Args:
            *inputs: Positional arguments for the target.
            facts: The values for any `${facts.NAME}` in the block's arguments.
            **extra: More keyword arguments. A block's argument of the same name takes precedence.
        """
        if not self.is_factory():
            return self.target()
        target = self.target()
        keywords = self.resolve_arguments(facts)
        try:
            return target(*inputs, **{**extra, **keywords})
        except InputError as error:
            raise InputError(f"{self.key}: {error}") from error
        except (ValueError, OSError) as error:  # Constructors reject bad arguments with these.
            raise InputError(f"{self.key}: {registry.format_error(error)}") from error

    def build_function(
        self, inputs: int, facts: Mapping[str, Any] | None = None
    ) -> Callable[..., Any]:
        """Returns a callable that takes `inputs` inputs, such as a loss or a collate function.

        If the target is such a function, the block's arguments are bound to it. Otherwise the
        target is called, and must return a callable.
        """
        if self.is_function_of(inputs):
            keywords = self.resolve_arguments(facts)
            return functools.partial(self.target(), **keywords) if keywords else self.target()
        function = self.build(facts=facts)
        if not callable(function):
            raise InputError(f"{self.key}: {self.name} gave {function!r}, which is not callable.")
        return function


def _resolve_argument(value: Any, key: str, facts: Mapping[str, Any]) -> Any:
    """Returns the argument at `key`, with its facts filled in and its nested blocks built."""

    def look_up(reference: re.Match[str]) -> Any:
        name = reference[1]
        if name not in facts:
            raise InputError(
                f"{key}: the training dataset publishes no fact '{name}' in its "
                f"'facts' attribute. {suggest(name, facts)}"
            )
        return facts[name]

    if isinstance(value, TypeBlock):
        # A function that needs inputs, such as an activation, is passed without being called.
        if value.is_function_of(1):
            return value.build_function(1, facts)
        return value.build(facts=facts)
    if isinstance(value, str):
        whole = FACT_PATTERN.fullmatch(value)
        if whole:
            return look_up(whole)
        return FACT_PATTERN.sub(lambda reference: str(look_up(reference)), value)
    if type(value) in (list, tuple):
        return type(value)(_resolve_argument(item, key, facts) for item in value)
    if type(value) is dict:
        return {
            name: _resolve_argument(item, f"{key}.{name}", facts) for name, item in value.items()
        }
    return value


class Signature:
    """The parameters of a class or a function, against which arguments can be validated.

    Attributes:
        parameters: The named parameters, without `*args` and `**kwargs`.
        takes_any: Whether there is a `**kwargs`. A callable with no signature is taken to have one.
    """

    def __init__(self, target: Callable[..., Any]) -> None:
        try:
            parameters = list(inspect.signature(target).parameters.values())
        except (TypeError, ValueError):  # The target is written in C.
            parameters = [inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)]
        self.takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self.parameters = {
            each.name: each
            for each in parameters
            if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
        }
        function = target.__init__ if inspect.isclass(target) else target
        self._globals = getattr(inspect.unwrap(function), "__globals__", {})

    def takes(self, name: str) -> bool:
        """Returns whether the target accepts an argument of that name."""
        return self.takes_any or name in self.parameters

    def required(self) -> list[str]:
        """Returns the names of the parameters that have no default."""
        return [name for name, each in self.parameters.items() if each.default is each.empty]

    def annotation(self, name: str) -> Any:
        """Returns a parameter's evaluated annotation, or `Any` if it has none that evaluates.

        Each annotation is evaluated alone, so that a name which is imported only for type checkers
        does not spoil the others.
        """
        parameter = self.parameters.get(name)
        if parameter is None or parameter.annotation is parameter.empty:
            return Any
        holder = types.SimpleNamespace(__annotations__={name: parameter.annotation})
        try:
            return typing.get_type_hints(holder, self._globals)[name]
        except Exception:
            return Any

    def is_path(self, name: str) -> bool:
        """Returns whether the parameter's annotation mentions `Path` or `os.PathLike`."""
        return _mentions(self.annotation(name), (Path, os.PathLike))

    def is_callable(self, name: str) -> bool:
        """Returns whether the parameter's annotation mentions `Callable`."""
        return _mentions(self.annotation(name), (Callable,))

    def validate(self, name: str, value: Any, key: str) -> Any:
        """Returns `value` converted to the type of the parameter `name`.

        Only annotations of plain data, such as `int` or `list[str]`, are enforced. A value that
        does not fit one raises an `InputError`, which names the setting `key`.
        """
        annotation = self.annotation(name)
        if not _is_plain_value(value):
            return value
        default = self.parameters[name].default if name in self.parameters else None
        if not _is_plain_annotation(annotation):
            return coerce_to_numbers(value, annotation, default)
        if value is None and default is None:
            return None
        if isinstance(value, bool) and annotation in (int, float, int | None, float | None):
            raise InputError(f"{key}: {str(value).lower()} is not a number.")
        try:
            return TypeAdapter(annotation).validate_python(value)
        except ValidationError as error:
            raise InputError(describe_validation_error(key, value, error.errors()[0])) from None


def _mentions(annotation: object, kinds: tuple[object, ...]) -> bool:
    origin = typing.get_origin(annotation) or annotation
    return origin in kinds or any(_mentions(each, kinds) for each in typing.get_args(annotation))


def _is_plain_annotation(annotation: object) -> bool:
    """Returns whether an annotation allows only scalars, paths and containers of them."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin is Literal:
        return True
    if origin in _UNIONS:
        return all(_is_plain_annotation(member) for member in arguments)
    if origin in _CONTAINERS:
        return all(argument is ... or _is_plain_annotation(argument) for argument in arguments)
    return annotation in _PLAIN_TYPES


def _is_plain_value(value: object) -> bool:
    """Returns whether a value holds only scalars and paths, and no unresolved `${facts.NAME}`."""
    if isinstance(value, dict):
        return all(map(_is_plain_value, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain_value, value))
    if isinstance(value, str):
        return "${facts." not in value
    return isinstance(value, _PLAIN_TYPES)
