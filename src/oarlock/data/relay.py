"""Passes one rank's batches on to others."""

from collections.abc import Generator, Iterator

import torch.distributed as dist

from oarlock.data.loader import MicroBatch
from oarlock.data.transfer import to_host
from oarlock.mesh import objects


def _sent(micro: MicroBatch, positions_only: bool) -> MicroBatch:
    return micro._replace(batch=None if positions_only else to_host(micro.batch))


def relayed(
    batches: Iterator[list[MicroBatch]] | None,
    group: dist.ProcessGroup,
    positions_only: bool = False,
) -> Generator[list[MicroBatch], None, None]:
    """Ranks with no `batches` of their own get those of the group's first."""
    while True:
        mine = None if batches is None else next(batches, None)
        sent = mine and [_sent(micro, positions_only) for micro in mine]
        sent = objects.broadcast(sent, group, name="batch")
        micro_batches = sent if batches is None else mine
        if micro_batches is None:
            return
        yield micro_batches
