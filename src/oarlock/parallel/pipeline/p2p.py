"""Sends and receives activations and gradients between pipeline stages.

`P2PChannel.send` is where a stage sends. A message is a header, followed by its tensors. The header
gives the tensors' shapes and dtypes, so every micro-batch may have different ones.
"""

import collections
import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from oarlock import wire
from oarlock.distributed.mesh import Mesh
from oarlock.rank_waits import waits_for_ranks
from oarlock.split.layouts import Axis, Split
from oarlock.split.tensor import local_part, splits_of, wrap

# The receiver first reads this many bytes of a header. They start with the header's length, which
# tells the receiver whether more bytes follow.
_HEADER_BYTES = 1024
_LENGTH_BYTES = 8


class StageMessage(NamedTuple):
    """A value that travels between stages, with its tensors taken out of it.

    Attributes:
        structure: The encoded value, in which references stand for the tensors.
        tensors: The value's tensors, however deeply they were nested. Of a tensor that the tensor
            or the context axis has split, it is this rank's part.
    """

    structure: bytes
    tensors: list[Tensor]

    @classmethod
    def pack(cls, value: Any) -> "StageMessage":
        """Returns a message for a value. The message shares the value's tensors."""
        tensors: list[Tensor] = []
        structure = wire.to_bytes(value, "A stage's output", tensors)
        layouts = list(map(splits_of, tensors))
        described = [[[axis.kind, dim, owners] for axis, dim, owners in each] for each in layouts]
        parts = list(map(local_part, tensors, layouts))
        return cls(wire.to_bytes([structure, described], "A stage's output"), parts)

    def tensors_requiring_grad(self) -> list[Tensor]:
        """Returns the tensors whose gradients travel back to the sender."""
        return [tensor for tensor in self.tensors if tensor.requires_grad]

    def unpack(self, axes: Sequence[Axis] = ()) -> Any:
        """Returns the value of a message that was received.

        Tensors that need gradients are cloned. They arrive as autograd leaves, and PyTorch would
        not let the model change a leaf in place. `axes` are this stage's tensor and context axes,
        if the tensors may be split.
        """
        tensors = [tensor.clone() if tensor.requires_grad else tensor for tensor in self.tensors]
        structure, described = wire.from_bytes(self.structure)
        by_kind = {axis.kind: axis for axis in axes}
        layouts = [tuple(Split(by_kind[kind], *rest) for kind, *rest in each) for each in described]
        return wire.from_bytes(structure, list(map(wrap, tensors, layouts)))


class _TensorHeader(NamedTuple):
    """What the receiver has to know about a tensor in order to allocate it."""

    shape: list[int]
    dtype: torch.dtype
    is_on_host: bool
    requires_grad: bool


class _PendingSend(NamedTuple):
    """A message on its way to a peer. Its tensors have to stay alive until it has arrived.

    Attributes:
        number: The message's position among those sent to this peer, counted from 1.
    """

    number: int
    tensors: list[Tensor]
    works: list[dist.Work]


class P2PChannel:
    """Carries messages between the stages of this rank's pipeline.

    A send never waits. Each direction between two ranks has a process group of its own, so that
    messages going one way cannot block those going the other way. The constructor is a collective,
    which all ranks call.

    A *peer* is a rank of this pipeline, numbered by its position along the pipeline axis. A message
    is addressed to a stage, and has a label that is unique for that stage. For example, ("F", 3)
    labels the activations of micro-batch 3.

    Args:
        owners: The peer that runs each stage.
    """

    def __init__(self, mesh: Mesh, owners: list[int]) -> None:
        self._own_peer = mesh.coordinates["pipeline"]
        self._device = mesh.device
        self._owners = owners
        pipelines = mesh.layout.groups(("pipeline",))
        self._global_ranks = next(ranks for ranks in pipelines if mesh.rank in ranks)
        forward_pairs = {(a, b) for a, b in itertools.pairwise(owners) if a != b}
        backward_pairs = {(b, a) for a, b in forward_pairs}
        self._groups = {}
        for sender, receiver in sorted(forward_pairs | backward_pairs):
            members = [[ranks[sender], ranks[receiver]] for ranks in pipelines]
            self._groups[sender, receiver] = mesh.new_group_among(members)
        # By stage and label, each message whose header has been read, with its unfinished receives.
        self._inbox: dict[tuple[int, Hashable], tuple[StageMessage, list[dist.Work]]] = {}
        self._sent_counts: collections.Counter[int] = collections.Counter()
        self._received_counts: collections.Counter[int] = collections.Counter()
        self._pending_sends: dict[int, collections.deque[_PendingSend]] = {}

    def send(self, stage: int, label: Hashable, message: StageMessage) -> None:
        """Starts to send a message to a stage, and returns without waiting."""
        peer = self._owners[stage]
        if peer == self._own_peer:
            leaves = [t.detach().requires_grad_(t.requires_grad) for t in message.tensors]
            self._inbox[stage, label] = (StageMessage(message.structure, leaves), [])
            return
        parts = self._encode_header(peer, stage, label, message)
        parts += [tensor.detach().contiguous() for tensor in message.tensors]
        group = self._groups[self._own_peer, peer]
        works = []
        for part in parts:
            if part.numel():
                work = dist.isend(part, self._global_ranks[peer], group)
                assert work is not None
                works.append(work)
        self._sent_counts[peer] += 1
        pending = self._pending_sends.setdefault(peer, collections.deque())
        pending.append(_PendingSend(self._sent_counts[peer], parts, works))

    def _encode_header(
        self, peer: int, stage: int, label: Hashable, message: StageMessage
    ) -> list[Tensor]:
        """Returns a header as two tensors: its first `_HEADER_BYTES` bytes, and any further bytes.

        They stay on the host, so the receiver can read them without waiting for its device. The
        header also says how many messages this rank has received from the peer, so that the peer
        can free their tensors.
        """
        tensor_headers = [
            [list(tensor.shape), tensor.dtype, tensor.is_cpu, tensor.requires_grad]
            for tensor in message.tensors
        ]
        fields = [stage, label, self._received_counts[peer], message.structure, tensor_headers]
        encoded = wire.to_bytes(fields, "A header")
        length = len(encoded).to_bytes(_LENGTH_BYTES, "little")
        header = bytearray(length + encoded).ljust(_HEADER_BYTES, b"\0")
        return list(torch.frombuffer(header, dtype=torch.uint8).tensor_split([_HEADER_BYTES]))

    def start_receive(self, stage: int, source: int, label: Hashable) -> None:
        """Waits until stage `source` has sent a message, and starts to receive its tensors."""
        while (stage, label) not in self._inbox:
            self._read_next_header(self._owners[source])

    @waits_for_ranks
    def receive(self, stage: int, source: int, label: Hashable) -> StageMessage:
        """Waits for the message that stage `source` sent to `stage`, and returns it.

        Its tensors are leaves, which need gradients where the tensors that were sent did.
        """
        self.start_receive(stage, source, label)
        message, works = self._inbox.pop((stage, label))
        for work in works:
            work.wait()
        return message

    def _read_next_header(self, peer: int) -> None:
        """Waits for a peer's next header, and starts to receive the tensors that it describes."""
        rank = self._global_ranks[peer]
        group = self._groups[peer, self._own_peer]

        def receive_bytes(count: int) -> bytes:
            buffer = torch.empty(count, dtype=torch.uint8, device="cpu")
            dist.recv(buffer, rank, group)
            return buffer.numpy().tobytes()

        header = receive_bytes(_HEADER_BYTES)
        length = _LENGTH_BYTES + int.from_bytes(header[:_LENGTH_BYTES], "little")
        if length > _HEADER_BYTES:
            header += receive_bytes(length - _HEADER_BYTES)
        fields = wire.from_bytes(header[_LENGTH_BYTES:])
        stage, label, acknowledged, structure, tensor_headers = fields

        tensors = []
        works = []
        for described in map(_TensorHeader._make, tensor_headers):
            device = "cpu" if described.is_on_host else self._device
            tensor = torch.empty(described.shape, dtype=described.dtype, device=device)
            if tensor.numel():
                work = dist.irecv(tensor, rank, group)
                assert work is not None
                works.append(work)
            tensors.append(tensor.detach().requires_grad_(described.requires_grad))
        self._inbox[stage, label] = (StageMessage(structure, tensors), works)
        self._received_counts[peer] += 1
        self._finish_sends(peer, acknowledged)

    @waits_for_ranks
    def _finish_sends(self, peer: int, count: int) -> None:
        """Waits for the first `count` messages to a peer, and lets go of their tensors."""
        pending = self._pending_sends.get(peer)
        while pending and pending[0].number <= count:
            sent = pending.popleft()
            for work in sent.works:
                work.wait()

    def flush(self) -> None:
        """Waits for all the messages that this rank has sent."""
        for peer, count in self._sent_counts.items():
            self._finish_sends(peer, count)
