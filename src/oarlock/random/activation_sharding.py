"""Which part of the whole activations this rank has, at the point that the model has reached."""

from collections.abc import Sequence

import torch
from torch import Tensor


def zigzag_positions(length: int, rank: int, size: int, device: torch.device) -> Tensor:
    """The positions of a rank's `length` tokens: an early run and a late one, for an even load."""
    half = torch.arange(length // 2, device=device)
    return torch.cat([half + rank * (length // 2), half + (2 * size - 1 - rank) * (length // 2)])


class ActivationSharding:
    def __init__(self, tensor: tuple[int, int] = (0, 1), context: tuple[int, int] = (0, 1)) -> None:
        self.tensor_rank, self.tensor_size = tensor
        self.context_rank, self.context_size = context
        self.reset(splits_sequences=False)

    def reset(self, splits_sequences: bool) -> None:
        self.splits_sequences = splits_sequences
        """Only in training and validation. A call of the model from elsewhere has whole ones."""
        self.column_output_ndim = 0
        """From a `columns` module to the next `rows` one, the rank of the former's output."""
        self.in_sequence_parallel_block = False
        """Whether tensor ranks each have a part of the sequence, outside such stretches."""
        self.is_sequence_gathered = False
        """Whether the sequence has been gathered ahead of the next stretch."""
        self.dropout_assumed_unsplit = False
        """Whether dropout has taken a tensor for whole since the last `columns` module."""
        self.local_query_length = 0
        self.last_gather: tuple[Tensor, int, Tensor] | None = None

    @property
    def split(self) -> tuple[int, bool, bool]:
        return self.column_output_ndim, self.in_sequence_parallel_block, self.is_sequence_gathered

    def return_to(self, split: tuple[int, bool, bool]) -> None:
        """For recomputation, which has to start where the first run did."""
        self.column_output_ndim, self.in_sequence_parallel_block, self.is_sequence_gathered = split
        self.last_gather = None
        self.dropout_assumed_unsplit = False

    def positions(self, length: int, device: torch.device) -> Tensor:
        if self.splits_sequences and self.context_size > 1:
            return zigzag_positions(length, self.context_rank, self.context_size, device)
        return torch.arange(length, device=device)

    def coordinates(self, shape: Sequence[int], device: torch.device) -> dict[int, Tensor]:
        """For each split dimension of one sample's tensor, where this rank's part lies."""
        found: dict[int, Tensor] = {}
        # Attention's own tensors have the heads, not the features, split.
        has_heads = self.column_output_ndim and len(shape) >= max(self.column_output_ndim, 3)
        if self.tensor_size > 1 and not self.column_output_ndim:
            self.dropout_assumed_unsplit = True
        if (
            len(shape) > 2
            and self.context_size > 1
            and shape[0] != shape[1] == self.local_query_length
        ):
            found[1] = self.positions(shape[1], device)  # The heads come first.
        elif len(shape) > 1 and not has_heads:
            if (
                self.in_sequence_parallel_block
                and not self.column_output_ndim
                and not self.is_sequence_gathered
            ):
                whole = self.positions(shape[0] * self.tensor_size, device)
                found[0] = whole.chunk(self.tensor_size)[self.tensor_rank]
            elif self.splits_sequences and self.context_size > 1:
                found[0] = self.positions(shape[0], device)
        if self.column_output_ndim and shape:
            dim = 0 if has_heads else len(shape) - 1
            found[dim] = torch.arange(shape[dim], device=device) + self.tensor_rank * shape[dim]
        return found
