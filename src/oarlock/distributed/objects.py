"""Collectives on Python values, which take the place of PyTorch's `all_gather_object` and the like.

PyTorch's functions make each rank unpickle what the others send, which can run any code. The
functions here encode values with `oarlock.wire` instead. A value travels as a frame: a tensor of
bytes that holds its own length, the encoded value, and padding.

Where a function takes `name`, that is what the error message calls a value that cannot be encoded.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from oarlock import wire
from oarlock.rank_waits import waits_for_ranks

Value = TypeVar("Value")

_DEFAULT_NAME = "What the ranks exchange"
# Most values fit in a frame of this size, and so take one collective. Larger ones take a second.
_FIRST_FRAME_BYTES = 512


def all_gather_object(
    value: Value, group: dist.ProcessGroup | None, name: str = _DEFAULT_NAME
) -> list[Value]:
    """Returns every rank's value, on every rank."""
    if _is_fake(group):
        return [value] * dist.get_world_size(group)
    content = _encode(value, name)

    def gather_frames(length: int) -> list[Tensor]:
        own_frame = _make_frame(content[:length], length, group)
        frames = [torch.empty_like(own_frame) for _ in range(dist.get_world_size(group))]
        dist.all_gather(frames, own_frame, group)
        return frames

    frames = gather_frames(_FIRST_FRAME_BYTES)
    longest = max(map(_content_length, frames))
    if longest > _FIRST_FRAME_BYTES:
        frames = gather_frames(longest)
    return list(map(_decode, frames))


@waits_for_ranks
def equal_on_all_ranks(numbers: list[int], group: dist.ProcessGroup) -> list[bool]:
    """Returns, for each position in the list, whether all ranks have the same number there.

    The ranks find the maximum and the minimum in log2(ranks) exchanges. Gloo's all-reduce would go
    twice round a ring of all the ranks.
    """
    rank = group.rank()
    size = group.size()
    extremes = torch.tensor([numbers, [-number for number in numbers]], device="cpu")
    for power in range((size - 1).bit_length()):
        received = extremes.clone()
        sending = dist.isend(extremes, group=group, group_dst=(rank + 2**power) % size)
        dist.recv(received, group=group, group_src=(rank - 2**power) % size)
        assert sending is not None
        sending.wait()
        extremes = torch.maximum(extremes, received)
    return (extremes[0] == -extremes[1]).tolist()


def broadcast_object(
    value: Value, group: dist.ProcessGroup | None, source: int = 0, name: str = _DEFAULT_NAME
) -> Value:
    """Returns the value of `source`, which is a rank within the group, on every rank."""
    if _is_fake(group):
        return value
    is_source = dist.get_rank(group) == source
    content = _encode(value, name) if is_source else b""
    frame = _make_frame(content[:_FIRST_FRAME_BYTES], _FIRST_FRAME_BYTES, group)
    dist.broadcast(frame, group=group, group_src=source)
    length = _content_length(frame)
    if length > _FIRST_FRAME_BYTES:
        frame = _make_frame(content, length, group)
        dist.broadcast(frame, group=group, group_src=source)
    return value if is_source else _decode(frame)


def gather_object(value: Value, group: dist.ProcessGroup | None) -> list[Value]:
    """Returns every rank's value on rank 0 of the group, and an empty list on the other ranks."""
    content = _encode(value)
    own_frame = _make_frame(content, _max_length([content], group), group)
    count = dist.get_world_size(group) if dist.get_rank(group) == 0 else 0
    frames = [torch.empty_like(own_frame) for _ in range(count)]
    dist.gather(own_frame, frames or None, group=group, group_dst=0)
    return list(map(_decode, frames))


def scatter_object(values: Sequence[Value], group: dist.ProcessGroup | None) -> Value:
    """Returns this rank's item of `values`. Only the `values` of the group's rank 0 are used."""
    contents = list(map(_encode, values)) if dist.get_rank(group) == 0 else []
    length = _max_length(contents, group)
    own_frame = _make_frame(b"", length, group)
    frames = [_make_frame(content, length, group) for content in contents]
    dist.scatter(own_frame, frames or None, group=group, group_src=0)
    return _decode(own_frame)


def _is_fake(group: dist.ProcessGroup | None) -> bool:
    """Returns whether the group has PyTorch's fake backend, which sends nothing.

    The planner builds a run on such groups. The other ranks do not exist there, and are taken to
    have the same value as this one.
    """
    return dist.get_backend(group) == "fake"


def _encode(value: object, name: str = _DEFAULT_NAME) -> bytes:
    """Returns a header and the value's bytes. The header gives the length of the two together."""
    content = wire.to_bytes(value, name)
    return (len(content) + wire.LENGTH_BYTES).to_bytes(wire.LENGTH_BYTES, "little") + content


def _make_frame(content: bytes, length: int, group: dist.ProcessGroup | None) -> Tensor:
    """Pads the bytes to `length`, as a tensor on a device that the group can send from."""
    frame = torch.frombuffer(bytearray(content).ljust(length, b"\0"), dtype=torch.uint8)
    if "cpu:" in dist.get_backend_config(group):
        return frame
    # A job's default group may be the user's own, with no backend for the CPU.
    return frame.to(torch.accelerator.current_accelerator())


def _content_length(frame: Tensor) -> int:
    """Returns the length in the frame's header.

    A length that exceeds the frame's size means that the frame holds only the start of the value.
    """
    return int.from_bytes(frame[: wire.LENGTH_BYTES].cpu().numpy(), "little")


def _decode(frame: Tensor) -> Any:
    return wire.from_bytes(frame.cpu().numpy().data[wire.LENGTH_BYTES : _content_length(frame)])


def _max_length(contents: Sequence[bytes], group: dist.ProcessGroup | None) -> int:
    """Returns the length of the longest of the contents on any rank."""
    longest = torch.tensor(max(map(len, contents), default=0), device="cpu")
    dist.all_reduce(longest, dist.ReduceOp.MAX, group)
    return int(longest)
