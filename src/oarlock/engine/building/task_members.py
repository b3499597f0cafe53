"""Finds the parameters and the modules that a task holds, and gives each a name.

A task need not be a module, so `named_parameters` will not do. The names are dotted paths, such as
`heads.0.weight`, made of attributes, keys, indices and the names of a function's variables.
"""

import collections
import contextlib
import dis
import functools
import inspect
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.data import Dataset

from oarlock.io.user_code import is_user_file, module_file
from oarlock.metrics.metric_objects import is_metric_object

_ATOMS = (str, bytes, int, float, types.NoneType, types.ModuleType, type)
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


class Member(NamedTuple):
    """Something that a task refers to.

    Attributes:
        path: The steps from the task to the value.
        value: The object.
        slot: The dict or the list that holds the value, and its key there, if there is one.
    """

    path: tuple[str, ...]
    value: Any
    slot: tuple[Any, Any] | None = None


def find_members(task: object, models: Iterable[nn.Module]) -> list[Member]:
    """Returns the task's modules and parameters, each once and under its shortest path.

    What belongs to one of `models` is left out, and so is what is inside a torchmetrics object. A
    plain leaf tensor that requires a gradient counts as a parameter.
    """
    # The values are kept, so that their ids cannot be used again.
    seen: dict[int, object] = {
        id(part): part for model in models for part in (*model.modules(), *model.parameters())
    }
    found = []
    pending = collections.deque([Member((), task)])
    while pending:
        member = pending.popleft()
        value = member.value
        if id(value) in seen or isinstance(value, _ATOMS):
            continue
        seen[id(value)] = value
        if _is_module_or_parameter(value):
            found.append(member)
        if not isinstance(value, Tensor) and not is_metric_object(value):
            pending.extend(
                child._replace(path=member.path + child.path)
                for child in _children(value, is_root=not member.path)
            )
    return found


def _is_module_or_parameter(value: object) -> bool:
    is_trainable_tensor = isinstance(value, Tensor) and value.is_leaf and value.requires_grad
    return is_trainable_tensor or isinstance(value, nn.Module | nn.Parameter)


def _children(value: Any, is_root: bool) -> Iterator[Member]:
    """Yields what an object refers to directly, with paths that start at the object."""
    if isinstance(value, functools.partial):
        yield Member((), value.func)
        yield from _items(value.keywords)
        yield from _items(_name_arguments(value))
    elif isinstance(value, types.MethodType):
        yield Member((), value.__self__)
        yield Member((), value.__func__)
    elif isinstance(value, types.FunctionType):
        yield from _items(vars(value))
        yield from _variables(value)
    elif isinstance(value, dict | list | tuple | collections.deque):
        yield from _items(value)
    elif is_root or _may_hold_parameters(value):
        yield from _attributes(value)


def _may_hold_parameters(value: object) -> bool:
    """Returns whether to look into an object. A logger or a dataset is no part of the loss."""
    if isinstance(value, Dataset):
        return False
    is_namespace = isinstance(value, types.SimpleNamespace)
    return callable(value) or is_namespace or _is_users_module(type(value).__module__)


@functools.cache
def _is_users_module(name: str) -> bool:
    module = sys.modules.get(name)
    return name == "__main__" or module is None or is_user_file(module_file(module))


def _items(container: Any) -> Iterator[Member]:
    """Yields the items of a dict or of a sequence, apart from plain values."""
    is_mutable = isinstance(container, dict | list)
    for key, item in container.items() if isinstance(container, dict) else enumerate(container):
        if not isinstance(item, _ATOMS):
            yield Member((str(key),), item, (container, key) if is_mutable else None)


def _attributes(value: Any) -> Iterator[Member]:
    """Yields an object's attributes, and what the user's classes of it declare."""
    is_module = isinstance(value, nn.Module)
    if is_module:
        yield from _items(dict(value.named_parameters(recurse=False)))
        yield from _items(dict(value.named_children()))
    for member in _items(getattr(value, "__dict__", {})):
        if not (is_module and member.path[0] in _MODULE_INTERNALS):
            yield member
    for cls in type(value).__mro__:
        if _is_users_module(cls.__module__):
            for name, item in vars(cls).items():
                if isinstance(item, types.MemberDescriptorType):  # The class has `__slots__`.
                    yield Member((name,), getattr(value, name, None))
                elif _is_module_or_parameter(item):
                    yield Member((name,), item)
                elif name in ("__call__", "forward"):
                    yield Member((), item)


def _name_arguments(call: functools.partial[Any]) -> dict[str, Any]:
    """Returns a partial's positional arguments by their names, or else by their indices."""
    with contextlib.suppress(TypeError, ValueError):
        return dict(inspect.signature(call.func).bind_partial(*call.args).arguments)
    return {str(index): argument for index, argument in enumerate(call.args)}


def _variables(function: types.FunctionType) -> Iterator[Member]:
    """Yields the modules and parameters that a function of the user's has in its own variables.

    Those are its defaults, its closure and the globals that it reads. A container or another object
    in such a variable is not looked into, because it is shared with the rest of the program.
    """
    if not _is_users_module(function.__globals__.get("__name__", "__main__")):
        return
    code = function.__code__
    variables = dict(_globals_read(code, function.__globals__))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            variables[name] = cell.cell_contents
    for name, argument in inspect.signature(function).parameters.items():
        variables.setdefault(name, argument.default)
    for name, value in variables.items():
        if _is_module_or_parameter(value):
            yield Member((name,), value)
        elif isinstance(value, types.FunctionType):
            yield Member((), value)


def _globals_read(code: types.CodeType, known: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields the names and values of the globals that some code, or code nested in it, reads."""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL" and instruction.argval in known:
            yield instruction.argval, known[instruction.argval]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _globals_read(constant, known)
