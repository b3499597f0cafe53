"""Context parallel: each rank has two runs of every sequence, and attention joins them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from oarlock.distributed.collectives import GroupInfo
from oarlock.errors import InputError, join_names, suggest
from oarlock.nn.attention import Attention, Positions
from oarlock.random.activation_sharding import ActivationSharding, zigzag_positions


def apply_context_parallel(model: nn.Module, team: GroupInfo, places: ActivationSharding) -> None:
    for module in model.modules():
        if isinstance(module, Attention):
            module.context_group = team
        if isinstance(module, Attention | Positions):
            module.sharding = places


def _fields(batch: Any) -> dict[str, Any]:
    if isinstance(batch, Mapping):
        return {str(name): name for name in batch}
    return {str(n): n for n in range(len(batch))} if isinstance(batch, tuple | list) else {}


def check_context_parallel(
    model: nn.Module, batch: Any, names: list[str], required: list[str], team: GroupInfo
) -> None:
    """The model's own plan may name optional fields. Those of the settings are `required`."""
    if not any(isinstance(module, Attention) for module in model.modules()):
        raise InputError(
            "mesh.context: the model has no oarlock.nn.Attention, which is how ranks see each "
            "other's tokens. Use it in place of scaled_dot_product_attention:\n"
            "    self.attend = oarlock.nn.Attention(causal=True)\n"
            "    mixed = self.attend(query, key, value)"
        )
    fields = _fields(batch)
    missing = [name for name in required if name not in fields]
    if isinstance(batch, Tensor) or (not missing and any(name in fields for name in names)):
        split_batch(batch, names, team)
        return
    if names := missing or names:
        raise InputError(
            f"plan.sequence_fields: the batch has no '{names[0]}'. {suggest(names[0], fields)}"
        )
    likely = [name for name, key in fields.items() if getattr(batch[key], "ndim", 0) > 1]
    raise InputError(
        "mesh.context needs to know which fields of the batch are sequences. Add:\n"
        f"plan:\n  sequence_fields: [{', '.join(likely)}]"
    )


def split_batch(batch: Any, names: list[str], team: GroupInfo) -> Any:
    """This rank's tokens of those fields that the batch has."""
    if isinstance(batch, Tensor):
        return _tokens(batch, "the batch", team)
    fields = _fields(batch)
    split = dict(batch) if isinstance(batch, Mapping) else list(batch)
    for name in fields.keys() & names:
        split[fields[name]] = _tokens(batch[fields[name]], f"'{name}'", team)
    return batch._make(split) if hasattr(batch, "_make") else split


def _tokens(field: Any, name: str, team: GroupInfo) -> Tensor:
    if not isinstance(field, Tensor) or field.ndim < 2:
        raise InputError(f"plan.sequence_fields: {name} is not shaped [samples, length, ...].")
    length = field.shape[1]
    if length % (2 * team.size):
        working = [1, *(n for n in range(2, length) if length % (2 * n) == 0)]
        raise InputError(
            f"mesh.context={team.size} needs a length that divides by {2 * team.size}, but {name} "
            f"has {length}. Pad it, or use one of these degrees: {join_names(working, 10)}."
        )
    return torch.index_select(
        field, 1, zigzag_positions(length // team.size, team.rank, team.size, field.device)
    )
