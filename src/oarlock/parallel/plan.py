"""Resolves the plan's patterns against the model, and finds its blocks where the plan is silent."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from pydantic import ValidationError
from torch import nn

from oarlock import compat
from oarlock.errors import InputError
from oarlock.settings import patterns, schema
from oarlock.settings.problems import as_input_error

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


@dataclass(frozen=True)
class Plan:
    """Module paths."""

    blocks: list[str]
    units: list[str]
    """What sharding gathers at a time: the blocks, or in a model with none, its layers."""


def resolve_plan(model: nn.Module, given: schema.Plan) -> Plan:
    """Each entry of the settings replaces that of the model's own `plan`."""
    own = getattr(model, "plan", None)
    try:
        plan = schema.Plan.model_validate(own if isinstance(own, Mapping) else {})
    except ValidationError as error:
        raise as_input_error(error, schema.Plan, f"{type(model).__name__}.plan") from None
    plan = plan.model_copy(update={name: entry for name, entry in given if entry is not None})
    paths = [path for path, _ in model.named_modules(remove_duplicate=False) if path]
    found = {name: patterns.select(entry or [], paths, f"plan.{name}") for name, entry in plan}
    if plan.blocks is not None:
        blocks = _checked(model, found["blocks"])
        return Plan(blocks, blocks)
    blocks = _distinct(model, list(_find_blocks(model, "", compat.unsplittable_classes(model))))
    return Plan(blocks, blocks or _layers(model))


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _find_blocks(module: nn.Module, prefix: str, classes: list[str]) -> Iterator[str]:
    """The outermost modules that have layers inside, and stand in a list with others like them."""
    children = {n: child for n, child in module.named_children() if _has_parameters(child)}
    alike = [type(child) for child in children.values()]
    for name, child in children.items():
        layers = [inner for inner in child.children() if _has_parameters(inner)]
        in_list = isinstance(module, nn.ModuleList) or (
            isinstance(module, _CONTAINERS) and alike.count(type(child)) > 1
        )
        is_block = type(child).__name__ in classes if classes else in_list and layers
        if is_block and _is_callable(child):
            yield prefix + name
        else:
            yield from _find_blocks(child, f"{prefix}{name}.", classes)


def _layers(model: nn.Module) -> list[str]:
    """The matrices that an `nn.Sequential` applies: nothing but their `forward` reads them."""
    layers = [
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules()
        if type(module) is nn.Sequential or type(module).forward is nn.Sequential.forward
        for name, child in module.named_children()
        if any(parameter.ndim > 1 for parameter in child.parameters(recurse=False))
    ]
    return [a for a in _distinct(model, layers) if not any(a.startswith(b + ".") for b in layers)]


def _distinct(model: nn.Module, paths: list[str]) -> list[str]:
    """A module that stands in the model twice counts under its first path."""
    first_paths = {path for path, _ in model.named_modules()}
    return [path for path in paths if path in first_paths]


def _checked(model: nn.Module, blocks: list[str]) -> list[str]:
    for block in blocks:
        if not _is_callable(model.get_submodule(block)):
            raise InputError(f"plan.blocks: '{block}' has no forward. Did you mean '{block}.*'?")
        if outer := next((other for other in blocks if block.startswith(other + ".")), None):
            raise InputError(f"plan.blocks: '{block}' is inside '{outer}'. Blocks cannot nest.")
    return _distinct(model, blocks)
