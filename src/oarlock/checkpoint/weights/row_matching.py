"""Matches the rows of a saved weight to the model's by their ids, for `init_from`.

When a graph or a catalogue changes, its table gains rows, loses rows, or has them in another order.
Each rank then reads the saved rows that belong in its shard, a block at a time.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from oarlock.checkpoint.staging import CHUNK_BYTES
from oarlock.checkpoint.weights.row_ids import Ids, are_same_ids
from oarlock.distributed.shards import LocalShard, ShardPiece
from oarlock.errors import InputError


@dataclass(frozen=True, eq=False)
class RowMatch:
    """Says which saved row each row of the model's weight takes.

    Attributes:
        saved_rows: For each of the model's rows, the saved row with the same id, or -1.
        saved_shape: The shape of the saved weight.
    """

    saved_rows: Tensor
    saved_shape: tuple[int, ...]

    @property
    def is_new(self) -> Tensor:
        """Whether each of the model's rows has an id that the saved weight lacks."""
        return self.saved_rows < 0

    def __str__(self) -> str:
        new = int(self.is_new.sum())
        kept = len(self.saved_rows) - new
        return f"{kept:,} kept, {new:,} new, {self.saved_shape[0] - kept:,} dropped"

    def read_into(
        self, shard: LocalShard, read: Callable[[LocalShard], None], dtype: torch.dtype
    ) -> None:
        """Fills the matched rows of a rank's shard, and leaves its new rows as they are.

        Args:
            shard: The shard of the weight, or of optimizer state that has a row for each of its.
            read: Fills any part of the saved tensor.
            dtype: The dtype of the saved tensor.
        """
        saved_count = self.saved_shape[0]
        shape = (saved_count, *shard.shape[1:])
        for (first, *other_offsets), target in shard.pieces:
            wanted, positions = self.saved_rows[first : first + len(target)].sort()
            rows_per_block = max(1, CHUNK_BYTES // (target[0].numel() * dtype.itemsize))
            starts = torch.arange(0, saved_count + rows_per_block, rows_per_block, device="cpu")
            bounds = torch.searchsorted(wanted, starts).tolist()
            for low, high in itertools.pairwise(bounds):
                if low == high:
                    continue
                start = int(wanted[low])
                count = int(wanted[high - 1]) + 1 - start
                block = torch.empty(count, *target.shape[1:], dtype=dtype, device="cpu")
                read(LocalShard(shape, block, [ShardPiece((start, *other_offsets), block)]))
                rows = block[wanted[low:high] - start].to(target.device, target.dtype)
                target.index_copy_(0, positions[low:high].to(target.device), rows)


def match_rows(
    name: str, ids: Ids | None, rows: int, saved_ids: Ids | None, saved_shape: tuple[int, ...]
) -> RowMatch | None:
    """Matches the `rows` rows of a weight to the saved ones. It returns None if nothing changed.

    Ids that are None are the rows' numbers.
    """
    saved_count = saved_shape[0]
    if ids is None and saved_ids is None:
        if rows == saved_count:
            return None
        numbers = torch.arange(rows, device="cpu")
        return RowMatch(numbers.masked_fill(numbers >= saved_count, -1), saved_shape)
    ids = ids or Ids.of(range(rows))
    saved_ids = saved_ids or Ids.of(range(saved_count))
    if are_same_ids(ids, saved_ids):
        return None
    saved_rows = saved_ids.rows_of(ids)
    if saved_rows.max() < 0:
        raise InputError(
            f"The rows of {name} stand for other ids there, such as '{saved_ids.at(0)}', and none "
            f"is among those here, such as '{ids.at(0)}'. Leave it out with init_from.only."
        )
    for place, own in (("there", saved_ids), ("here", ids)):
        repeats = np.flatnonzero(own.rows_of(own) != np.arange(len(own.offsets) - 1))
        if len(repeats):
            raise InputError(
                f"Several rows of {name} have the id '{own.at(repeats[0])}' {place}, so its rows "
                "cannot be matched by id. Leave it out with init_from.only."
            )
    return RowMatch(torch.from_numpy(saved_rows), saved_shape)
