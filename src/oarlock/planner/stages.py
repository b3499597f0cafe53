"""Follows a pipeline's ranks one after another, and only as far as each shows something new."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from oarlock.data.loader import MicroBatch
from oarlock.engine.training.pipelined import PipelinedPasses
from oarlock.parallel.pipeline.links import Message
from oarlock.parallel.pipeline.schedules import Action, Delivery
from oarlock.planner.ledger import Ledger

# A stage's first pass gathers weights and makes gradients. Its later ones are all alike.
PASSES = 2


class Post:
    """Stands in for `Links`: it hands a stage tensors like those that its neighbour sent."""

    def __init__(self) -> None:
        self._forms: dict[int, tuple[bytes, list[Any]]] = {}

    def send(self, stage: int, label: Any, message: Message) -> None:
        if label[0] == "F":
            forms = [(t.shape, t.dtype, t.requires_grad) for t in message.tensors]
            self._forms[stage] = message.shell, forms

    def receive(self, stage: int, source: int, label: Any) -> Message:
        shell, forms = self._forms[max(stage, source)]
        if label[0] == "B":
            return Message.of([torch.ones(s, dtype=dtype) for s, dtype, needs in forms if needs])
        made = [torch.ones(s, dtype=dtype).requires_grad_(needs) for s, dtype, needs in forms]
        return Message(shell, made)

    def flush(self) -> None:
        pass


class ShortPasses(PipelinedPasses):
    """Takes each action of the schedule once or twice, and notes its span in the ledger."""

    def shorten(self, post: Any, ledger: Ledger, passes: int) -> None:
        self._links, self._spans = post, dict[Action, range]()
        self._final = {}  # No pass here is a stage's last, so all sums follow the passes.
        self._short = self._noted(ledger, passes)

    def _actions(self, deliveries: dict[Action, list[Delivery]]) -> Iterator[Action]:
        return self._short if deliveries is self._deliveries else iter(deliveries)

    def _parts(self, kind: str) -> Any:
        return "IW" if kind == "B" and self._schedule.defers_weights else kind

    def _noted(self, ledger: Ledger, passes: int) -> Iterator[Action]:
        mine = self._stages.mine
        order = [("F", stage) for stage in mine] + [("B", stage) for stage in mine[::-1]]
        for number, (kind, stage) in itertools.product(range(min(passes, PASSES)), order):
            for part in self._parts(kind):
                start = ledger.now()
                yield (action := Action(part, stage, number))
                self._spans[action] = range(start, ledger.now())

    def announce(self, stage: int, micro: MicroBatch) -> None:
        """Lets the next stage know what it will get."""
        self._stage_forward(1, "train", stage, 0, micro, lambda done: ({}, None))
        self._model.gradients.release()

    def spans(self, step: range) -> Iterator[range]:
        """The step's spans in the order, and as often, as the whole schedule would have them."""
        taken, seen = list(self._spans.values()), set()
        yield range(step.start, taken[0].start)
        for kind, stage, _ in self._deliveries:
            for part in self._parts(kind):
                yield self._spans[Action(part, stage, (part, stage) in seen)]
                seen.add((part, stage))
        yield range(taken[-1].stop, step.stop)
