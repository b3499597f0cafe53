"""Context parallelism (`mesh.context`): each rank runs the model on a part of every sequence.

The batch's sequence fields are split before the model sees them. Each sequence is cut into twice as
many chunks as there are ranks, and a rank takes one early chunk and one late chunk. Under a causal
mask, this zigzag gives all ranks the same amount of attention to compute.

Only attention needs the other ranks' tokens. So the model has to use `oarlock.nn.Attention`, which
all-gathers the keys and values, and `oarlock.nn.Positions` for the positions of its tokens. The
ranks hold the same weights, and their gradients are summed as those of replicas are.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from oarlock.distributed.collectives import GroupInfo
from oarlock.errors import InputError, join_names, suggest
from oarlock.nn.attention import Attention, Positions
from oarlock.random.activation_sharding import ActivationSharding, zigzag_positions


def apply_context_parallel(
    model: nn.Module, group: GroupInfo, sharding: ActivationSharding
) -> None:
    """Tells the model's `Attention` and `Positions` modules how the sequences are split."""
    for module in model.modules():
        if isinstance(module, Attention):
            module.context_group = group
        if isinstance(module, Attention | Positions):
            module.sharding = sharding


def check_context_parallel(
    model: nn.Module, batch: Any, names: list[str], required: list[str], group: GroupInfo
) -> None:
    """Raises unless the model and a sample batch can be split over the context axis.

    Args:
        names: The fields in the resolved `plan.sequence_fields`. The model's own plan may name
            optional fields, so the batch need only have one of them.
        required: The sequence fields that the settings name. The batch must have them all.
    """
    if not any(isinstance(module, Attention) for module in model.modules()):
        raise InputError(
            "mesh.context: the model has no oarlock.nn.Attention, which is how ranks see each "
            "other's tokens. Use it in place of scaled_dot_product_attention:\n"
            "    self.attend = oarlock.nn.Attention(causal=True)\n"
            "    mixed = self.attend(query, key, value)"
        )
    keys = _field_keys(batch)
    missing = [name for name in required if name not in keys]
    has_fields = not missing and any(name in keys for name in names)
    if isinstance(batch, Tensor) or has_fields:
        split_batch(batch, names, group)  # This raises if a length does not divide.
        return
    absent = missing or names
    if absent:
        raise InputError(
            f"plan.sequence_fields: the batch has no '{absent[0]}'. {suggest(absent[0], keys)}"
        )
    likely = [name for name, key in keys.items() if getattr(batch[key], "ndim", 0) > 1]
    raise InputError(
        "mesh.context needs to know which fields of the batch are sequences. Add:\n"
        f"plan:\n  sequence_fields: [{', '.join(likely)}]"
    )


def split_batch(batch: Any, names: list[str], group: GroupInfo) -> Any:
    """Returns the batch with only this rank's tokens in each of the fields in `names`.

    A name that the batch lacks is ignored. A batch that is a single tensor is itself split.
    """
    if isinstance(batch, Tensor):
        return _local_tokens(batch, "the batch", group)
    keys = _field_keys(batch)
    result = dict(batch) if isinstance(batch, Mapping) else list(batch)
    for name in keys.keys() & names:
        key = keys[name]
        result[key] = _local_tokens(batch[key], f"'{name}'", group)
    is_named_tuple = hasattr(batch, "_make")
    return batch._make(result) if is_named_tuple else result


def _field_keys(batch: object) -> dict[str, Any]:
    """Returns the key or index of each field of a batch, under the name that a plan gives it."""
    if isinstance(batch, Mapping):
        return {str(key): key for key in batch}
    if isinstance(batch, tuple | list):
        return {str(index): index for index in range(len(batch))}
    return {}


def _local_tokens(field: object, name: str, group: GroupInfo) -> Tensor:
    """Returns this rank's two chunks of each sequence in a field."""
    if not isinstance(field, Tensor) or field.ndim < 2:
        raise InputError(f"plan.sequence_fields: {name} is not shaped [samples, length, ...].")
    length = field.shape[1]
    chunks = 2 * group.size
    if length % chunks:
        degrees = [1, *(n for n in range(2, length) if length % (2 * n) == 0)]
        raise InputError(
            f"mesh.context={group.size} needs a length that divides by {chunks}, but {name} "
            f"has {length}. Pad it, or use one of these degrees: {join_names(degrees, 10)}."
        )
    positions = zigzag_positions(length // group.size, group.rank, group.size, field.device)
    return torch.index_select(field, 1, positions)
