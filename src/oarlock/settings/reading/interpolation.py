"""Resolves `${other.key}` and `${oc.env:NAME}` with OmegaConf, once all the layers are merged.

Around OmegaConf, this module checks that the references do not expand to a huge tree, keeps Python
objects and `${facts.NAME}` out of its way, and records which values came from the environment.
OmegaConf is slow to import, so settings without references never import it.
"""

import os
import re
import uuid
from typing import Any, NoReturn, TypeVar

from oarlock import secrets
from oarlock.errors import InputError, first_line, suggest
from oarlock.settings.blocks import FACT_PATTERN
from oarlock.settings.environment import (
    Environment,
    VariableValue,
    current_environment,
    unset_marker,
)
from oarlock.settings.limits import SizeBudget
from oarlock.settings.trees import (
    ABSENT,
    SCALAR_TYPES,
    Key,
    flatten,
    iter_leaves,
    map_leaves,
    value_at,
)

Value = TypeVar("Value")

# Captures the leading dots of a relative reference, and as much of its key as is spelt out.
_REFERENCE = re.compile(r"(?<!\\)(?:\\\\)*\$\{\s*(?:oc\.[\w.]+:\s*)?(\.*)([^${}:,\s]*)")
_MAX_REFERENCES_PER_TEXT = 100
# Matches the start of `${oc.env:NAME}`.
_ENV_REFERENCE = re.compile(r"(?<!\\)((?:\\\\)*\$\{\s*)oc\.env(?=\s*:)")
# Matches `${oc.env:${name}}`, in which another reference gives the variable's name.
_INDIRECT_ENV_REFERENCE = re.compile(r"oc\.env\s*:[^,}]*\$\{")
# This resolver takes the place of `oc.env`, which does not say which variables it has read.
_ENV_RESOLVER = "oarlock.env"


def escape_references(value: Value) -> Value | str:
    """Escapes each `${` in a text, except those of facts, so that it is read back literally."""
    if not isinstance(value, str) or "${" not in value:
        return value
    return re.sub(r"(?<!\\)(\\*)\$\{(?!facts\.\w+\})", r"\1\1\\${", value)


def interpolate(tree: dict[str, Any], only: str | None = None) -> Any:
    """Returns the tree with its references resolved. Python objects and facts pass through.

    The values that come from environment variables are recorded in `current_environment`.

    Args:
        tree: The merged settings.
        only: A top-level key. If it is given, only its value is resolved and returned.
    """
    objects: dict[str, object] = {}
    has_references = False
    unique_prefix = uuid.uuid4().hex

    def protect(value: object) -> object:
        """Replaces an object with a unique text, and escapes the facts in a text."""
        nonlocal has_references
        if type(value) not in SCALAR_TYPES:
            placeholder = f"{unique_prefix}{len(objects)}"
            objects[placeholder] = value
            return placeholder
        if not isinstance(value, str):
            return value
        if "${" in FACT_PATTERN.sub("", value):
            has_references = True
        return FACT_PATTERN.sub(r"\\\g<0>", value)

    def restore(value: object) -> object:
        return objects.get(value, value) if isinstance(value, str) else value

    plain = map_leaves(tree, protect)
    if not has_references:
        return tree[only] if only else tree
    try:
        graph = _ReferenceGraph(plain)
        resolved = _resolve_with_omegaconf(map_leaves(plain, _use_own_env_resolver), only)
        if not only:
            environment = current_environment.get()
            for key, written in iter_leaves(plain):
                names = _variables_behind(key, written, graph, environment)
                if names:
                    _record_variable_values(key, written, value_at(resolved, key), names)
        return map_leaves(resolved, restore)
    except RecursionError:
        raise InputError("The settings' ${...} lead back to themselves, or too far.") from None


def _resolve_with_omegaconf(plain: dict[str, Any], only: str | None) -> object:
    from omegaconf import OmegaConf, __version__, errors

    if not OmegaConf.has_resolver(_ENV_RESOLVER):
        # OmegaConf 2.4 gave `register_new_resolver` the name `register_resolver`.
        is_old = tuple(map(int, __version__.split(".")[:2])) < (2, 4)
        register = OmegaConf.register_new_resolver if is_old else OmegaConf.register_resolver
        register(_ENV_RESOLVER, _read_variable)
    try:
        config = OmegaConf.create(plain)
        part = config[only] if only else config
        return OmegaConf.to_container(part, resolve=True) if OmegaConf.is_config(part) else part
    except errors.OmegaConfBaseException as error:
        is_syntax = isinstance(
            error, errors.GrammarParseError | errors.UnsupportedInterpolationType
        )
        _raise_for_omegaconf_error(error.full_key, first_line(error), is_syntax, plain)


def _raise_for_omegaconf_error(
    key: str | None, message: str, is_syntax: bool, plain: dict[str, Any]
) -> NoReturn:
    """Turns the `message` of an OmegaConf error at `key` into an `InputError` with a hint.

    The message is searched, because only it names a key that was not found. Before version 2.4,
    OmegaConf also wraps a `RecursionError` in an error of its own, and that is raised as a
    `RecursionError` again.
    """
    if "RecursionError" in message:
        raise RecursionError from None
    missing = re.search(r"Interpolation key '(.*)' not found", message)
    hint = ""
    if missing:
        hint = " " + suggest(missing[1], flatten(plain))
    elif is_syntax:
        hint = " Write \\${ for a literal ${."
    raise InputError(f"{key or 'settings'}: {message}.{hint}") from None


def _use_own_env_resolver(value: object) -> object:
    return _ENV_REFERENCE.sub(rf"\1{_ENV_RESOLVER}", value) if isinstance(value, str) else value


def _read_variable(name: str, *default: object) -> str | None:
    """Does what `oc.env` does, and records the variable in `current_environment`."""
    from omegaconf.resolvers import oc

    environment = current_environment.get()
    if name in os.environ:
        environment.record_variable(name, set())
    elif environment.allows_unset and not default:
        return unset_marker(name)
    return oc.env(name, *default)


def _variables_behind(
    key: Key, written: object, graph: "_ReferenceGraph", environment: Environment
) -> list[str]:
    """Returns the environment variables that may have gone into the setting `key`.

    `written` is the setting's value before its references were resolved.
    """
    if not isinstance(written, str) or "${" not in written:
        return []
    texts = [text for text in graph.texts_behind(key) if _ENV_REFERENCE.search(text)]
    if any(_INDIRECT_ENV_REFERENCE.search(text) for text in texts):
        return list(environment.variable_parts)
    return [name for name in environment.variable_parts if any(name in text for text in texts)]


def _record_variable_values(key: Key, written: str, value: object, names: list[str]) -> None:
    """Records each part of a resolved setting that holds text from a variable.

    Each such value is recorded with an expression that produces it again, such as
    `${oc.env:HOME}/data`. Stored settings hold that expression in place of the value.

    Args:
        key: The setting's key.
        written: Its text before the references were resolved.
        value: Its resolved value, which `oc.decode` or a reference may have made a container.
        names: The variables that may have gone into it.
    """
    environment = current_environment.get()
    recorded = environment.variable_values
    references = {
        escape_references(os.environ[name]): secrets.env_reference(name) for name in names
    }
    if isinstance(value, dict | list) and _ENV_REFERENCE.search(written):
        recorded[key] = VariableValue("", written)
    refers_only_to_variables = written.count("${") == written.count("oc.env")
    for inner_key, leaf in iter_leaves(value):
        text = str(leaf)
        # The leaf is either all or part of a variable's text, or a longer text that contains one.
        parsed_from = [name for name in names if text in os.environ[name]]
        if not parsed_from and not any(os.environ[name] in text for name in names):
            continue
        for name in parsed_from:
            environment.record_variable(name, {text} if isinstance(leaf, str) else set())
        expression = secrets.replace_texts(escape_references(text), references, words=0)
        if not inner_key and (refers_only_to_variables or parsed_from):
            expression = written
        elif parsed_from and text not in map(os.environ.get, parsed_from):
            # No reference gives only a part of a variable, so the whole setting stays as written.
            recorded[key] = VariableValue("", written)
        recorded.setdefault((*key, *inner_key), VariableValue(text, expression))


class _ReferenceGraph:
    """Links each reference in a tree to its target, and checks the size that they expand to.

    OmegaConf would write every expansion out in full. Here each target is held once and shared, so
    the constructor can raise an `InputError` for a huge expansion without building it.
    """

    def __init__(self, tree: dict[str, Any]) -> None:
        self._tree = tree
        self._budget = SizeBudget()
        self._expanded: dict[Key, object] = {}
        self._expand((), tree)

    def texts_behind(self, key: Key) -> list[str]:
        """Returns the text at a key, and every text that its references lead to."""
        return [leaf for _, leaf in iter_leaves(self._expanded.get(key)) if isinstance(leaf, str)]

    def _expand(self, key: Key, value: object) -> object:
        """Returns `value` with its references expanded, for counting its size.

        A text with references becomes a list of that text and the expanded values that it refers
        to. A dict becomes a list of its expanded values.
        """
        if key in self._expanded:
            return self._expanded[key]
        self._expanded[key] = None  # This ends a loop of references, which OmegaConf reports.
        if isinstance(value, dict | list):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            value = [self._expand((*key, str(name)), item) for name, item in items]
        elif isinstance(value, str):
            references = _REFERENCE.findall(value)
            if len(references) > _MAX_REFERENCES_PER_TEXT:
                raise InputError(
                    f"{'.'.join(key)} has more than {_MAX_REFERENCES_PER_TEXT} references."
                )
            if references:
                # With no leading dots, `key[:-0]` is the empty key of the root.
                targets = [self._expand_target(key[: -len(dots)], to) for dots, to in references]
                self._budget.spend(targets, ".".join(key))
                value = [value, *targets]
        self._expanded[key] = value
        return value

    def _expand_target(self, start: Key, path: str) -> object:
        """Expands the value that a reference to `path` means, starting from the key `start`.

        If the path leads through another reference, as `a.b` does with `a: ${c}`, the whole value
        of that reference is counted.
        """
        key = (*start, *re.findall(r"[^.\[\]]+", path))
        for length in range(1, len(key) + 1):
            value = value_at(self._tree, key[:length])
            if value is not ABSENT and (length == len(key) or isinstance(value, str)):
                return self._expand(key[:length], value)
        return None
