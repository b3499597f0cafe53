"""Checks a block's keyword arguments against the signature of what it names."""

import inspect
import os
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from oarlock.errors import InputError, not_allowed
from oarlock.settings.spelling import as_numbers_if_wanted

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

    def checked(self, name: str, value: Any, key: str) -> Any:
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
            raise InputError(not_allowed(key, value, error.errors()[0])) from None


def _mentions_path(annotation: Any) -> bool:
    origin = typing.get_origin(annotation) or annotation
    return origin in (Path, os.PathLike) or any(map(_mentions_path, typing.get_args(annotation)))


def _is_plain(annotation: Any) -> bool:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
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
