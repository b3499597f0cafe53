"""Checks that sharded ranks gather the same blocks in the same order.

If they did not, they would hang, or worse, exchange the weights of two blocks of equal size.
"""

import threading
from datetime import timedelta

import torch
import torch.distributed as dist

from oarlock.errors import OarlockError
from oarlock.mesh import Mesh
from oarlock.random.seeds import derive
from oarlock.rank_waits import waits_for_ranks

# How long a rank that leaves a known path waits for the others to leave it too.
PATIENCE = timedelta(seconds=20)
_MOST_REMEMBERED = 100_000


class Lockstep:
    """Ranks confer at each turn that no pass has taken before. Known paths cost no traffic."""

    def __init__(self, mesh: Mesh) -> None:
        self._group, self._rank = mesh.new_host_group("replicate", "shard"), mesh.rank
        # What followed each beginning of a pass, on all ranks. None where passes have differed.
        self._next: dict[int, str | None] = {}
        self._path: int | None = None

    def begin(self, kind: str) -> None:
        self._path = derive(kind)

    def end(self) -> None:
        self.reach("the end of the pass")
        self._path = None

    def reach(self, event: str) -> None:
        if self._path is None:
            return
        expected = self._next.get(self._path)
        if expected != event:
            self._confer(event, expected)
            if len(self._next) < _MOST_REMEMBERED or expected is not None:
                self._next[self._path] = None if self._path in self._next else event
        self._path = derive(self._path, event)

    @waits_for_ranks
    def _confer(self, event: str, expected: str | None) -> None:
        code = derive(event) >> 2
        extremes = torch.tensor([code, -code], device="cpu")
        work = dist.all_reduce(extremes, dist.ReduceOp.MAX, self._group, async_op=True)
        done = threading.Event()
        work.get_future().add_done_callback(lambda _: done.set())
        # Ranks that took the expected turn are not here: they wait in that block's collective.
        if done.wait(PATIENCE.total_seconds() if expected else None):
            work.wait()
            if extremes.tolist() == [code, -code]:
                return
        raise OarlockError(
            f"Sharded ranks took different paths through the model: rank {self._rank} reached "
            f"{event}, and another did not. Every rank must run the same blocks in the same "
            "order. Set plan.blocks to modules that hold the branches inside them "
            "(plan.blocks=[] for the whole model), or use mesh.replicate without offloading."
        )
