"""Looks up the rows of an embedding table that is split over ranks, and collects their gradients.

Each rank holds a range of a sharded table's rows. A lookup sends each id to the rank that holds it,
and gets the rows back, with all-to-alls. The gradients of those rows travel the other way when the
step ends. They are sparse: a rank ends up with the rows that were used and a gradient for each,
from which `optim.row_optimizer` updates the table.

A replicated table is looked up locally, and its ranks exchange only their gradients. `tables`
decides how each table is laid out.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from oarlock import compat
from oarlock.distributed.collectives import GroupInfo, all_to_all
from oarlock.errors import InputError, OarlockError
from oarlock.nn.table import Table

_END_OF_PASS = 0


class _ExchangeSizes(NamedTuple):
    """How many ids this rank sends to each rank, and how many it receives from each."""

    sent: list[int]
    received: list[int]


class _Lookup(NamedTuple):
    """A lookup of this step, whose gradient has yet to be collected.

    Attributes:
        rows: The rows that this rank asked for, as a leaf tensor. Their gradient is sent when the
            step ends, so the backward pass waits for no other rank.
        served: The indices of the local rows that the lookup read, for this rank or for others.
        sizes: The sizes of the exchange of ids, or None if the table is not sharded.
    """

    rows: Tensor
    served: Tensor
    sizes: _ExchangeSizes | None


class LookupRouter:
    """Tells each rank how many ids to expect, and checks that all are at the same lookup.

    All tables of a pipeline stage share one router.

    Attributes:
        on_lookup: A function that is called with a description of each lookup before it starts.
            Under FSDP it is the lockstep check, which raises if another rank has skipped the lookup
            and is waiting for a block's weights.
    """

    def __init__(self, group: GroupInfo, device: torch.device) -> None:
        self.group = group
        self.device = device
        self._events = ["the end of the pass"]
        self.on_lookup: Callable[[str], None] = lambda event: None

    def register_event(self, description: str) -> int:
        """Returns a number that stands for an event, such as a lookup in one of the tables."""
        self._events.append(description)
        return len(self._events) - 1

    def exchange_sizes(self, send_sizes: Tensor, event: int) -> _ExchangeSizes:
        """Tells each rank how many ids this rank will send it, and learns how many will arrive.

        `event` is a number from `register_event`. It raises if the ranks pass different ones.
        """
        header = torch.stack([send_sizes, torch.full_like(send_sizes, event)], 1)
        ones = [1] * self.group.size
        headers = all_to_all(header, ones, ones, self.group)
        # The three lists are read with one `tolist`, because each call waits for the device.
        sent, received, events = torch.cat([send_sizes[None], headers.T]).tolist()
        for other in events:
            if other != event:
                raise OarlockError(
                    f"One rank reached {self._events[event]} while another reached "
                    f"{self._events[other]}. All ranks must look up sharded tables in the same "
                    "order, if need be with no ids. A table with replicate=true is free of that."
                )
        return _ExchangeSizes(sent, received)

    def end_pass(self) -> None:
        """Checks that no other rank is still waiting for a lookup."""
        nothing = torch.zeros(self.group.size, dtype=torch.long, device=self.device)
        self.exchange_sizes(nothing, _END_OF_PASS)


class TableShard:
    """This rank's rows of one table, with the lookups and the sparse gradient of the current step.

    Args:
        is_sharded: Whether the ranks hold different rows. If not, each holds the whole table.
        dtype: The dtype in which lookups return the rows.

    Attributes:
        row_range: The ids of the rows that this rank holds.
        replica_count: How many ranks hold those rows.
        touched_rows: After `finish_step`, the distinct local indices of the rows that were used.
        gradient: After `finish_step`, the gradient of each of the `touched_rows`.
    """

    def __init__(
        self, path: str, table: Table, router: LookupRouter, is_sharded: bool, dtype: torch.dtype
    ) -> None:
        self.path = path
        self.table = table
        self.is_sharded = is_sharded
        self._router = router
        self._group = router.group
        self._dtype = dtype
        self._event = router.register_event(f"the table {path}")
        self.replica_count = 1 if is_sharded else self._group.size
        self.row_range = self._group.shard_range(table.rows) if is_sharded else range(table.rows)
        # This step's lookups. It is None outside a training step, and for a frozen table.
        self._lookups: list[_Lookup] | None = None
        self.touched_rows: Tensor | None = None
        self.gradient: Tensor | None = None

    @property
    def local(self) -> Tensor:
        """This rank's rows of the weight, as a plain tensor."""
        return compat.local_tensor(self.table.weight).detach()

    def fetch(self, ids: Tensor) -> tuple[Tensor, Tensor | None]:
        """Looks up rows by id. For a sharded table, all its ranks call this together.

        Returns:
            For a sharded table, a row for each distinct id, and the index into those rows of each
            of the `ids`. For any other table, a row for each of the `ids`, and None.
        """
        inverse = None
        if self.is_sharded:
            self._router.on_lookup(f"the table {self.path}")
            distinct_ids, inverse = ids.unique(return_inverse=True)
            lookup = self._fetch_from_owners(distinct_ids, ids)
        else:
            lookup = self._fetch_locally(ids)
        rows = lookup.rows.to(self._dtype)
        self._keep_for_gradient(lookup._replace(rows=rows))
        return rows, inverse

    def _fetch_from_owners(self, distinct_ids: Tensor, ids: Tensor) -> _Lookup:
        """Sends sorted ids to the ranks that hold their rows, and serves the other ranks' ids."""
        group = self._group
        rows_per_rank = len(GroupInfo(group.size).shard_range(self.table.rows))
        bounds = torch.arange(group.size + 1, device=ids.device) * rows_per_rank
        send_sizes = torch.searchsorted(distinct_ids, bounds.clamp(max=self.table.rows)).diff()
        sizes = self._router.exchange_sizes(send_sizes, self._event)
        if sum(sizes.sent) != len(distinct_ids):
            raise self._out_of_range_error(ids)
        requested = all_to_all(distinct_ids, sizes.sent, sizes.received, group)
        served = (requested - self.row_range.start).to(self.local.device)
        replies = self.local.index_select(0, served).to(ids.device)
        return _Lookup(all_to_all(replies, sizes.received, sizes.sent, group), served, sizes)

    def _fetch_locally(self, ids: Tensor) -> _Lookup:
        served = ids.to(self.local.device, copy=True)
        # On a GPU, an id out of range would fail a device-side assert, after which the process
        # could not use the GPU again. So the ids are checked first.
        if not served.is_cpu and self._is_out_of_range(served).any():
            raise self._out_of_range_error(ids)
        try:
            rows = self.local.index_select(0, served).to(ids.device)
        except IndexError:
            raise self._out_of_range_error(ids) from None
        return _Lookup(rows, served, None)

    def _keep_for_gradient(self, lookup: _Lookup) -> None:
        """In training, makes a lookup's rows need a gradient, which `finish_step` collects."""
        lookups = self._lookups
        if lookups is None or not torch.is_grad_enabled():
            return
        rows, served, sizes = lookup
        rows.requires_grad_()
        if not compat.is_in_backward():
            lookups.append(lookup)
            return
        # This is a recomputation. Its rows get a gradient only under reentrant checkpointing, so
        # the lookup is kept only if one arrives.
        rows.register_post_accumulate_grad_hook(
            lambda leaf: lookups.append(_Lookup(leaf, served, sizes))
        )

    def _is_out_of_range(self, ids: Tensor) -> Tensor:
        return (ids < 0) | (ids >= self.table.rows)

    def _out_of_range_error(self, ids: Tensor) -> InputError:
        bad_id = ids[self._is_out_of_range(ids)][0].item()
        return InputError(
            f"The table {self.path} has {self.table.rows:,} rows, but got id {bad_id}."
        )

    def begin_step(self) -> None:
        """Drops the last step's gradient, and starts to keep lookups if the table is trained."""
        self._lookups = [] if self.table.weight.requires_grad else None
        self.touched_rows = None
        self.gradient = None

    def finish_step(self) -> None:
        """Sends each lookup's gradient to the ranks that hold its rows, and sums them by row.

        All ranks of the table call this together. It sets `touched_rows` and `gradient`.
        """
        lookups = self._lookups
        self._lookups = None
        if lookups is None:
            return
        if self.table.weight.grad is not None:
            raise OarlockError(
                f"{self.path}.weight was used directly, but a rank has only some of it. "
                "Call the table with the ids that are needed."
            )
        device = self.local.device
        # The empty tensors give the result its shape in a step without lookups.
        indices = [torch.empty(0, dtype=torch.long, device=device)]
        gradients = [torch.empty(0, self.table.width, dtype=self._dtype, device=device)]
        while lookups:
            rows, served, sizes = lookups.pop()
            gradient = torch.zeros_like(rows) if rows.grad is None else rows.grad
            if sizes is not None:
                gradient = all_to_all(gradient, sizes.sent, sizes.received, self._group)
            indices.append(served)
            gradients.append(gradient.to(device))
        self._sum_by_row(_concatenate(indices), _concatenate(gradients))
        if self.replica_count > 1:
            self._sum_over_replicas()

    def _sum_by_row(self, indices: Tensor, gradients: Tensor) -> None:
        """Adds up the gradients that have the same index, into `touched_rows` and `gradient`.

        A stable sort gives the terms the same order on any device and any rank.
        """
        sorted_indices, order = indices.sort(stable=True)
        self.touched_rows, counts = sorted_indices.unique_consecutive(return_counts=True)
        offsets = counts.cumsum(0) - counts
        self.gradient = F.embedding_bag(order, gradients, offsets, mode="sum")

    def _sum_over_replicas(self) -> None:
        """Sends this rank's sparse gradient to every replica, and sums all that arrive."""
        assert self.touched_rows is not None and self.gradient is not None
        indices = self.touched_rows.to(self._router.device)
        gradient = self.gradient.to(self._router.device)
        send_sizes = indices.new_full((self.replica_count,), len(indices))
        sizes = self._router.exchange_sizes(send_sizes, self._event)

        def gather(tensor: Tensor) -> Tensor:
            copies = torch.cat([tensor] * self.replica_count)
            return all_to_all(copies, sizes.sent, sizes.received, self._group).to(self.local.device)

        self._sum_by_row(gather(indices), gather(gradient))

    def dense_gradient(self) -> Tensor | None:
        """Returns the gradient of all this rank's rows, for inspection. No step needs it."""
        if self.touched_rows is None or self.gradient is None:
            return None
        zeros = torch.zeros_like(self.local, dtype=self.gradient.dtype)
        return zeros.index_copy_(0, self.touched_rows, self.gradient)


def _concatenate(tensors: list[Tensor]) -> Tensor:
    """Concatenates a list whose first tensor is empty. A single other tensor is not copied."""
    return tensors[1] if len(tensors) == 2 else torch.cat(tensors)
