"""What one rank holds of a tensor, as boxes within the plain model's whole tensor."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from oarlock import compat


class Piece(NamedTuple):
    offsets: tuple[int, ...]
    tensor: Tensor

    def within(self, whole: Tensor) -> Tensor:
        for dimension, (start, size) in enumerate(
            zip(self.offsets, self.tensor.shape, strict=True)
        ):
            whole = whole.narrow(dimension, start, size)
        return whole


@dataclass(frozen=True)
class Part:
    shape: tuple[int, ...]
    local: Tensor
    pieces: list[Piece]
    """Views of `local`. A rank may have none."""

    def copy_from(self, whole: Tensor) -> None:
        for piece in self.pieces:
            piece.tensor.copy_(piece.within(whole))


def part_of(tensor: Tensor, like: Tensor | None = None) -> Part:
    """With `like`, the tensor is laid out as that parameter is, and may be just its local part."""
    like = tensor if like is None else like
    local = compat.local(tensor).detach()
    pieces = [Piece(compat.local_offset(like), local)] if local.numel() else []
    return Part(tuple(like.shape), local, pieces)
