"""Resolves `${a.b}` through OmegaConf, once all layers are stacked."""

import os
import re
import uuid
from typing import Any

from oarlock import secrets
from oarlock.errors import InputError, first_line, suggest
from oarlock.settings.blocks import FACT_PATTERN
from oarlock.settings.environment import Borrowed, Environment, current, unset
from oarlock.settings.limits import Allowance
from oarlock.settings.trees import ABSENT, SCALARS, Key, flatten, leaves, map_leaves, within

# The dots of a relative reference, and as much of the key as is spelt out.
_REFERENCE = re.compile(r"(?<!\\)(?:\\\\)*\$\{\s*(?:oc\.[\w.]+:\s*)?(\.*)([^${}:,\s]*)")
_MOST_IN_A_TEXT = 100
_VARIABLE = re.compile(r"(?<!\\)((?:\\\\)*\$\{\s*)oc\.env(?=\s*:)")
# OmegaConf's own resolver does not say which variables it has read.
_RESOLVER = "oarlock.env"


def escaped(value: Any) -> Any:
    """Text in which nothing is taken for a reference, but for facts."""
    if not isinstance(value, str) or "${" not in value:
        return value
    return re.sub(r"(?<!\\)(\\*)\$\{(?!facts\.\w+\})", r"\1\1\\${", value)


def interpolated(tree: dict[str, Any], only: str | None = None) -> Any:
    """Python objects, and facts that no dataset has given yet, pass through.

    What comes from environment variables is noted in the `current` environment.
    """
    held: dict[str, Any] = {}
    references: list[str] = []
    mark = uuid.uuid4().hex

    def hold(value: Any) -> Any:
        if type(value) not in SCALARS:
            held[name := f"{mark}{len(held)}"] = value
            return name
        if isinstance(value, str) and "${" in FACT_PATTERN.sub("", value):
            references.append(value)
        return FACT_PATTERN.sub(r"\\\g<0>", value) if isinstance(value, str) else value

    def release(value: Any) -> Any:
        return held.get(value, value) if isinstance(value, str) else value

    plain = map_leaves(tree, hold)
    if not references:
        return tree[only] if only else tree
    try:
        expansion = _Expansion(plain)
        expansion.check()
        resolved = _resolved(map_leaves(plain, _with_own_resolver), only)
        if not only:
            _note_borrowed(plain, resolved, expansion, current.get())
        return map_leaves(resolved, release)
    except RecursionError:
        raise InputError("The settings' ${...} lead back to themselves, or too far.") from None


def _with_own_resolver(value: Any) -> Any:
    return _VARIABLE.sub(rf"\1{_RESOLVER}", value) if isinstance(value, str) else value


def _variable(name: str, *default: Any) -> str | None:
    from omegaconf.resolvers import oc

    environment = current.get()
    if name in os.environ:
        environment.note(name, set())
    elif environment.may_lack and not default:
        return unset(name)
    return oc.env(name, *default)


def _note_borrowed(
    plain: dict[str, Any], resolved: Any, expansion: "_Expansion", environment: Environment
) -> None:
    for key, written in leaves(plain):
        sources = expansion.texts_of(key) if isinstance(written, str) and "${" in written else []
        sources = list(filter(_VARIABLE.search, sources))
        is_indirect = any(re.search(r"oc\.env\s*:[^,}]*\$\{", source) for source in sources)
        names = [n for n in environment.parts if is_indirect or any(n in s for s in sources)]
        if not names:
            continue
        references = {escaped(os.environ[name]): secrets.env_reference(name) for name in names}
        value = within(resolved, key)
        if isinstance(value, dict | list) and _VARIABLE.search(written):
            environment.variable_values[key] = Borrowed("", written)
        for inner, leaf in leaves(value):
            text = str(leaf)
            owners = [name for name in names if text in os.environ[name]]
            if not owners and not any(os.environ[name] in text for name in names):
                continue
            for name in owners:
                environment.note(name, {text} if isinstance(leaf, str) else set())
            expression = secrets.replace_texts(escaped(text), references, words=0)
            if not inner and (written.count("${") == written.count("oc.env") or owners):
                expression = written
            elif owners and text not in map(os.environ.get, owners):
                environment.variable_values[key] = Borrowed("", written)
            environment.variable_values.setdefault((*key, *inner), Borrowed(text, expression))


def _resolved(plain: dict[str, Any], only: str | None) -> Any:
    from omegaconf import OmegaConf, __version__, errors

    if not OmegaConf.has_resolver(_RESOLVER):
        # The two names have changed places in 2.4.
        is_old = tuple(map(int, __version__.split(".")[:2])) < (2, 4)
        register = OmegaConf.register_new_resolver if is_old else OmegaConf.register_resolver
        register(_RESOLVER, _variable)
    try:
        whole = OmegaConf.create(plain)
        part = whole[only] if only else whole
        return OmegaConf.to_container(part, resolve=True) if OmegaConf.is_config(part) else part
    except errors.OmegaConfBaseException as error:
        problem = first_line(error)
        hint = ""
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
        self._tree = tree
        self._allowance = Allowance()
        self._expanded: dict[Key, Any] = {}

    def check(self) -> None:
        self._expand((), self._tree)

    def texts_of(self, key: Key) -> list[str]:
        """Returns the text at a key, and every text that it leads to."""
        return [leaf for _, leaf in leaves(self._expanded.get(key)) if isinstance(leaf, str)]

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
