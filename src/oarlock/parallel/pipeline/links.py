"""Chooses the links of a model: the modules that one rank runs whole, and that the others skip."""

from collections.abc import Iterator

from torch import nn

from oarlock import compat
from oarlock.parallel.buffers import buffer_slots
from oarlock.parallel.plan import ResolvedPlan

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def find_links(model: nn.Module, plan: ResolvedPlan) -> list[str]:
    """Returns the paths of the links, none of which is inside another.

    They are the modules of `plan.chain`, the blocks outside those, and the outermost other modules
    that have parameters or saved buffers, such as an embedding or a head. A module with most of the
    parameters is a link only if it has no parts to cut between.
    """
    given = {model.get_submodule(path): path for path in reversed(plan.chain)}
    blocks = set(map(model.get_submodule, plan.blocks))
    half = _size(model) / 2

    def should_open(module: nn.Module) -> bool:
        inner = list(module.modules())[1:]
        if any(part in given for part in inner):
            return True
        if module in blocks:
            return False
        if isinstance(module, _CONTAINERS) or any(part in blocks for part in inner):
            return True
        return not list(module.parameters(recurse=False)) and _size(module) > half

    def search(module: nn.Module, prefix: str) -> Iterator[tuple[nn.Module, str]]:
        for name, child in module.named_children():
            if child in given:
                yield child, given[child]
            elif should_open(child):
                yield from search(child, f"{prefix}{name}.")
            elif _size(child) or any(compat.is_persistent(*s) for s in buffer_slots(child)):
                yield child, prefix + name

    paths: dict[nn.Module, str] = {}
    for module, path in search(model, ""):
        paths.setdefault(module, path)
    nested = {part for module in paths for part in list(module.modules())[1:]}
    return [path for module, path in paths.items() if module not in nested]


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
