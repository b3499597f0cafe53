"""Freezes parameters, and sorts the trainable ones into the optimizer's parameter groups.

The groups are made on the whole model, before it is split over ranks, and they name their
parameters. So every rank has the same groups, whichever parameters it ends up holding.
"""

import re
from collections.abc import Collection, Mapping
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
    """Parameters that share the optimizer's options and a learning-rate schedule.

    Attributes:
        name: The group's name in logged metrics and in checkpoints.
        options: The optimizer's arguments that this group overrides, such as `lr`.
        schedule: The group's schedule, or None for a constant rate.
        parameters: The group's parameters, under their names in the whole model.
        matrices: Under Muon, the `StackShape` of each parameter that Muon could update, by name.
            It covers the whole model, not only this group. Under any other optimizer it is None.
        key: The entry of the settings that made the group, such as `parameter_groups.0`.
        optimizer: The group's own optimizer, or None if it has that of its update.
        thaw: The first step that trains the group.
    """

    name: str
    options: dict[str, Any]
    schedule: TypeBlock | None
    parameters: list[str]
    matrices: dict[str, StackShape] | None = None
    key: str = "optimizer"
    optimizer: TypeBlock | None = None
    thaw: int = 1


OtherParameters = Mapping[str, nn.Parameter] | None
"""Parameters outside the model, which are the task's, under names that the model does not use."""


def _named_parameters(model: nn.Module, others: OtherParameters) -> dict[str, nn.Parameter]:
    return {**dict(model.named_parameters()), **(others or {})}


def match_parameters(
    model: nn.Module, wanted: list[str], key: str, others: OtherParameters = None
) -> set[str]:
    """Returns the names of the parameters that match any of the `wanted` patterns.

    A tied parameter matches under any of its names, and is returned under its first name. `key` is
    the setting that the patterns come from, such as "freeze", for use in error messages.
    """
    parameters = _named_parameters(model, others)
    by_name = dict(model.named_parameters(remove_duplicate=False)) | parameters
    matched = {id(by_name[name]) for name in patterns.select(wanted, by_name, key, below=True)}
    return {name for name, parameter in parameters.items() if id(parameter) in matched}


def freeze_parameters(model: nn.Module, wanted: list[str], others: OtherParameters) -> None:
    """Freezes the parameters that match the patterns, and raises if none is left to train."""
    parameters = _named_parameters(model, others)
    for name in match_parameters(model, wanted, "freeze", others):
        parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise InputError(f"{'freeze' if wanted else 'model'}: there is no parameter left to train.")


def find_updated_parameters(
    model: nn.Module, settings: Settings, others: OtherParameters = None
) -> dict[str, set[str]]:
    """Returns the names of the trainable parameters of each update, by the update's name."""
    trained = {name for name, p in _named_parameters(model, others).items() if p.requires_grad}
    by_update = {}
    for name, config in settings.updates.items():
        key = f"updates.{name}.match"
        by_update[name] = trained
        if config.match is not None:
            by_update[name] = trained & match_parameters(model, config.match, key, others)
        if not by_update[name]:
            raise InputError(f"{key}: all that it matches is frozen.")
    left_out = trained.difference(*by_update.values())
    if by_update and left_out:
        raise InputError(
            f"updates: none of them trains {join_names(sorted(left_out))}. Add that to the match "
            "of one, or to freeze."
        )
    return by_update or {"": trained}


def build_param_groups(
    model: nn.Module,
    settings: Settings,
    updated: Mapping[str, Collection[str]],
    others: OtherParameters = None,
) -> dict[str, list[ParamGroup]]:
    """Returns each update's parameter groups, given what `find_updated_parameters` has returned.

    A parameter joins the first group that matches it. The parameters that no group matches form
    the group "default", which comes first. Empty groups are left out.
    """
    trained = {name: p for name, p in _named_parameters(model, others).items() if p.requires_grad}
    configured = _configured_groups(model, settings, trained, others)
    by_update = {}
    for update, own_settings in settings.of_updates().items():
        groups = []
        for group in configured:
            names = [name for name in group.parameters if name in updated[update]]
            schedule = group.schedule or own_settings.schedule
            own = replace(group, parameters=names, schedule=schedule)
            block = group.optimizer or own_settings.optimizer
            target = block.target()
            parts = _split_off_partly_trained(own, model)
            if isinstance(target, type) and issubclass(target, Muon):
                parts = _split_for_muon(parts, model, others, block.arguments)
            elif target is torch.optim.Muon:
                _check_torch_muon([trained[name] for name in names], settings)
            groups += [part for part in parts if part.parameters]
        # PyTorch needs one group, even for a model that has nothing but embedding tables.
        by_update[update] = groups or [ParamGroup("default", {}, own_settings.schedule, [])]
    return by_update


def _configured_groups(
    model: nn.Module, settings: Settings, trained: dict[str, nn.Parameter], others: OtherParameters
) -> list[ParamGroup]:
    """Returns the default group, and a group for each entry of `settings.parameter_groups`."""
    unassigned = trained
    groups = []
    for index, config in enumerate(settings.parameter_groups):
        key = f"parameter_groups.{index}"
        matched: Collection[str] = unassigned
        if config.match is not None:
            matched = match_parameters(model, config.match, f"{key}.match", others)
        names = [
            name
            for name, parameter in unassigned.items()
            if name in matched and (not config.ndim or parameter.ndim in config.ndim)
        ]
        # A group that selects by `ndim` alone may be empty. A recipe's group for biases, for
        # example, must still be valid when the model is configured to have none.
        if not names and config.match is not None:
            raise InputError(f"{key} is empty: what it matches is frozen, or in an earlier group.")
        unassigned = {name: p for name, p in unassigned.items() if name not in names}
        group = ParamGroup(
            name=config.name or str(index),
            options=config.model_extra or {},
            schedule=config.schedule,
            parameters=names,
            key=key,
            optimizer=config.own_optimizer(key),
            thaw=config.thaw or 1,
        )
        groups.append(group)
    return [ParamGroup("default", {}, None, list(unassigned)), *groups]


def _split_off_partly_trained(group: ParamGroup, model: nn.Module) -> list[ParamGroup]:
    """Moves weights of which only some rows are trained into a group without weight decay.

    LoRA can train single rows of a weight (see `nn.lora.trained_rows`). Weight decay would change
    the frozen rows too.
    """
    partly_trained = [name for name in group.parameters if name in trained_rows(model)]
    if not partly_trained:
        return [group]
    fully_trained = [name for name in group.parameters if name not in partly_trained]
    without_decay = group.options | {"weight_decay": 0.0}
    return [
        replace(group, parameters=fully_trained),
        replace(group, name=f"{group.name}/rows", options=without_decay, parameters=partly_trained),
    ]


def _split_for_muon(
    groups: list[ParamGroup], model: nn.Module, others: OtherParameters, arguments: dict[str, Any]
) -> list[ParamGroup]:
    """Splits each group into the matrices that Muon updates and the rest, which AdamW updates."""
    shapes, hidden_matrices = find_matrices(model)
    # The task's matrices come after the model's output, so by default they are AdamW's.
    for name, parameter in (others or {}).items():
        if parameter.ndim == 2 and parameter.is_floating_point():
            shapes[name] = StackShape(1, *parameter.shape)
    result = []
    for group in groups:
        orthogonal = (arguments | group.options).get("orthogonal")
        chosen: Collection[str]
        if orthogonal is None:
            chosen = hidden_matrices
        elif orthogonal:
            chosen = shapes
        else:
            chosen = ()
        for_muon = [name for name in group.parameters if name in chosen]
        for_adamw = [name for name in group.parameters if name not in chosen]
        _check_options_have_effect(group, bool(orthogonal), for_muon, for_adamw)

        muon_options = group.options | {"orthogonal": True}
        own_options = {} if group.optimizer else group.options  # Otherwise they are `arguments`.
        adamw_options = muon_options | _adamw_rate(own_options, arguments) | {"orthogonal": False}
        adamw_name = f"{group.name}/adamw".removeprefix("default/") if for_muon else group.name
        group = replace(group, matrices=shapes)
        result.append(replace(group, options=muon_options, parameters=for_muon))
        result.append(replace(group, name=adamw_name, options=adamw_options, parameters=for_adamw))
    return result


def _check_options_have_effect(
    group: ParamGroup, orthogonal: bool, for_muon: list[str], for_adamw: list[str]
) -> None:
    """Raises if a group sets an option of Muon or AdamW, but has no parameter for that method."""
    if not group.parameters:
        return
    without_effect: list[str] = []
    if not for_muon:
        without_effect += MUON_ONLY
    if not for_adamw:
        without_effect += ADAMW_ONLY
    if orthogonal and not for_muon:
        without_effect.append("orthogonal")
    for option in without_effect:
        if option in group.options:
            raise InputError(
                f"{group.key}.{option} has no effect, because all of the group "
                f"({join_names(group.parameters, 3)}) is {'Muon' if for_muon else 'AdamW'}'s. "
                "AdamW takes betas, adamw_lr and adamw_eps. With orthogonal, a group chooses "
                "the method for its matrices."
            )


def _adamw_rate(options: Mapping[str, Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `{"lr": rate}` for a group's AdamW parameters, or `{}` to use the default `lr`.

    `options` are the group's, and `arguments` are the optimizer's.
    """
    for rate in (options.get("adamw_lr"), options.get("lr"), arguments.get("adamw_lr")):
        if rate is not None:
            return {"lr": rate}
    return {}


def _check_torch_muon(trained: Collection[nn.Parameter], settings: Settings) -> None:
    """Raises unless `torch.optim.Muon` can train these parameters on this layout.

    On a matrix that is split between ranks, PyTorch's Muon either fails, or sums the shards'
    products in bf16, which gives different updates from those of one process.
    """
    if any(p.ndim != 2 for p in trained):
        problem = "takes nothing but matrices"
    elif (settings.mesh.shard, settings.mesh.tensor) != (1, 1):
        problem = "cannot update parameters that are split between ranks"
    else:
        return
    raise InputError(
        f"optimizer: PyTorch's Muon {problem}. Use optimizer.type=muon, which has its arguments."
    )


def describe_muon_split(groups: list[ParamGroup]) -> dict[str, str]:
    """Returns a line of text for "Muon" and one for "AdamW", naming the parameters each updates.

    Numbered layers are named once, as in "blocks.*.up.weight (12)". Under any optimizer other than
    Muon, the result is empty.
    """
    groups = [group for group in groups if group.matrices is not None]
    if not groups:
        return {}
    matrices = groups[0].matrices or {}
    lines = {}
    for method, is_orthogonal in (("Muon", True), ("AdamW", False)):
        chosen = [group for group in groups if group.options["orthogonal"] is is_orthogonal]
        names = [name for group in chosen for name in group.parameters]
        by_pattern: dict[str, list[str]] = {}
        vectors = 0
        for name in names:
            if name in matrices:
                pattern = re.sub(r"(?<=\.)\d+(?=\.)", "*", name)
                by_pattern.setdefault(pattern, []).append(name)
            else:
                vectors += 1
        entries = [f"vectors ({vectors})"] if vectors else []
        for pattern, alike in by_pattern.items():
            entries.append(alike[0] if len(alike) == 1 else f"{pattern} ({len(alike)})")
        lines[method] = join_names(entries, 12) or "nothing"
    return lines
