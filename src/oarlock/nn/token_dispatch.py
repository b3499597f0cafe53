"""Takes routed tokens to their experts, on this rank or on another, and brings the results back.

`oarlock.nn.MixtureOfExperts` and the experts of `transformers` differ in how they route and in what
an expert computes. Everything in between is here.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from oarlock import compat
from oarlock.distributed.collectives import GroupInfo, all_to_all
from oarlock.errors import OarlockError

GroupedExperts = Callable[[Tensor, Tensor], Tensor]
"""Given `rows` and `counts`, runs the first expert on the first `counts[0]` rows, and so on."""


@dataclass(frozen=True)
class ExpertGroup(GroupInfo):
    """The ranks over which one layer's experts are spread, and the path of those experts."""

    path: str = ""


def count_tokens(chosen: Tensor, experts: int, mask: Tensor | None = None) -> Tensor:
    """Returns how many rows chose each expert, leaving out those where `mask` is false."""
    ones = torch.ones_like(chosen) if mask is None else mask.long()[:, None].expand_as(chosen)
    return chosen.new_zeros(experts).scatter_add_(0, chosen.flatten(), ones.flatten())


def mix_experts(
    experts: GroupedExperts,
    rows: Tensor,
    chosen: Tensor,
    weights: Tensor,
    counts: Tensor,
    group: ExpertGroup,
    is_compilable: bool = False,
) -> Tensor:
    """Returns, for each row, the weighted sum of the outputs of its chosen experts.

    Args:
        experts: Runs this rank's experts. The first rank has the first ones, and so on.
        rows: The tokens, as `[rows, width]`.
        chosen: The indices of each row's experts in the whole layer, as `[rows, top_k]`.
        weights: The weights of those experts, in the same shape.
        counts: The result of `count_tokens`.
        group: The ranks over which the experts are spread. They all call this together.
        is_compilable: Whether `experts` can be part of a compiled graph.
    """
    # Each row is repeated for each of its experts, and the copies are sorted by expert.
    order = chosen.flatten().argsort(stable=True)
    rows = rows.index_select(0, order // chosen.shape[1])
    if is_compilable and group.size == 1:
        outputs = experts(rows, counts)
    else:
        outputs = _dispatch_and_combine(experts, rows, counts, group)
    outputs = outputs.index_select(0, _invert_permutation(order))
    outputs = outputs.view(*chosen.shape, outputs.shape[1])
    return (outputs * weights.unsqueeze(-1)).sum(1).to(outputs.dtype)


@compat.disable_dynamo
def _dispatch_and_combine(
    experts: GroupedExperts, rows: Tensor, counts: Tensor, group: ExpertGroup
) -> Tensor:
    """Sends rows that are sorted by expert to those experts, and returns the outputs in order."""
    if group.size == 1:
        return experts(rows, counts)
    incoming, sent, received = _exchange_counts(counts, group)
    # The rows arrive sorted by sender and then by expert, but the experts need them by expert.
    indices = torch.arange(len(counts), device=rows.device) % (len(counts) // group.size)
    indices = indices.repeat_interleave(incoming.flatten(), output_size=sum(received))
    order = indices.argsort(stable=True)
    rows = all_to_all(rows, sent, received, group).index_select(0, order)
    outputs = experts(rows, incoming.sum(0))
    return all_to_all(outputs.index_select(0, _invert_permutation(order)), received, sent, group)


def _exchange_counts(counts: Tensor, group: ExpertGroup) -> tuple[Tensor, list[int], list[int]]:
    """Tells each rank how many rows this one has for its experts. This waits for the device.

    Returns the rows that will arrive, as `[ranks, local experts]`, and the numbers of rows that go
    to and come from each rank.
    """
    outgoing = counts.view(group.size, -1)
    # Ranks that were in different layers would run each other's tokens on the wrong experts.
    layer = outgoing.new_full((group.size, 1), zlib.crc32(group.path.encode()))
    one_each = [1] * group.size
    message = all_to_all(torch.cat([layer, outgoing], 1), one_each, one_each, group)
    incoming = message[:, 1:]
    layers, sent, received = torch.stack([message[:, 0], outgoing.sum(1), incoming.sum(1)]).tolist()
    if len(set(layers)) > 1:
        raise OarlockError(
            f"The ranks took different paths through the model: this one reached {group.path}, and "
            "another reached other experts. Under mesh.expert, every rank must call the same "
            "experts in the same order. Use mesh.replicate or mesh.shard without it."
        )
    return incoming, sent, received


def _invert_permutation(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
