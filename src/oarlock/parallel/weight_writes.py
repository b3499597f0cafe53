"""Keeps what a forward pass or a task writes to a sharded weight, such as `w.data.clamp_(-1, 1)`.

Such a write changes FSDP's gathered copy, which is about to be freed. `WriteTracker` notices it
without reading the device, and `WriteBack` then copies this rank's rows into the shard.
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from oarlock import compat
from oarlock.compat.fsdp import collect_aliases, data_of
from oarlock.distributed.collectives import GroupInfo
from oarlock.distributed.mesh import Mesh
from oarlock.errors import InputError, OarlockError
from oarlock.parallel.lockstep import LockstepCheck
from oarlock.patching import Patches, patch


def watch_data_attribute() -> Patches:
    """Returns a context in which a `WriteTracker` also sees the writes made through `.data`.

    Each use of `.data` makes an alias with a version counter of its own, so these are collected.
    """

    return patch(nn.Parameter, data=property(data_of, Tensor.data.__set__))  # type: ignore[attr-defined]


def _plain_data(tensor: Tensor) -> Tensor:
    return Tensor.data.__get__(tensor)  # type: ignore[attr-defined]


def _version_of(weight: Tensor) -> int:
    """Also counts the writes to the local tensor of a weight that another axis splits."""
    return compat.version_of(weight) + compat.version_of(compat.local_tensor(weight))


class WriteTracker:
    """Tells whether a gathered weight has been written to since the last `reset`."""

    def __init__(self, weight: nn.Parameter) -> None:
        self._weight = weight
        self._version = _version_of(weight)
        self._aliases: list[Tensor] = []
        collect_aliases(compat.local_tensor(weight), self._aliases)
        # FSDP gathers into this memory, even after `weight.data = other` has moved the weight away.
        self._home = _plain_data(weight) if type(weight) is nn.Parameter else None

    def is_written(self) -> bool:
        """Returns whether an operator has written to the weight, even if it changed no value."""
        if _version_of(self._weight) != self._version or self._has_moved():
            return True
        return any(map(compat.version_of, self._aliases))

    def _has_moved(self) -> bool:
        return self._home is not None and self._weight.data_ptr() != self._home.data_ptr()

    def reset(self) -> None:
        """Forgets all writes, and moves the weight back to FSDP's memory."""
        if self._home is not None and self._has_moved():
            self._weight.data = self._home
        self._version = _version_of(self._weight)
        self._aliases.clear()

    def store(self, values: Tensor) -> None:
        """Gives the weight its final values, in a way that autograd does not take for a change."""
        self.reset()
        _plain_data(compat.local_tensor(self._weight)).copy_(values)


class WriteBack:
    """Copies written weights into their shards.

    Args:
        lockstep: The check among the ranks that gather the weights. If it is None, the ranks do not
            compare their writes, and each keeps what it wrote to its own rows.
    """

    def __init__(self, mesh: Mesh, axes: list[str], lockstep: LockstepCheck | None) -> None:
        self._lockstep = lockstep
        self._shard_group = mesh.group_info(axes[-1])
        compared = [axis for axis in axes if getattr(mesh.layout, axis) > 1] if lockstep else []
        self._groups = [mesh.device_mesh(axis).get_group() for axis in compared]

    @torch.no_grad()
    def __call__(self, name: str, whole: Tensor, shard: Tensor, holders: list[nn.Module]) -> Tensor:
        """Updates the shard, and returns the values of the whole weight that all ranks agree on."""
        values = compat.local_tensor(whole).detach()
        if self._groups:
            values = self._agree(name, values, holders)
        rows = _own_rows(values, self._shard_group)
        local = compat.local_tensor(shard)
        rows = rows.to(local.device)
        # A weight that was gathered in 16 bits keeps its precision where it has not changed.
        local.copy_(torch.where(rows == local.to(rows.dtype), local, rows.to(local.dtype)))
        if not values.is_cpu:  # FSDP reads the shard from another stream.
            torch.get_device_module(values.device).current_stream().synchronize()
        return values

    def _agree(self, name: str, values: Tensor, holders: list[nn.Module]) -> Tensor:
        """Returns what one process would have written, or raises if that cannot be known."""
        assert self._lockstep is not None
        try:
            self._lockstep.check(f"a write to {name}")
        except OarlockError:
            raise _different_writes_error(name) from None
        numbers = values if values.is_floating_point() else values.long()
        extremes = torch.stack([numbers, -numbers])
        for group in self._groups:
            dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
        highest = extremes[0]
        lowest = -extremes[1]
        if len(holders) == 1 and getattr(holders[0], "max_norm", None) is not None:
            # Each rank has shrunk the rows that it looked up, and no other layer reads them.
            return torch.where(highest.abs() < lowest.abs(), highest, lowest)
        rounding = 16 * torch.finfo(values.dtype).eps if values.is_floating_point() else 0
        if (highest - lowest > rounding * highest.abs().max()).any():
            raise _different_writes_error(name)
        return highest.to(values.dtype)


def _own_rows(whole: Tensor, group: GroupInfo) -> Tensor:
    rows = group.shard_range(len(whole))
    return whole[rows.start : rows.stop]


def _different_writes_error(name: str) -> InputError:
    return InputError(
        f"mesh.shard: the forward pass writes to the parameter {name}, and what it writes depends "
        "on a rank's samples, so the result would depend on the layout. Make that update in the "
        "training loop, or let each rank keep the rows that it wrote to its own shard, by adding:\n"
        "layout_independent: false"
    )
