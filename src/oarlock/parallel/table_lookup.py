"""One table's rows on this rank: lookups from all ranks, and the gradients that come back."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from oarlock import compat
from oarlock.distributed.collectives import GroupInfo, all_to_all
from oarlock.errors import InputError, OarlockError
from oarlock.nn.table import Table


class _Lookup(NamedTuple):
    rows: Tensor
    """A leaf. Its gradient is sent when the step ends, so the backward pass waits for no rank."""
    served: Tensor
    """The rows of this rank's part that the lookup read, for whichever rank."""
    sizes: tuple[list[int], list[int]] | None = None


class LookupRouter:
    """Tells each rank how much to expect, and checks that all are at the same point."""

    def __init__(self, team: GroupInfo, device: torch.device) -> None:
        self.team = team
        self.device = device
        self._events = ["the end of the pass"]
        self.announce: Callable[[str], None] = lambda event: None
        """Hears of each lookup first, in case another rank is waiting for a block's weights."""

    def register(self, event: str) -> int:
        self._events.append(event)
        return len(self._events) - 1

    def sizes(self, sent: Tensor, event: int) -> tuple[list[int], list[int]]:
        header = torch.stack([sent, torch.full_like(sent, event)], 1)
        ones = [1] * self.team.size
        theirs = all_to_all(header, ones, ones, self.team)
        mine, received, events = torch.cat([sent[None], theirs.T]).tolist()
        if (other := next((n for n in events if n != event), None)) is not None:
            raise OarlockError(
                f"One rank reached {self._events[event]} while another reached "
                f"{self._events[other]}. All ranks must look up sharded tables in the same order, "
                "if need be with no ids. A table with replicate=true is free of that."
            )
        return mine, received

    def end_pass(self) -> None:
        self.sizes(torch.zeros(self.team.size, dtype=torch.long, device=self.device), 0)


class TableShard:
    def __init__(
        self, path: str, table: Table, router: LookupRouter, is_sharded: bool, dtype: torch.dtype
    ) -> None:
        self.path = path
        self.table = table
        self.is_sharded = is_sharded
        self._router = router
        self._team = router.team
        self._dtype = dtype
        self._event = router.register(f"the table {path}")
        self.copies = 1 if is_sharded else self._team.size
        self.mine = self._team.shard_range(table.rows) if is_sharded else range(table.rows)
        self._lookups: list[_Lookup] | None = None
        self.touched: Tensor | None = None
        """After a step, the rows of this rank's part that it used, each once."""
        self.gradient: Tensor | None = None
        """Theirs."""

    @property
    def local(self) -> Tensor:
        return compat.local_tensor(self.table.weight).detach()

    def fetch(self, ids: Tensor) -> tuple[Tensor, Tensor | None]:
        places = sizes = None
        if self.is_sharded:
            self._router.announce(f"the table {self.path}")
            unique, places = ids.unique(return_inverse=True)
            most = len(GroupInfo(self._team.size).shard_range(self.table.rows))
            bounds = torch.arange(self._team.size + 1, device=ids.device) * most
            sent = torch.searchsorted(unique, bounds.clamp(max=self.table.rows)).diff()
            sizes = self._router.sizes(sent, self._event)
            if sum(sizes[0]) != len(unique):
                raise self._out_of_range(ids)
            served = (all_to_all(unique, *sizes, self._team) - self.mine.start).to(
                self.local.device
            )
            rows = self.local.index_select(0, served).to(ids.device)
            rows = all_to_all(rows, sizes[1], sizes[0], self._team)
        else:
            served = ids.to(self.local.device, copy=True)
            # A GPU's kernel would assert, after which the process could not use the GPU again.
            if not served.is_cpu and self._are_stray(served).any():
                raise self._out_of_range(ids)
            try:
                rows = self.local.index_select(0, served).to(ids.device)
            except IndexError:
                raise self._out_of_range(ids) from None
        rows = rows.to(self._dtype)
        if self._lookups is not None and torch.is_grad_enabled():
            rows.requires_grad_()
            note = self._lookups.append
            if not compat.is_in_backward():
                note(_Lookup(rows, served, sizes))
            else:  # A rerun gets the gradient only under reentrant checkpointing.
                rows.register_post_accumulate_grad_hook(lambda x: note(_Lookup(x, served, sizes)))
        return rows, places

    def _are_stray(self, ids: Tensor) -> Tensor:
        return (ids < 0) | (ids >= self.table.rows)

    def _out_of_range(self, ids: Tensor) -> InputError:
        stray = ids[self._are_stray(ids)][0].item()
        return InputError(
            f"The table {self.path} has {self.table.rows:,} rows, but got id {stray}."
        )

    def begin_step(self) -> None:
        self._lookups = [] if self.table.weight.requires_grad else None
        self.touched = self.gradient = None

    def finish_step(self) -> None:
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
        ids = [torch.empty(0, dtype=torch.long, device=device)]
        gradients = [torch.empty(0, self.table.width, dtype=self._dtype, device=device)]
        while lookups:
            rows, served, sizes = lookups.pop()
            gradient = torch.zeros_like(rows) if rows.grad is None else rows.grad
            ids.append(served)
            gradients.append(
                (all_to_all(gradient, *sizes, self._team) if sizes else gradient).to(device)
            )
        self._sum(_joined(ids), _joined(gradients))
        if self.copies > 1:
            self._sum_over_copies()

    def _sum(self, ids: Tensor, gradients: Tensor) -> None:
        """By sorting, so that the order of the terms is the same on any device and any rank."""
        ordered, order = ids.sort(stable=True)
        self.touched, counts = ordered.unique_consecutive(return_counts=True)
        self.gradient = F.embedding_bag(order, gradients, counts.cumsum(0) - counts, mode="sum")

    def _sum_over_copies(self) -> None:
        assert self.touched is not None and self.gradient is not None
        mine = [part.to(self._router.device) for part in (self.touched, self.gradient)]
        sizes = self._router.sizes(mine[0].new_full((self.copies,), len(mine[0])), self._event)
        parts = (all_to_all(torch.cat([part] * self.copies), *sizes, self._team) for part in mine)
        self._sum(*(part.to(self.local.device) for part in parts))

    def dense_gradient(self) -> Tensor | None:
        """Of this rank's part. Only to look at: no step makes it."""
        if self.touched is None or self.gradient is None:
            return None
        zeros = torch.zeros_like(self.local, dtype=self.gradient.dtype)
        return zeros.index_copy_(0, self.touched, self.gradient)


def _joined(parts: list[Tensor]) -> Tensor:
    """The first is empty."""
    return parts[1] if len(parts) == 2 else torch.cat(parts)
