"""Collectives on Python values. PyTorch's own would have each rank unpickle what others send."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from oarlock import wire

Value = TypeVar("Value")

_NAME = "What the ranks exchange"
# Most values fit in here with their length, and so take one collective.
_FIRST_BYTES = 512


def _as_tensor(content: bytes, length: int, group: dist.ProcessGroup | None) -> Tensor:
    """A job's default group may be the user's own, with no backend for the host."""
    padded = torch.frombuffer(bytearray(content).ljust(length, b"\0"), dtype=torch.uint8)
    if "cpu:" in dist.get_backend_config(group):
        return padded
    return padded.to(torch.accelerator.current_accelerator())


def _framed(value: Any, name: str = _NAME) -> bytes:
    content = wire.to_bytes(value, name)
    return (len(content) + wire.LENGTH_BYTES).to_bytes(wire.LENGTH_BYTES, "little") + content


def _length_in(frame: Tensor) -> int:
    return int.from_bytes(frame[: wire.LENGTH_BYTES].cpu().numpy(), "little")


def _opened(frame: Tensor) -> Any:
    return wire.from_bytes(frame.cpu().numpy().data[wire.LENGTH_BYTES : _length_in(frame)])


def _longest(contents: Sequence[bytes], group: dist.ProcessGroup | None) -> int:
    longest = torch.tensor(max(map(len, contents), default=0), device="cpu")
    dist.all_reduce(longest, dist.ReduceOp.MAX, group)
    return int(longest)


def all_gather_object(
    value: Value, group: dist.ProcessGroup | None, name: str = _NAME
) -> list[Value]:
    content = _framed(value, name)

    def gathered(length: int) -> list[Tensor]:
        mine = _as_tensor(content[:length], length, group)
        frames = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
        dist.all_gather(frames, mine, group)
        return frames

    frames = gathered(_FIRST_BYTES)
    if (longest := max(map(_length_in, frames))) > _FIRST_BYTES:
        frames = gathered(longest)
    return list(map(_opened, frames))


def broadcast_object(
    value: Value, group: dist.ProcessGroup | None, source: int = 0, name: str = _NAME
) -> Value:
    """`source` is a rank within the group."""
    is_source = dist.get_rank(group) == source
    content = _framed(value, name) if is_source else b""
    frame = _as_tensor(content[:_FIRST_BYTES], _FIRST_BYTES, group)
    dist.broadcast(frame, group=group, group_src=source)
    if (length := _length_in(frame)) > _FIRST_BYTES:
        frame = _as_tensor(content, length, group)
        dist.broadcast(frame, group=group, group_src=source)
    return value if is_source else _opened(frame)


def gather_object(value: Value, group: dist.ProcessGroup | None) -> list[Value]:
    """Returns every rank's value on the first rank, and nothing on the others."""
    content = _framed(value)
    mine = _as_tensor(content, _longest([content], group), group)
    count = dist.get_world_size(group) if dist.get_rank(group) == 0 else 0
    frames = [torch.empty_like(mine) for _ in range(count)]
    dist.gather(mine, frames or None, group=group, group_dst=0)
    return list(map(_opened, frames))


def scatter_object(values: Sequence[Value], group: dist.ProcessGroup | None) -> Value:
    """Returns this rank's, of the values that the first rank has."""
    contents = list(map(_framed, values)) if dist.get_rank(group) == 0 else []
    length = _longest(contents, group)
    mine = _as_tensor(b"", length, group)
    frames = [_as_tensor(content, length, group) for content in contents]
    dist.scatter(mine, frames or None, group=group, group_src=0)
    return _opened(mine)
