"""Tells, before a backward pass, how far it will run alike on all ranks of a group.

Autograd runs a graph's nodes from the newest to the oldest, and gives a parameter its gradient
right after the last node that adds to it. So the graph shows the order, and two ranks with the same
nodes up to some point have made the same collectives by then, whoever wrote those.
"""

import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from oarlock import compat
from oarlock.rank_waits import waits_for_ranks


class CommonOrder(NamedTuple):
    names: list[str]
    """The parameters that get their gradients before the ranks' passes differ, in that order."""
    is_whole: bool
    """Whether the passes are alike to their end."""


def common_order(
    roots: Sequence[Tensor], names: Mapping[Tensor, str], most: int, group: dist.ProcessGroup
) -> CommonOrder:
    """Compares the graphs behind `roots` over a gloo group, and never waits for the device.

    `names` names the leaves that are parameters. `most` is their number, or more, and is the same
    on all ranks.
    """
    arrivals, checksums = [], []
    checksum = 0
    for text, is_parameter in _events(roots, names):
        checksum = zlib.crc32(text.encode(), checksum)
        if is_parameter:
            arrivals.append(text)
            checksums.append(checksum)
    checksums += [checksum] * (most + 1 - len(checksums))
    are_equal = _equal_on_all_ranks(checksums, group)
    length = are_equal.index(False) if False in are_equal else len(are_equal)
    return CommonOrder(arrivals[:length], length == len(are_equal))


def _events(roots: Sequence[Tensor], names: Mapping[Tensor, str]) -> Iterator[tuple[str, bool]]:
    """Yields, in the order of the pass, each node's kind and each parameter's name."""
    inputs: dict[Any, list[Any]] = {}
    pending = [root.grad_fn for root in roots if root.grad_fn is not None]
    while pending:
        node = pending.pop()
        if node not in inputs:
            inputs[node] = [child for child, _ in node.next_functions if child is not None]
            pending += inputs[node]
    uses_left = Counter(child for children in inputs.values() for child in children)
    for node in sorted(filter(inputs.get, inputs), key=compat.number_of_node, reverse=True):
        # A slice is an alias on a rank where it takes everything, as one context rank's keys do.
        yield node.name().replace("AliasBackward", "SliceBackward"), False
        for child in inputs[node]:
            uses_left[child] -= 1
            if not uses_left[child] and (leaf := leaf_of(child)) in names:
                yield names[leaf], True


def leaf_of(node: Any) -> Any:
    """Returns the tensor whose gradient this node accumulates, or None for any other node."""
    return None if node.next_functions else getattr(node, "variable", None)


@waits_for_ranks
def _equal_on_all_ranks(numbers: list[int], group: dist.ProcessGroup) -> list[bool]:
    """Takes log2(ranks) rounds, where gloo's all-reduce goes twice round a ring of all ranks."""
    rank, size = group.rank(), group.size()
    extremes = torch.tensor([numbers, [-number for number in numbers]], device="cpu")
    for power in range((size - 1).bit_length()):
        theirs = extremes.clone()
        sending = dist.isend(extremes, group=group, group_dst=(rank + 2**power) % size)
        dist.recv(theirs, group=group, group_src=(rank - 2**power) % size)
        assert sending is not None
        sending.wait()
        extremes = torch.maximum(extremes, theirs)
    return (extremes[0] == -extremes[1]).tolist()
