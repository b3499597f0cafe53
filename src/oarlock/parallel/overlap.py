"""Starts the sums of gradients while others are still being computed, in one order on all ranks.

NCCL can deadlock unless ranks issue their collectives in one order over all groups, and a backward
pass has collectives of its own. So a sum starts within a pass only at a point that all ranks of the
stage are known to reach alike. Any other waits for the end of the pass, and then has a fixed turn.
When a sum starts never changes its value.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import TYPE_CHECKING

import torch.distributed as dist
from torch import Tensor, nn

from oarlock.parallel.backward_order import CommonOrder, common_order
from oarlock.parallel.replicate import Bucket

if TYPE_CHECKING:
    from oarlock.parallel.shard import Shards


class Overlap:
    """All ranks of a pipeline stage call each method together."""

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        buckets: list[Bucket],
        shards: "Shards | None",
        group: dist.ProcessGroup,
    ) -> None:
        """`shards` is given only in a pipeline. `group` has the stage's ranks, on gloo."""
        self._names: dict[Tensor, str] = {parameter: name for name, parameter in parameters.items()}
        self._buckets = buckets
        self._shards = shards
        self._group = group
        self._queue = collections.deque[Bucket]()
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
