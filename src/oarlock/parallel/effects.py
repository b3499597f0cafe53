"""Finds what a call has left in lists, dicts and attributes, and undoes or repeats that.

A block may hand results on in other ways than by returning them. It may fill a key-value cache that
it is given, keep an auxiliary loss in an attribute, or have a hook that appends to a list. A
recomputation has to start from the old contents, and a pipeline stage that skips the block has to
make the same changes. Two ranks know a container by its `Place`.
"""

import collections
import contextlib
import contextvars
import functools
import operator
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from oarlock import object_graph
from oarlock.wire.classes import is_data_holder, is_plain_class

Place = list[str | int]
"""The name of a root, and the keys, indices and attributes that lead from there to an object."""

Roots = Mapping[str, object]

_ABSENT = object()
_ATOMS = frozenset({type(None), bool, int, float, str})
_SEQUENCES = (list, collections.deque)
_MODULE_INTERNALS = frozenset(vars(nn.Module())) | {"_compiled_call_impl"}
# The objects of these packages keep only caches and the state of the run.
_CLOSED_PACKAGES = ("torch.", "oarlock.random.", "oarlock.nn.")
_HAVE_VARIABLES = (types.FunctionType, types.MethodType, types.CellType, functools.partial, type)


class Change(NamedTuple):
    """A change to one container.

    Attributes:
        place: Where the container is.
        kind: Whether `content` has items to append, all the items of a list, the pairs to set in a
            dict or as attributes, or the keys to delete.
    """

    place: Place
    kind: Literal["extend", "replace", "update", "delete"]
    content: list[Any]


class Snapshot:
    """The contents of the containers that some roots lead to, at one moment.

    Args:
        local: The roots that belong to this pass, such as a call's arguments.
        lasting: The roots that outlive it, such as modules.

    Attributes:
        places: The place of each object that the `local` roots lead to, by its `id`.
        tensors: The tensors among those objects.
    """

    def __init__(self, local: Roots, lasting: Roots) -> None:
        self.places: dict[int, Place] = {}
        self.tensors: list[Tensor] = []
        self._seen: dict[int, object] = {}  # It keeps the objects alive, and so their ids in use.
        self._containers: list[tuple[Place, Any, Any]] = []
        for name, root in local.items():
            self._visit(root, [name], is_local=True)
        for name, root in lasting.items():
            if isinstance(root, nn.Module):
                self._visit_container(vars(root), [name], False, _MODULE_INTERNALS)
            else:
                self._visit(root, [name], is_local=False)

    def _visit(self, item: Any, place: Place, is_local: bool) -> None:
        if id(item) in self._seen:
            return
        self._seen[id(item)] = item
        if is_local:
            self.places[id(item)] = place
        if isinstance(item, Tensor):
            if is_local:
                self.tensors.append(item)
        elif isinstance(item, tuple):
            self._visit_items(item, enumerate(item), place, is_local)
        elif isinstance(item, (dict, *_SEQUENCES)):
            self._visit_container(item, place, is_local)
        elif _is_open(item, is_local) and hasattr(item, "__dict__"):
            self._visit_container(vars(item), place, is_local)

    def _visit_container(
        self, container: Any, place: Place, is_local: bool, skipped: frozenset[str] = frozenset()
    ) -> None:
        if isinstance(container, dict):
            if len(container) > object_graph.MAX_ITEMS_VISITED:  # It is data, as a vocabulary is.
                return
            self._containers.append((place, container, dict(container)))
            keys = [key for key in container if key not in skipped and type(key) in (str, int)]
            self._visit_items(container, ((key, container[key]) for key in keys), place, is_local)
        else:
            self._containers.append((place, container, list(container)))
            self._visit_items(container, enumerate(container), place, is_local)

    def _visit_items(
        self, container: Any, items: Iterator[tuple[Any, Any]], place: Place, is_local: bool
    ) -> None:
        if len(container) <= object_graph.MAX_ITEMS_VISITED:
            for key, item in items:
                if type(item) not in _ATOMS:
                    self._visit(item, [*place, key], is_local)

    def changes(self) -> Iterator[Change]:
        """Yields what has happened to the containers since the snapshot."""
        for place, container, before in self._containers:
            if _is_unchanged(container, before):
                continue
            if isinstance(container, dict):
                pairs = [[k, v] for k, v in container.items() if before.get(k, _ABSENT) is not v]
                if pairs:
                    yield Change(place, "update", pairs)
                if deleted := [key for key in before if key not in container]:
                    yield Change(place, "delete", deleted)
            elif len(container) > len(before) and all(map(operator.is_, before, container)):
                yield Change(place, "extend", list(container)[len(before) :])
            else:
                yield Change(place, "replace", list(container))

    def restore(self) -> None:
        """Gives the containers the contents that they had."""
        for _, container, before in self._containers:
            if not _is_unchanged(container, before):
                _refill(container, before)

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """Gives the containers the contents that they had, for a `with` block."""
        current = [(container, _contents(container)) for _, container, _ in self._containers]
        self.restore()
        try:
            yield
        finally:
            for container, contents in current:
                if not _is_unchanged(container, contents):
                    _refill(container, contents)


def is_immutable(value: object) -> bool:
    """Returns whether a value is a tensor or a plain value, or a tuple of such values."""
    if isinstance(value, tuple):
        return all(map(is_immutable, value))
    return isinstance(value, Tensor) or type(value) in _ATOMS


def _contents(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, item in contents.items():
            container[key] = item
    else:
        container.extend(contents)


def _is_unchanged(container: Any, before: Any) -> bool:
    if len(container) != len(before) or not all(map(operator.is_, container, before)):
        return False
    return not isinstance(before, dict) or all(
        map(operator.is_, container.values(), before.values())
    )


def _is_open(item: object, is_local: bool) -> bool:
    """Returns whether an object's attributes are watched."""
    cls: Any = type(item)
    return _is_open_class(cls, is_local)


@functools.cache
def _is_open_class(cls: type, is_local: bool) -> bool:
    if issubclass(cls, nn.Module) or cls.__module__.startswith(_CLOSED_PACKAGES):
        return False
    if is_local:
        return is_plain_class(cls) or is_data_holder(cls)
    return cls is types.SimpleNamespace or (is_plain_class(cls) and object_graph.is_users(cls))


def find(roots: Roots, place: Sequence[Any]) -> Any:
    """Returns the object at a place, or raises a `LookupError` if this rank has none there."""
    item = roots[place[0]]
    for key in place[1:]:
        item = _container_of(item)[key]
    return item


def _container_of(item: Any) -> Any:
    return item if isinstance(item, (dict, tuple, *_SEQUENCES)) else getattr(item, "__dict__", {})


def apply(change: Change, target: object) -> Callable[[], None]:
    """Makes a change to the object at its place, and returns a function that takes it back."""
    container = _container_of(target)
    if change.kind in ("extend", "replace"):
        if change.kind == "replace":
            container.clear()
        container.extend(change.content)
        return functools.partial(remove_items, container, change.content)
    if change.kind == "delete":
        for key in change.content:
            container.pop(key, None)
        return lambda: None
    before = {key: container[key] for key, _ in change.content if key in container}
    for key, item in change.content:
        container[key] = item

    def undo() -> None:
        for key, item in change.content:
            if key in container and container[key] is item:
                if key in before:
                    container[key] = before[key]
                else:
                    del container[key]

    return undo


def remove_items(container: Any, items: Sequence[object]) -> None:
    """Removes the last occurrence of each of these objects from a list, if it still has one."""
    for item in items:
        for index in reversed(range(len(container))):
            if container[index] is item:
                del container[index]
                break


def context_variables() -> dict[str, object]:
    """Returns the containers in context variables, where `transformers` collects outputs."""
    return {
        f"variable {variable.name}": value
        for variable, value in contextvars.copy_context().items()
        if isinstance(value, dict | list)
    }


class LastingRoots:
    """The roots in a model whose contents a call of a link may change.

    They are the link's own modules, the modules outside all links, and the objects that the user's
    code has in global variables, closures and classes. Make it while the model is still whole, so
    that all ranks find the same.
    """

    def __init__(self, model: nn.Module, links: Sequence[str]) -> None:
        paths = {module: path for path, module in model.named_modules()}
        inside = {link: list(model.get_submodule(link).modules()) for link in links}
        in_links = {module for modules in inside.values() for module in modules}

        def roots_for(modules: Sequence[nn.Module]) -> dict[str, object]:
            # Oarlock's own layers hand nothing on through their attributes.
            watched = (m for m in modules if not type(m).__module__.startswith("oarlock.nn."))
            return {f".{paths[module]}": module for module in watched}

        shared = roots_for([module for module in paths if module not in in_links])
        for number, item in enumerate(_variables_of_code(model)):
            shared[f"{type(item).__name__} {number}"] = item
        self._shared = shared
        self._by_link = {link: roots_for(modules) for link, modules in inside.items()}

    def of(self, *links: str) -> Roots:
        """Returns the roots for the calls of these links."""
        roots = dict(self._shared)
        for link in links:
            roots |= self._by_link[link]
        return roots


def _variables_of_code(model: nn.Module) -> list[object]:
    """Returns the containers and the user's objects that the model's functions refer to."""
    found: dict[int, object] = {}
    for holder in object_graph.reachable_objects([model]):
        if isinstance(holder, _HAVE_VARIABLES):
            for item in object_graph.references(holder, is_root=False):
                if isinstance(item, (dict, *_SEQUENCES)):
                    is_own = item is getattr(holder, "__dict__", None)
                    if not is_own and len(item) <= object_graph.MAX_ITEMS_VISITED:
                        found[id(item)] = item
                elif _is_open(item, False):
                    found[id(item)] = item
    return list(found.values())
