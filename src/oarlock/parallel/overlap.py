"""Overlaps the sums of gradients with the backward pass, in the same order on all ranks.

NCCL can deadlock unless all ranks issue their collectives in one order, over all process groups,
and a backward pass has collectives of its own. So a sum starts during a pass only at a point that
all ranks of the pipeline stage are known to reach in the same way. Every other sum waits for the
end of the pass, and then starts in a fixed order. A sum has the same value whenever it starts.

Those points are found before the pass, by comparing the ranks' autograd graphs. Autograd runs a
graph's nodes from the newest to the oldest, and gives a parameter its gradient right after the last
node that adds to it. So the graph shows the order of the pass. Two ranks that have the same nodes
up to some point have issued the same collectives by then, including any in the user's own code.
"""

import collections
import contextlib
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import TYPE_CHECKING, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import Node

from oarlock import compat
from oarlock.distributed.objects import equal_on_all_ranks
from oarlock.parallel.data_parallel import GradientBucket

if TYPE_CHECKING:
    from oarlock.parallel.fsdp import ShardedDataParallel

# Context ranks attend in different numbers of calls. The nodes of such a call never communicate, so
# repeating them between two parameters does not count as a different graph.
_OF_ATTENTION = (
    *("ScaledDotProduct", "ViewBackward", "CloneBackward"),
    *("ExpandBackward", "UnsqueezeBackward", "SliceBackward"),
)


class CommonOrder(NamedTuple):
    """The beginning of a backward pass that is the same on all ranks.

    Attributes:
        names: The parameters that get their gradients before the ranks' passes differ, in order.
        is_whole: Whether the passes are the same up to their end.
    """

    names: list[str]
    is_whole: bool


class ReductionOverlap:
    """Starts each sum of gradients as early as is safe.

    All ranks of a pipeline stage call each method together.

    Args:
        parameters: This rank's trainable parameters.
        buckets: The buckets whose all-reduces may start early.
        fsdp: The sharded model, if a pipeline is holding back its reductions. Otherwise None.
        group: A gloo group of the stage's ranks.
    """

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        buckets: list[GradientBucket],
        fsdp: "ShardedDataParallel | None",
        group: dist.ProcessGroup,
    ) -> None:
        self._names: dict[Tensor, str] = {parameter: name for name, parameter in parameters.items()}
        self._buckets = buckets
        self._fsdp = fsdp
        self._group = group
        # The buckets that the current pass is to start, in order, and the gradients still to come.
        self._queue = collections.deque[GradientBucket]()
        self._awaited: set[str] = set()
        self._unstarted: list[GradientBucket] = []
        for bucket in buckets:
            bucket.on_gradient = self._start_ready_buckets

    def _leaf_names(self) -> dict[Tensor, str]:
        """Maps each leaf tensor in which autograd accumulates a gradient to its parameter name."""
        return self._names | (self._fsdp.gathered_names if self._fsdp else {})

    @contextlib.contextmanager
    def last_backward(
        self, roots: Sequence[Tensor], final: Set[str], complete: Set[str]
    ) -> Iterator[None]:
        """Wraps a backward pass, and starts sums during it as their gradients become final.

        Args:
            roots: The tensors that the pass starts from.
            final: The parameters whose gradients no later pass of this step changes.
            complete: The parameters whose gradients were already final before this pass.
        """
        order = common_order(roots, self._leaf_names(), len(self._names), self._group)
        self._queue_buckets(order, final, complete)
        with contextlib.ExitStack() as stack:
            stack.callback(self._queue.clear)
            stack.push(self._note_unstarted)
            if self._fsdp and order.is_whole:
                reached = set(order.names)
                stack.enter_context(self._fsdp.reduce_during_backward(final, reached))
            yield

    def _note_unstarted(self, error: type[BaseException] | None, *_: object) -> None:
        self._unstarted = list(self._queue) if error else []

    def abandon_step(self) -> None:
        """Joins the sums that other ranks have started in a pass that failed here, and waits."""
        for bucket in self._unstarted:
            bucket.start()
        self._unstarted = []
        for bucket in self._buckets:
            bucket.wait()

    def _queue_buckets(self, order: CommonOrder, final: Set[str], complete: Set[str]) -> None:
        """Queues the buckets that this pass fills at the same point on all ranks."""
        positions = {name: index for index, name in enumerate(order.names) if name in final}
        filled_at = {}
        for bucket in self._buckets:
            missing = bucket.names - complete
            if missing and missing <= positions.keys():
                filled_at[max(positions[name] for name in missing)] = bucket
        self._queue.extend(filled_at[position] for position in sorted(filled_at))
        self._awaited = set(positions)

    def _start_ready_buckets(self, name: str) -> None:
        """Notes that a gradient has arrived, and starts the queued buckets that are now full."""
        self._awaited.discard(name)
        while self._queue and self._queue[0].names.isdisjoint(self._awaited):
            self._queue.popleft().start()

    def start_sums(self, final: Set[str], compute: Callable[[set[Tensor]], None]) -> None:
        """Starts, in a fixed order, each remaining sum whose parameters are all in `final`.

        Just before each sum starts, `compute` is called with the parameters in that sum, to finish
        any of their gradients that were deferred. `compute` must not communicate.
        """
        leaves = collections.defaultdict[str, set[Tensor]](set)
        for leaf, name in self._leaf_names().items():
            leaves[name].add(leaf)
        for bucket in self._buckets:
            if bucket.names <= final and not bucket.is_started:
                compute({leaf for name in bucket.names for leaf in leaves[name]})
                bucket.start()
        if self._fsdp:
            for path, names in self._fsdp.reducible_units(final).items():
                compute({leaf for name in names for leaf in leaves[name]})
                self._fsdp.reduce_unit(path)


def common_order(
    roots: Sequence[Tensor],
    names: Mapping[Tensor, str],
    max_parameters: int,
    group: dist.ProcessGroup,
) -> CommonOrder:
    """Finds how far the backward pass from `roots` will be the same on all ranks of a gloo group.

    The ranks compare a running checksum of their graphs at each parameter. This never waits for
    the device.

    Args:
        names: The names of the leaf tensors that are parameters.
        max_parameters: At least the number of parameters, and the same on all ranks.
    """
    arrivals = []
    checksums = []
    checksum = 0
    for text, is_parameter in _backward_events(roots, names):
        checksum = zlib.crc32(text.encode(), checksum)
        if is_parameter:
            arrivals.append(text)
            checksums.append(checksum)
    # All ranks need lists of one length. The padding is the checksum of the whole pass.
    checksums += [checksum] * (max_parameters + 1 - len(checksums))
    are_equal = equal_on_all_ranks(checksums, group)
    length = are_equal.index(False) if False in are_equal else len(are_equal)
    return CommonOrder(arrivals[:length], length == len(are_equal))


def _backward_events(
    roots: Sequence[Tensor], names: Mapping[Tensor, str]
) -> Iterator[tuple[str, bool]]:
    """Yields what the backward pass will do, in order.

    It yields `(name, False)` for each autograd node that will run, and `(name, True)` for each
    parameter at the point where it will get its gradient.
    """
    children: dict[Node, list[Node]] = {}
    pending = [root.grad_fn for root in roots if root.grad_fn is not None]
    while pending:
        node = pending.pop()
        if node not in children:
            children[node] = [child for child, _ in node.next_functions if child is not None]
            pending += children[node]
    uses_left = collections.Counter(child for nodes in children.values() for child in nodes)
    inner_nodes = [node for node in children if children[node]]
    since_parameter: set[str] = set()
    for node in sorted(inner_nodes, key=compat.node_sequence_number, reverse=True):
        # PyTorch records a slice that covers its whole tensor as an alias. That happens to the
        # attention keys on one context-parallel rank, and must not count as a different graph.
        name = node.name().replace("AliasBackward", "SliceBackward")
        if name not in since_parameter or not name.startswith(_OF_ATTENTION):
            yield name, False
        since_parameter.add(name)
        for child in children[node]:
            uses_left[child] -= 1
            if not uses_left[child]:
                leaf = leaf_of(child)
                if leaf is not None and leaf in names:
                    yield names[leaf], True
                    since_parameter.clear()


def leaf_of(node: Node) -> Tensor | None:
    """Returns the tensor whose gradient this node accumulates, or None for any other node."""
    return None if node.next_functions else getattr(node, "variable", None)
