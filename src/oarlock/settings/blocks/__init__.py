"""`type` blocks: the name of a class or function, and its keyword arguments."""

import functools
import inspect
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from oarlock.errors import InputError, suggest
from oarlock.settings.blocks import registry
from oarlock.settings.blocks.arguments import Signature
from oarlock.settings.environment import refuse_unset
from oarlock.settings.paths import absolute, absolute_if_path
from oarlock.settings.spelling import Spellings, as_text_if_wanted, spellings_within

FACT = re.compile(r"\$\{facts\.(\w+)\}")


@dataclass
class Block:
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
    def parse(cls, value: Any) -> "Block":
        if not isinstance(value, dict):
            if isinstance(value, bool | int | float | None):
                raise ValueError("it should be a block with a 'type'")
            return value if isinstance(value, Block) else cls(value)
        arguments = {str(name): argument for name, argument in value.items() if name != "type"}
        if not (isinstance(value.get("type"), str) or callable(value.get("type"))):
            raise ValueError("it needs a 'type', such as 'file.py:Name'")
        return cls(value["type"], arguments)

    def target(self) -> Any:
        return registry.find(self.type, self.key) if isinstance(self.type, str) else self.type

    @property
    def name(self) -> str:
        name = self.type if isinstance(self.type, str) else registry.describe(self.type)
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
            self.arguments[name] = signature.checked(name, value, f"{self.key}.{name}")
        for name in signature.required():
            if name not in self.arguments and name not in reserved:
                raise InputError(f"{self.key}.{name} is missing: {self.name} needs it.")
        return [f"{self.key}.{name}" for name in dropped]

    def _settled(self, name: str, value: Any, is_path: bool) -> Any:
        base = self.bases.get(name, Path.cwd())
        if isinstance(value, str) and not FACT.search(value):
            if is_path and not value:
                raise InputError(f"{self.key}.{name} is empty. Give a path.")
            return absolute(value, base) if is_path else absolute_if_path(name, value, base)
        if type(value) is list:
            return [self._settled(name, item, is_path) for item in value]
        if type(value) is dict and registry.names_code(value.get("type")):
            value = Block.parse(value)
            value.key, value.bases = f"{self.key}.{name}", dict.fromkeys(value.arguments, base)
            value.spellings = spellings_within(name, self.spellings)
            if value.arguments or inspect.isclass(value.target()):
                value.check()
        return value

    def keywords(self, facts: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The arguments, with the dataset's facts filled in and nested blocks built."""

        def filled(value: Any, key: str) -> Any:
            def fact(match: re.Match[str]) -> Any:
                if match[1] not in (facts or {}):
                    raise InputError(
                        f"{key}: the training dataset publishes no fact '{match[1]}' in its "
                        f"'facts' attribute. {suggest(match[1], facts or {})}"
                    )
                return (facts or {})[match[1]]

            if isinstance(value, Block):
                # A bare function that needs inputs, such as an activation, is passed as it is.
                return value.target() if value.is_function_of(1) else value.build(facts=facts)
            if isinstance(value, str):
                whole = FACT.fullmatch(value)
                return fact(whole) if whole else FACT.sub(lambda match: str(fact(match)), value)
            if type(value) in (list, tuple):
                return type(value)(filled(item, key) for item in value)
            if type(value) is dict:
                return {name: filled(item, f"{key}.{name}") for name, item in value.items()}
            return value

        return {name: filled(value, f"{self.key}.{name}") for name, value in self.arguments.items()}

    def build(self, *inputs: Any, facts: Mapping[str, Any] | None = None, **extra: Any) -> Any:
        if not self.is_factory():
            return self.target()
        target, keywords = self.target(), self.keywords(facts)
        try:
            return target(*inputs, **{**extra, **keywords})
        except InputError as error:
            raise InputError(f"{self.key}: {error}") from error
        except (ValueError, OSError) as error:  # How constructors refuse their arguments.
            raise InputError(f"{self.key}: {registry.explain(error)}") from error

    def build_function(
        self, inputs: int, facts: Mapping[str, Any] | None = None
    ) -> Callable[..., Any]:
        """A callable of `inputs` inputs: the named function itself, or what its factory makes."""
        if self.is_function_of(inputs):
            keywords = self.keywords(facts)
            return functools.partial(self.target(), **keywords) if keywords else self.target()
        function = self.build(facts=facts)
        if not callable(function):
            raise InputError(f"{self.key}: {self.name} gave {function!r}, which is not callable.")
        return function
