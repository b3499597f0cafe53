"""Lets a rank that has run out of memory stop the others before they wait for it."""

import threading

import torch
import torch.distributed as dist

from oarlock.distributed.mesh import Mesh
from oarlock.errors import OarlockError
from oarlock.rank_waits import waits_for_ranks


class PeerOutOfMemory(OarlockError):
    """Another rank has run out of memory."""


class MemoryVotes:
    """A vote on the host, in which a rank that has failed takes part wherever the others are.

    The ranks that are still at work call `check` at the same points of a step. The constructor is a
    collective.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._group = mesh.new_host_group()

    @waits_for_ranks
    def check(self) -> None:
        """Raises `PeerOutOfMemory` on all ranks, if any has called `report` in place of this."""
        has_failed = torch.zeros(1, dtype=torch.uint8, device="cpu")
        # A blocking call could go through shared memory, and so would not meet that of `report`.
        dist.all_reduce(has_failed, dist.ReduceOp.MAX, self._group, async_op=True).wait()
        if has_failed:
            raise PeerOutOfMemory("Another rank has run out of memory.")

    @waits_for_ranks
    def report(self, seconds: float) -> bool:
        """Tells the other ranks of a failure, and returns whether all have heard of it in time."""
        has_failed = torch.ones(1, dtype=torch.uint8, device="cpu")
        work = dist.all_reduce(has_failed, dist.ReduceOp.MAX, self._group, async_op=True)
        done = threading.Event()
        work.get_future().add_done_callback(lambda _: done.set())
        if not done.wait(seconds):
            return False
        work.wait()
        return True
