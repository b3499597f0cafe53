"""Lets the data ranks trade the samples that they have read, so that each sample is read once."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from oarlock import wire
from oarlock.data.lengths import LengthRule, length_of
from oarlock.data.regrouping import Positions
from oarlock.distributed import objects
from oarlock.errors import InputError
from oarlock.rank_waits import waits_for_ranks


def encode_sample(sample: Any) -> bytes:
    """Returns a sample as it travels, or nothing if it cannot."""
    try:
        return wire.to_bytes(sample, "sample")
    except InputError:
        return b""


@dataclass
class Share:
    """The samples that one rank has read of a batch, which are consecutive.

    Attributes:
        batch: The positions of the whole batch.
        own: The positions of these samples.
        lengths: Each sample's length.
        contents: Each sample, as `encode_sample` gives it.
    """

    batch: range
    own: range
    lengths: tuple[int, ...]
    contents: tuple[bytes, ...]

    @classmethod
    def of(cls, batch: range, own: range, samples: Sequence[Any], rule: LengthRule) -> "Share":
        """Measures and encodes the samples at the positions `own`."""
        lengths = tuple(length_of(sample, rule) for sample in samples)
        return cls(batch, own, lengths, tuple(map(encode_sample, samples)))


class SampleExchange:
    """The trade of one batch. All ranks of a gloo group make it, and call `trade`, together.

    Attributes:
        lengths: The length of each sample of the batch.
    """

    def __init__(self, share: Share, group: dist.ProcessGroup) -> None:
        self._share = share
        self._group = group
        own = (share.lengths, tuple(map(len, share.contents)))
        by_rank = objects.all_gather_object(own, group)
        self.lengths = [length for lengths, _ in by_rank for length in lengths]
        sizes = (size for _, sizes in by_rank for size in sizes)
        self._sizes = dict(zip(share.batch, sizes, strict=True))
        readers = (rank for rank, (lengths, _) in enumerate(by_rank) for _ in lengths)
        self._readers = dict(zip(share.batch, readers, strict=True))

    @waits_for_ranks
    def trade(self, by_rank: list[list[Positions]]) -> dict[int, Any]:
        """Returns the samples of this rank's passes by position, except any that cannot travel."""
        share = self._share
        contents = dict(zip(share.own, share.contents, strict=True))
        wanted = [sorted(itertools.chain(*passes)) for passes in by_rank]
        outgoing = [b"".join(contents.get(each, b"") for each in theirs) for theirs in wanted]
        own = wanted[self._group.rank()]
        incoming = [0] * len(by_rank)
        for position in own:
            incoming[self._readers[position]] += self._sizes[position]
        sent = torch.frombuffer(bytearray(b"".join([*outgoing, b"\0"])), dtype=torch.uint8)[:-1]
        received = torch.empty(sum(incoming), dtype=torch.uint8, device="cpu")
        dist.all_to_all_single(received, sent, incoming, list(map(len, outgoing)), self._group)
        pieces = received.split([self._sizes[position] for position in own])
        return {
            position: wire.from_bytes(piece.numpy().data)
            for position, piece in zip(own, pieces, strict=True)
            if len(piece)
        }
