"""Sorts the trainable parameters into groups."""

import re
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from oarlock.errors import InputError, join_names
from oarlock.nn.lora import trained_rows
from oarlock.optim.muon.optimizer import ADAMW_ONLY, MUON_ONLY, Muon
from oarlock.optim.muon.selection import StackShape, find_matrices
from oarlock.settings import Settings, TypeBlock, patterns


@dataclass
class ParamGroup:
    name: str
    options: dict[str, Any]
    schedule: TypeBlock | None
    parameters: list[str]
    matrices: dict[str, StackShape] | None = None
    """Under Muon, how it would read each of the model's parameters that is no vector."""


def match_parameters(model: nn.Module, wanted: list[str], key: str) -> set[str]:
    """A tied parameter matches under any of its names, and is returned under its first."""
    every_name = dict(model.named_parameters(remove_duplicate=False))
    found = {id(every_name[name]) for name in patterns.select(wanted, every_name, key, below=True)}
    return {name for name, parameter in model.named_parameters() if id(parameter) in found}


def freeze_parameters(model: nn.Module, wanted: list[str]) -> None:
    for name in match_parameters(model, wanted, "freeze"):
        model.get_parameter(name).requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError(f"{'freeze' if wanted else 'model'}: there is no parameter left to train.")


def build_param_groups(model: nn.Module, settings: Settings) -> list[ParamGroup]:
    """The parameters that no group took come first."""
    left = {name: p for name, p in model.named_parameters() if p.requires_grad}
    groups = []
    for number, group in enumerate(settings.parameter_groups):
        key = f"parameter_groups.{number}"
        named = (
            left if group.match is None else match_parameters(model, group.match, f"{key}.match")
        )
        names = [n for n, p in left.items() if n in named and p.ndim in (group.ndim or [p.ndim])]
        # A recipe's rule by rank may find nothing in a variant of its model.
        if not names and group.match is not None:
            raise InputError(f"{key} is empty: what it matches is frozen, or in an earlier group.")
        left = {name: parameter for name, parameter in left.items() if name not in names}
        schedule = group.schedule or settings.schedule
        groups.append(
            ParamGroup(group.name or str(number), group.model_extra or {}, schedule, names)
        )
    rest = ParamGroup("default", {}, settings.schedule, list(left))
    groups = [part for group in (rest, *groups) for part in _rows_apart(group, model)]
    target = settings.optimizer.target()
    if isinstance(target, type) and issubclass(target, Muon):
        groups = _by_method(groups, model, settings.optimizer.arguments)
    elif target is torch.optim.Muon:
        _check_pytorchs_muon(model, settings)
    # PyTorch wants a group even where a model has nothing but tables.
    return [group for group in groups if group.parameters] or [rest]


def _rows_apart(group: ParamGroup, model: nn.Module) -> list[ParamGroup]:
    """Moves partly trained weights to a group without decay, which would change frozen rows."""
    in_part = [name for name in group.parameters if name in trained_rows(model)]
    if not in_part:
        return [group]
    whole = [name for name in group.parameters if name not in in_part]
    return [
        replace(group, parameters=whole),
        ParamGroup(
            f"{group.name}/rows", group.options | {"weight_decay": 0.0}, group.schedule, in_part
        ),
    ]


def _by_method(
    groups: list[ParamGroup], model: nn.Module, arguments: dict[str, Any]
) -> list[ParamGroup]:
    """Cuts each group into what Muon takes and what AdamW does."""
    (shapes, hidden) = find_matrices(model)
    halves = []
    for number, group in enumerate(groups, -1):
        wish = (arguments | group.options).get("orthogonal")
        taken = hidden if wish is None else shapes if wish else ()
        matrices = [name for name in group.parameters if name in taken]
        others = [name for name in group.parameters if name not in taken]
        idle = [*(() if matrices else MUON_ONLY), *(() if others else ADAMW_ONLY)]
        idle += ["orthogonal"] if wish and not matrices else []
        if group.parameters and (idle := [name for name in idle if name in group.options]):
            raise InputError(
                f"parameter_groups.{number}.{idle[0]} has no effect, because all of the group "
                f"({join_names(group.parameters, 3)}) is {'Muon' if matrices else 'AdamW'}'s. "
                "AdamW takes betas, adamw_lr and adamw_eps. With orthogonal, a group chooses "
                "the method for its matrices."
            )
        rates = group.options.get("adamw_lr"), group.options.get("lr"), arguments.get("adamw_lr")
        rate = next(({"lr": rate} for rate in rates if rate is not None), {})
        name = f"{group.name}/adamw".removeprefix("default/") if matrices else group.name
        ours = group.options | {"orthogonal": True}
        adamws = rate | {"orthogonal": False}
        halves.append(ParamGroup(group.name, ours, group.schedule, matrices, shapes))
        halves.append(ParamGroup(name, ours | adamws, group.schedule, others, shapes))
    return halves


def _check_pytorchs_muon(model: nn.Module, settings: Settings) -> None:
    """On parts of a matrix it fails, or sums their products in bf16 and so takes other steps."""
    if any(p.ndim != 2 for p in model.parameters() if p.requires_grad):
        problem = "takes nothing but matrices"
    elif (settings.mesh.shard, settings.mesh.tensor) != (1, 1):
        problem = "cannot update parameters that are split between ranks"
    else:
        return
    raise InputError(
        f"optimizer: PyTorch's Muon {problem}. Use optimizer.type=muon, which has its arguments."
    )


def describe_muon_split(groups: list[ParamGroup]) -> dict[str, str]:
    """Under Muon, which parameters each method updates. Numbered layers are named once."""
    if (matrices := groups[0].matrices) is None:
        return {}
    lines = {}
    for method, is_orthogonal in (("Muon", True), ("AdamW", False)):
        chosen = [group for group in groups if group.options["orthogonal"] is is_orthogonal]
        names = [name for group in chosen for name in group.parameters]
        alike: dict[str, list[str]] = {}
        for name in filter(matrices.get, names):
            alike.setdefault(re.sub(r"(?<=\.)\d+(?=\.)", "*", name), []).append(name)
        shown = [s[0] if len(s) == 1 else f"{pattern} ({len(s)})" for pattern, s in alike.items()]
        if vectors := sum(name not in matrices for name in names):
            shown.insert(0, f"vectors ({vectors})")
        lines[method] = join_names(shown, 12) or "nothing"
    return lines
