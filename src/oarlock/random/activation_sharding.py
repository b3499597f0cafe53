"""Tracks which part of the full activations this rank holds, as the forward pass proceeds.

Tensor parallelism splits features or heads, and sequence and context parallelism split tokens. The
split layers in `oarlock.parallel` record here where the forward pass is. Dropout reads that to find
the coordinates of its input in the full tensor, and `nn.Attention` and `nn.Positions` read it to
find their tokens' positions.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

ShardingState = tuple[int, bool, bool]
"""The values that say where the forward pass is. See `ActivationSharding.state`."""


def zigzag_positions(length: int, rank: int, size: int, device: torch.device) -> Tensor:
    """Returns the positions of a context rank's `length` tokens in the full sequence.

    The sequence is cut into `2 * size` chunks, and each rank takes an early and a late one, which
    evens out the work of causal attention. With 2 ranks, rank 0 has chunks 0 and 3.
    """
    chunk_length = length // 2
    offsets = torch.arange(chunk_length, device=device)
    late_chunk = 2 * size - 1 - rank
    return torch.cat([offsets + rank * chunk_length, offsets + late_chunk * chunk_length])


class ActivationSharding:
    """Says how the activations are split at the point that the forward pass has reached.

    A tensor-parallel *region*, which `parallel.tensor_parallel` calls a stretch, runs from a
    column-parallel layer to the next row-parallel layer. Within it, each tensor rank holds a part
    of the features or heads.

    Args:
        tensor: This rank's index on the tensor axis, and the size of that axis.
        context: The same for the context axis.

    Attributes:
        splits_sequences: Whether sequences are split in this pass. They are split in training and
            validation, but not when other code, such as the user's loop, calls the model.
        column_output_ndim: Within a tensor-parallel region, the number of dimensions of the
            column-parallel layer's output. It is 0 outside such a region.
        in_sequence_parallel_block: Whether a block is running under sequence parallelism. Each
            tensor rank then holds a part of the sequence, except within a region.
        is_sequence_gathered: Whether, in such a block, the whole sequence has already been gathered
            for the next region, as it is at the input of a module in the plan's `joined_at`.
        dropout_assumed_unsplit: Whether dropout has run outside a region since the last
            column-parallel layer, and so has assumed that its input had all the features. A
            row-parallel layer raises if its own input then turns out to be split.
        local_query_length: The number of queries that `nn.Attention` last had on this context rank.
        last_gather: The last tensor whose sequence was gathered, its version and the result. It
            lets the layers for queries, keys and values share one all-gather.
    """

    def __init__(self, tensor: tuple[int, int] = (0, 1), context: tuple[int, int] = (0, 1)) -> None:
        self.tensor_rank, self.tensor_size = tensor
        self.context_rank, self.context_size = context
        self.reset(splits_sequences=False)

    def reset(self, splits_sequences: bool) -> None:
        """Returns to the state at the start of a forward pass."""
        self.splits_sequences = splits_sequences
        self.column_output_ndim = 0
        self.in_sequence_parallel_block = False
        self.is_sequence_gathered = False
        self.dropout_assumed_unsplit = False
        self.local_query_length = 0
        self.last_gather: tuple[Tensor, int, Tensor] | None = None

    @property
    def state(self) -> ShardingState:
        """The point that the forward pass has reached, in the form that `restore` takes."""
        return self.column_output_ndim, self.in_sequence_parallel_block, self.is_sequence_gathered

    def restore(self, state: ShardingState) -> None:
        """Goes back to an earlier `state`, so that recomputation starts where the first run did."""
        self.column_output_ndim, self.in_sequence_parallel_block, self.is_sequence_gathered = state
        self.last_gather = None
        self.dropout_assumed_unsplit = False

    def positions(self, length: int, device: torch.device) -> Tensor:
        """Returns the positions of this context rank's `length` tokens in the full sequence."""
        if self.splits_sequences and self.context_size > 1:
            return zigzag_positions(length, self.context_rank, self.context_size, device)
        return torch.arange(length, device=device)

    def token_indices(self, length: int, parts: int, device: torch.device) -> Tensor:
        """Returns the positions of this rank's `length` tokens, which are one of `parts` parts."""
        if parts == self.context_size:
            return self.positions(length, device)
        positions = self.positions(length * self.tensor_size, device)
        return positions.chunk(self.tensor_size)[self.tensor_rank]

    def coordinates(
        self, shape: Sequence[int], device: torch.device, infers_tokens: bool = True
    ) -> dict[int, Tensor]:
        """Returns, for each split dimension of a tensor, this rank's indices in the full tensor.

        Which dimensions are split is inferred from the shape and from the state.

        Args:
            shape: The shape of one sample's local tensor, without the batch dimension.
            device: The device for the indices.
            infers_tokens: If it is false, only features and heads are covered.
        """
        in_region = self.column_output_ndim > 0
        if self.tensor_size > 1 and not in_region:
            self.dropout_assumed_unsplit = True
        # Within a region, a tensor with more dimensions than the column-parallel layer's output is
        # taken to be attention's, in which the heads come first and are split.
        has_split_heads = in_region and len(shape) >= max(self.column_output_ndim, 3)
        has_tokens_after_heads = (
            len(shape) > 2
            and self.context_size > 1
            and shape[0] != shape[1]
            and shape[1] == self.local_query_length
        )

        indices: dict[int, Tensor] = {}
        if infers_tokens and has_tokens_after_heads:
            indices[1] = self.positions(shape[1], device)
        elif infers_tokens and len(shape) > 1 and not has_split_heads:  # The tokens come first.
            if self.in_sequence_parallel_block and not in_region and not self.is_sequence_gathered:
                parts = self.context_size * self.tensor_size
                indices[0] = self.token_indices(shape[0], parts, device)
            elif self.splits_sequences and self.context_size > 1:
                indices[0] = self.positions(shape[0], device)
        if in_region and shape:
            dim = 0 if has_split_heads else len(shape) - 1
            indices[dim] = torch.arange(shape[dim], device=device) + self.tensor_rank * shape[dim]
        return indices
