"""Tells, before a backward pass, how far it will run alike on all ranks of a group.

Autograd runs a graph's nodes from the newest to the oldest, and gives a parameter its gradient
right after the last node that adds to it. So the graph shows the order, and two ranks with the same
nodes up to some point have made the same collectives by then, whoever wrote those.

Starts the sums of gradients while others are still being computed, in one order on all ranks.

NCCL can deadlock unless ranks issue their collectives in one order over all groups, and a backward
pass has collectives of its own. So a sum starts within a pass only at a point that all ranks of the
stage are known to reach alike. Any other waits for the end of the pass, and then has a fixed turn.
When a sum starts never changes its value.
"""

import collections
import contextlib
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from oarlock import compat
from oarlock.parallel.data_parallel import GradientBucket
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
    arrivals = []
    checksums = []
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
    for node in sorted(filter(inputs.get, inputs), key=compat.node_sequence_number, reverse=True):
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
    rank = group.rank()
    size = group.size()
    extremes = torch.tensor([numbers, [-number for number in numbers]], device="cpu")
    for power in range((size - 1).bit_length()):
        theirs = extremes.clone()
        sending = dist.isend(extremes, group=group, group_dst=(rank + 2**power) % size)
        dist.recv(theirs, group=group, group_src=(rank - 2**power) % size)
        assert sending is not None
        sending.wait()
        extremes = torch.maximum(extremes, theirs)
    return (extremes[0] == -extremes[1]).tolist()


if TYPE_CHECKING:
    from oarlock.parallel.fsdp import ShardedDataParallel


class ReductionOverlap:
    """All ranks of a pipeline stage call each method together."""

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        buckets: list[GradientBucket],
        shards: "ShardedDataParallel | None",
        group: dist.ProcessGroup,
    ) -> None:
        """`shards` is given only in a pipeline. `group` has the stage's ranks, on gloo."""
        self._names: dict[Tensor, str] = {parameter: name for name, parameter in parameters.items()}
        self._buckets = buckets
        self._shards = shards
        self._group = group
        self._queue = collections.deque[GradientBucket]()
        self._awaited: set[str] = set()
        for bucket in buckets:
            bucket.on_gradient = self._arrived

    def _leaves(self) -> dict[Tensor, str]:
        """Returns the names of the tensors at which gradients arrive."""
        return self._names | (self._shards.gathered if self._shards else {})

    @contextlib.contextmanager
    def last_backward(
        self, roots: Sequence[Tensor], final: Set[str], complete: Set[str]
    ) -> Iterator[None]:
        """Wraps the backward pass from `roots`, after which no gradient in `final` changes.

        Those in `complete` were finished before it.
        """
        order = common_order(roots, self._leaves(), len(self._names), self._group)
        self._plan(order, final, complete)
        with contextlib.ExitStack() as stack:
            stack.callback(self._queue.clear)
            if self._shards and order.is_whole:
                stack.enter_context(self._shards.reducing(final, reached=set(order.names)))
            yield

    def _plan(self, order: CommonOrder, final: Set[str], complete: Set[str]) -> None:
        """Queues the buckets that this pass fills at the same point on all ranks."""
        places = {name: place for place, name in enumerate(order.names) if name in final}
        turns = {}
        for bucket in self._buckets:
            missing = bucket.names - complete
            if missing and missing <= places.keys():
                turns[max(places[name] for name in missing)] = bucket
        self._queue.extend(turns[place] for place in sorted(turns))
        self._awaited = set(places)

    def _arrived(self, name: str) -> None:
        self._awaited.discard(name)
        while self._queue and self._queue[0].names.isdisjoint(self._awaited):
            self._queue.popleft().start()

    def start_sums(self, final: Set[str], compute: Callable[[set[Tensor]], None]) -> None:
        """Starts, in a fixed order, each remaining sum whose parameters are all in `final`.

        Just before each, `compute` finishes the gradients of its leaves. It must not communicate.
        """
        leaves = collections.defaultdict[str, set[Tensor]](set)
        for leaf, name in self._leaves().items():
            leaves[name].add(leaf)
        for bucket in self._buckets:
            if bucket.names <= final and not bucket.is_started:
                compute({leaf for name in bucket.names for leaf in leaves[name]})
                bucket.start()
        if self._shards:
            for path, names in self._shards.held(final).items():
                compute({leaf for name in names for leaf in leaves[name]})
                self._shards.reduce(path)
