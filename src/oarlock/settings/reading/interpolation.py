"""Resolves `${a.b}` through OmegaConf, once all layers are stacked."""

import re
import uuid
from typing import Any

from oarlock.errors import InputError, first_line, suggest
from oarlock.settings.blocks import FACT
from oarlock.settings.limits import Allowance
from oarlock.settings.trees import ABSENT, SCALARS, Key, flatten, map_leaves, within

# The dots of a relative reference, and as much of the key as is spelt out.
_REFERENCE = re.compile(r"(?<!\\)(?:\\\\)*\$\{\s*(?:oc\.[\w.]+:\s*)?(\.*)([^${}:,\s]*)")
_MOST_IN_A_TEXT = 100


def escaped(value: Any) -> Any:
    """Text in which nothing is taken for a reference, but for facts."""
    if not isinstance(value, str) or "${" not in value:
        return value
    return re.sub(r"(?<!\\)(\\*)\$\{(?!facts\.\w+\})", r"\1\1\\${", value)


def interpolated(tree: dict[str, Any], only: str | None = None) -> Any:
    """Python objects, and facts that no dataset has given yet, pass through."""
    held: dict[str, Any] = {}
    references: list[str] = []
    mark = uuid.uuid4().hex

    def hold(value: Any) -> Any:
        if type(value) not in SCALARS:
            held[name := f"{mark}{len(held)}"] = value
            return name
        if isinstance(value, str) and "${" in FACT.sub("", value):
            references.append(value)
        return FACT.sub(r"\\\g<0>", value) if isinstance(value, str) else value

    def release(value: Any) -> Any:
        return held.get(value, value) if isinstance(value, str) else value

    plain = map_leaves(tree, hold)
    if not references:
        return tree[only] if only else tree
    try:
        _Expansion(plain).check()
        return map_leaves(_resolved(plain, only), release)
    except RecursionError:
        raise InputError("The settings' ${...} lead back to themselves, or too far.") from None


def _resolved(plain: dict[str, Any], only: str | None) -> Any:
    from omegaconf import OmegaConf, errors

    try:
        whole = OmegaConf.create(plain)
        part = whole[only] if only else whole
        return OmegaConf.to_container(part, resolve=True) if OmegaConf.is_config(part) else part
    except errors.OmegaConfBaseException as error:
        problem, hint = first_line(error), ""
        if "RecursionError" in problem:  # Before 2.4, OmegaConf wraps it.
            raise RecursionError from None
        if missing := re.search(r"Interpolation key '(.*)' not found", problem):
            hint = " " + suggest(missing[1], flatten(plain))
        elif isinstance(error, errors.GrammarParseError | errors.UnsupportedInterpolationType):
            hint = " Write \\${ for a literal ${."
        raise InputError(f"{error.full_key or 'settings'}: {problem}.{hint}") from None


class _Expansion:
    """What the references stand for, each part held once. OmegaConf would write it all out."""

    def __init__(self, tree: dict[str, Any]) -> None:
        self._tree, self._allowance = tree, Allowance()
        self._expanded: dict[Key, Any] = {}

    def check(self) -> None:
        self._expand((), self._tree)

    def _expand(self, key: Key, value: Any) -> Any:
        if key in self._expanded:
            return self._expanded[key]
        self._expanded[key] = None  # In a loop, which OmegaConf names.
        if isinstance(value, dict | list):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            value = [self._expand((*key, str(name)), item) for name, item in items]
        elif isinstance(value, str) and (found := _REFERENCE.findall(value)):
            if len(found) > _MOST_IN_A_TEXT:
                raise InputError(f"{'.'.join(key)} has more than {_MOST_IN_A_TEXT} references.")
            value = [value, *(self._target(key[: -len(dots)], path) for dots, path in found)]
            self._allowance.spend(value[1:], ".".join(key))
        self._expanded[key] = value
        return value

    def _target(self, start: Key, path: str) -> Any:
        """Where a path leads through another reference, all of that one counts."""
        key = (*start, *re.findall(r"[^.\[\]]+", path))
        for length in range(1, len(key) + 1):
            value = within(self._tree, key[:length])
            if value is not ABSENT and (length == len(key) or isinstance(value, str)):
                return self._expand(key[:length], value)
        return None
