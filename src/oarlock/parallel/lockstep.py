"""Turns sharded ranks that take different paths through the model into an error."""

import threading
from datetime import timedelta

import torch
import torch.distributed as dist

from oarlock.distributed.mesh import Mesh
from oarlock.errors import OarlockError
from oarlock.random.seeds import derive_key
from oarlock.rank_waits import waits_for_ranks

# If a rank runs the units in a new order, it waits this long for the other ranks to do so too.
LOCKSTEP_TIMEOUT = timedelta(seconds=20)
_MAX_REMEMBERED_PATHS = 100_000


class LockstepCheck:
    """Checks that all of FSDP's ranks gather the same units in the same order.

    If they did not, they would hang or, worse, exchange the weights of two units of equal size.

    A pass is a sequence of events, such as "the forward pass of blocks.3", and the events so far
    are its *path*. Each rank remembers which event followed each path in earlier passes. The ranks
    communicate only when the next event is not the remembered one, so a pass that repeats an
    earlier pass costs no traffic.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._group = mesh.new_host_group("replicate", "shard")
        self._rank = mesh.rank
        # For each path's hash, the event that followed it, or None if that varied between passes.
        self._next_event: dict[int, str | None] = {}
        # A hash of the current path, or None outside a pass.
        self._path: int | None = None
        self._kind = ""
        # The kinds of pass in which all ranks have left a known path, as they do under layer drop.
        self._varying_kinds: set[str] = set()

    def begin_pass(self, kind: str) -> None:
        """Starts a path. Passes of different kinds are remembered separately."""
        self._path = derive_key(kind)
        self._kind = kind
        if kind in self._varying_kinds:
            # The ranks meet here, so that one whose batch is late cannot run into the timeout.
            self._compare_with_other_ranks("the start of the pass", expected=None)

    def end_pass(self) -> None:
        """Ends the path, and checks that the other ranks' passes also end here."""
        self.check("the end of the pass")
        self._path = None

    def abandon_pass(self) -> None:
        """Ends the path without a check."""
        self._path = None

    def check(self, event: str) -> None:
        """Adds an event to the path, and raises if another rank has reached a different one."""
        if self._path is None:
            return
        expected = self._next_event.get(self._path)
        if expected != event:
            self._compare_with_other_ranks(event, expected)
            if expected is not None:
                self._varying_kinds.add(self._kind)
            if len(self._next_event) < _MAX_REMEMBERED_PATHS or expected is not None:
                is_known_path = self._path in self._next_event
                self._next_event[self._path] = None if is_known_path else event
        self._path = derive_key(self._path, event)

    @waits_for_ranks
    def _compare_with_other_ranks(self, event: str, expected: str | None) -> None:
        code = derive_key(event) >> 2
        extremes = torch.tensor([code, -code], device="cpu")
        work = dist.all_reduce(extremes, dist.ReduceOp.MAX, self._group, async_op=True)
        done = threading.Event()
        work.get_future().add_done_callback(lambda _: done.set())
        # A rank that reached the expected event skips this all-reduce, and goes on to wait in
        # FSDP's next collective. So only a timeout can show that such a rank exists.
        timeout = LOCKSTEP_TIMEOUT.total_seconds() if expected else None
        if done.wait(timeout):
            work.wait()
            if extremes.tolist() == [code, -code]:
                return
        raise OarlockError(
            f"Sharded ranks took different paths through the model: rank {self._rank} reached "
            f"{event}, and another did not. Every rank must run the same blocks in the same "
            "order. Set plan.blocks to modules that hold the branches inside them "
            "(plan.blocks=[] for the whole model), or use mesh.replicate without offloading."
        )
