"""Messages between stages. Each says its own shapes, so that any micro-batch may differ."""

import collections
import itertools
import pickle
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from oarlock import compat
from oarlock.mesh import Mesh

_HEADER_BYTES = 1024


@dataclass(frozen=True)
class _Form:
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in compat.tree_leaves(value) if isinstance(leaf, Tensor)]


def _cut_off(leaf: Any) -> Any:
    return leaf.detach().requires_grad_(leaf.requires_grad) if isinstance(leaf, Tensor) else leaf


class Links:
    """A send never waits. Each direction has a group of its own, so that none can block another."""

    def __init__(self, mesh: Mesh, owners: list[int]) -> None:
        self._rank, self._device, self._owners = mesh.place["pipeline"], mesh.device, owners
        pipelines = mesh.layout.groups(("pipeline",))
        self._ranks = next(ranks for ranks in pipelines if mesh.rank in ranks)
        neighbours = {pair for pair in itertools.pairwise(owners) if pair[0] != pair[1]}
        self._groups = {
            (a, b): dist.new_subgroups_by_enumeration(
                [[ranks[a], ranks[b]] for ranks in pipelines]
            )[0]
            for a, b in sorted(neighbours | {pair[::-1] for pair in neighbours})
        }
        self._arrived: dict[Any, Any] = {}
        self._sent: collections.Counter[int] = collections.Counter()
        self._received: collections.Counter[int] = collections.Counter()
        self._under_way: dict[int, collections.deque[tuple[int, list[Any]]]] = {}

    def send(self, stage: int, label: Any, value: Any) -> None:
        peer = self._owners[stage]
        if peer == self._rank:
            self._arrived[stage, label] = compat.tree_map(_cut_off, value)
            return

        def form(leaf: Any) -> Any:
            is_tensor = isinstance(leaf, Tensor)
            return _Form(tuple(leaf.shape), leaf.dtype, leaf.requires_grad) if is_tensor else leaf

        text = pickle.dumps((stage, label, self._received[peer], compat.tree_map(form, value)))
        header = bytearray(len(text).to_bytes(8, "little") + text).ljust(_HEADER_BYTES, b"\0")
        # The header stays on the host, so reading it is not waiting for the device.
        parts = list(torch.frombuffer(header, dtype=torch.uint8).tensor_split([_HEADER_BYTES]))
        parts += [t.detach().to(self._device).contiguous() for t in tensors_in(value)]
        group, rank = self._groups[self._rank, peer], self._ranks[peer]
        works = [(dist.isend(part, rank, group), part) for part in parts if part.numel()]
        self._sent[peer] += 1
        self._under_way.setdefault(peer, collections.deque()).append((self._sent[peer], works))

    def receive(self, stage: int, source: int, label: Any) -> Any:
        """Its tensors are leaves, which need gradients where those that were sent did."""
        while (stage, label) not in self._arrived:
            self._read(self._owners[source])
        return self._arrived.pop((stage, label))

    def _read(self, peer: int) -> None:
        def take(tensor: Tensor) -> Tensor:
            if tensor.numel():
                dist.recv(tensor, self._ranks[peer], self._groups[peer, self._rank])
            return tensor

        def filled(leaf: Any) -> Any:
            if not isinstance(leaf, _Form):
                return leaf
            empty = torch.empty(leaf.shape, dtype=leaf.dtype, device=self._device)
            return take(empty).requires_grad_(leaf.requires_grad)

        header = take(torch.empty(_HEADER_BYTES, dtype=torch.uint8)).numpy().tobytes()
        rest = max(0, 8 + int.from_bytes(header[:8], "little") - _HEADER_BYTES)
        header += take(torch.empty(rest, dtype=torch.uint8)).numpy().tobytes()
        stage, label, acknowledged, forms = pickle.loads(header[8:])
        self._arrived[stage, label] = compat.tree_map(filled, forms)
        self._received[peer] += 1
        self._release(peer, acknowledged)

    def _release(self, peer: int, count: int) -> None:
        """Lets go of the tensors in the first `count` messages to the peer."""
        under_way = self._under_way.get(peer)
        while under_way and under_way[0][0] <= count:
            for work, _ in under_way.popleft()[1]:
                work.wait()

    def flush(self) -> None:
        for peer, count in self._sent.items():
            self._release(peer, count)
