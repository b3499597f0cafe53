"""Sorts the trainable parameters into groups."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from oarlock.errors import InputError
from oarlock.settings import Block, Settings, patterns


@dataclass
class Group:
    name: str
    options: dict[str, Any]
    schedule: Block | None
    parameters: list[str]


def matching(model: nn.Module, wanted: list[str], key: str) -> set[str]:
    """A tied parameter matches under any of its names, and is returned under its first."""
    every_name = dict(model.named_parameters(remove_duplicate=False))
    found = {id(every_name[name]) for name in patterns.select(wanted, every_name, key, below=True)}
    return {name for name, parameter in model.named_parameters() if id(parameter) in found}


def freeze(model: nn.Module, wanted: list[str]) -> None:
    for name in matching(model, wanted, "freeze"):
        model.get_parameter(name).requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError(f"{'freeze' if wanted else 'model'}: there is no parameter left to train.")


def sort_into_groups(model: nn.Module, settings: Settings) -> list[Group]:
    """The parameters that no group took come first."""
    left = {name: p for name, p in model.named_parameters() if p.requires_grad}
    groups = []
    for number, group in enumerate(settings.parameter_groups):
        key = f"parameter_groups.{number}"
        named = left if group.match is None else matching(model, group.match, f"{key}.match")
        names = [n for n, p in left.items() if n in named and p.ndim in (group.ndim or [p.ndim])]
        # A recipe's rule by rank may find nothing in a variant of its model.
        if not names and group.match is not None:
            raise InputError(f"{key} is empty: what it matches is frozen, or in an earlier group.")
        left = {name: parameter for name, parameter in left.items() if name not in names}
        schedule = group.schedule or settings.schedule
        groups.append(Group(group.name or str(number), group.model_extra or {}, schedule, names))
    rest = Group("default", {}, settings.schedule, list(left))
    # PyTorch wants a group even where a model has nothing but tables.
    return [group for group in (rest, *groups) if group.parameters] or [rest]
