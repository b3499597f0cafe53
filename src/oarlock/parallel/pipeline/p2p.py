"""Messages between stages. Each says its own shapes, so that any micro-batch may differ."""

import collections
import itertools
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from oarlock import wire
from oarlock.distributed.mesh import Mesh
from oarlock.rank_waits import waits_for_ranks

_HEADER_BYTES = 1024


class _Form(NamedTuple):
    shape: list[int]
    dtype: torch.dtype
    is_on_host: bool
    requires_grad: bool


class StageMessage(NamedTuple):
    """Any object, with the tensors taken out of it, however deep they were."""

    structure: bytes
    tensors: list[Tensor]

    @classmethod
    def pack(cls, value: Any) -> "StageMessage":
        tensors: list[Tensor] = []
        return cls(wire.to_bytes(value, "A stage's output", tensors), tensors)

    def tensors_requiring_grad(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor.requires_grad]

    def unpack(self) -> Any:
        """With copies of leaves, because a leaf cannot be changed in place."""
        copies = [tensor.clone() if tensor.requires_grad else tensor for tensor in self.tensors]
        return wire.from_bytes(self.structure, copies)


class P2PChannel:
    """A send never waits. Each direction has a group of its own, so that none can block another."""

    def __init__(self, mesh: Mesh, owners: list[int]) -> None:
        self._rank = mesh.coordinates["pipeline"]
        self._device = mesh.device
        self._owners = owners
        pipelines = mesh.layout.groups(("pipeline",))
        self._ranks = next(ranks for ranks in pipelines if mesh.rank in ranks)
        neighbours = {pair for pair in itertools.pairwise(owners) if pair[0] != pair[1]}
        self._groups = {
            (a, b): mesh.new_group_among([[ranks[a], ranks[b]] for ranks in pipelines])
            for a, b in sorted(neighbours | {pair[::-1] for pair in neighbours})
        }
        self._arriving: dict[Any, tuple[StageMessage, list[Any]]] = {}
        self._sent: collections.Counter[int] = collections.Counter()
        self._received: collections.Counter[int] = collections.Counter()
        self._under_way: dict[int, collections.deque[tuple[int, list[Any]]]] = {}

    def send(self, stage: int, label: Any, message: StageMessage) -> None:
        peer = self._owners[stage]
        tensors = message.tensors
        if peer == self._rank:
            leaves = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors]
            self._arriving[stage, label] = StageMessage(message.structure, leaves), []
            return
        forms = [[list(t.shape), t.dtype, t.is_cpu, t.requires_grad] for t in tensors]
        text = wire.to_bytes(
            [stage, label, self._received[peer], message.structure, forms], "A header"
        )
        header = bytearray(len(text).to_bytes(8, "little") + text).ljust(_HEADER_BYTES, b"\0")
        # The header stays on the host, so reading it is not waiting for the device.
        parts = list(torch.frombuffer(header, dtype=torch.uint8).tensor_split([_HEADER_BYTES]))
        parts += [tensor.detach().contiguous() for tensor in tensors]
        group = self._groups[self._rank, peer]
        rank = self._ranks[peer]
        works = [(dist.isend(part, rank, group), part) for part in parts if part.numel()]
        self._sent[peer] += 1
        self._under_way.setdefault(peer, collections.deque()).append((self._sent[peer], works))

    def start_receive(self, stage: int, source: int, label: Any) -> None:
        """Waits until the message has been sent, and lets its tensors start on their way."""
        while (stage, label) not in self._arriving:
            self._read(self._owners[source])

    @waits_for_ranks
    def receive(self, stage: int, source: int, label: Any) -> StageMessage:
        """Its tensors are leaves, which need gradients where those that were sent did."""
        self.start_receive(stage, source, label)
        message, works = self._arriving.pop((stage, label))
        for work in works:
            work.wait()
        return message

    def _read(self, peer: int) -> None:
        rank = self._ranks[peer]
        group = self._groups[peer, self._rank]
        works = []

        def text(length: int) -> bytes:
            room = torch.empty(length, dtype=torch.uint8, device="cpu")
            dist.recv(room, rank, group)
            return room.numpy().tobytes()

        def filled(form: _Form) -> Tensor:
            device = "cpu" if form.is_on_host else self._device
            empty = torch.empty(form.shape, dtype=form.dtype, device=device)
            if empty.numel():
                works.append(dist.irecv(empty, rank, group))
            return empty.detach().requires_grad_(form.requires_grad)

        header = text(_HEADER_BYTES)
        if (rest := 8 + int.from_bytes(header[:8], "little") - _HEADER_BYTES) > 0:
            header += text(rest)
        stage, label, acknowledged, shell, forms = wire.from_bytes(header[8:])
        self._arriving[stage, label] = (
            StageMessage(shell, [filled(_Form(*form)) for form in forms]),
            works,
        )
        self._received[peer] += 1
        self._release(peer, acknowledged)

    @waits_for_ranks
    def _release(self, peer: int, count: int) -> None:
        """Lets go of the tensors in the first `count` messages to the peer."""
        under_way = self._under_way.get(peer)
        while under_way and under_way[0][0] <= count:
            for work, _ in under_way.popleft()[1]:
                work.wait()

    def flush(self) -> None:
        for peer, count in self._sent.items():
            self._release(peer, count)
