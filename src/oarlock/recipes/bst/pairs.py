"""Lists the pairs of a prefix and a suffix on which the Belief State Transformer is trained.

A window of T tokens has O(T^2) pairs, so they are never all in memory. They are made for a block of
prefixes at a time, and handed out in chunks. All of this runs on the CPU, because the host has to
know how many pairs there are, and would otherwise wait for the GPU to tell it.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from oarlock.recipes.bst.windows import TokenWindows, next_true_index

_CANDIDATES_PER_BLOCK = 2**17


class Pairs:
    """The pairs `(i, j)` of a batch, where `i` ends a prefix and `j` starts a suffix.

    Both are indices into the flattened windows. They lie in the same document, which includes the
    end-of-text on either side of it.

    Args:
        windows: The batch, on the CPU.
        min_gap: The smallest `j - i`.
        max_gap: The largest `j - i`, or None for no limit.
        rate: The fraction of the pairs to keep. Pairs whose `i` or `j` is an end-of-text are always
            kept.
        uniforms: Random numbers shaped `[samples, 2, length + 1]`, which decide which pairs are
            kept. Without them, all pairs are.
    """

    def __init__(
        self,
        windows: TokenWindows,
        min_gap: int,
        max_gap: int | None,
        rate: float = 1.0,
        uniforms: Tensor | None = None,
    ) -> None:
        self._samples, self._window_size = windows.is_end.shape
        self._is_end = windows.is_end.flatten()
        self._min_gap = min_gap
        self._rate = rate
        # Each position has two random numbers: row 0 for when it is the `i` of a pair, and row 1
        # for when it is the `j`.
        self._uniforms = None if uniforms is None else uniforms.transpose(0, 1).flatten(1)

        # The suffixes of prefix `i` start anywhere from `i + min_gap` to the next `is_stop`.
        positions = torch.arange(windows.is_stop.shape[1], device=windows.is_stop.device)
        next_stops = F.pad(next_true_index(windows.is_stop)[:, 1:], (0, 1))
        widest_gaps = next_stops - positions
        if max_gap is not None:
            widest_gaps = widest_gaps.clamp(max=max_gap)
        suffix_counts = (widest_gaps - min_gap + 1).clamp(min=0) * windows.is_prefix
        self._suffix_counts = suffix_counts.flatten()
        self._max_suffixes = int(self._suffix_counts.max())

    def chunks(self, size: int) -> Iterator[Tensor]:
        """Yields the pairs in tensors of `[size, 2]`. Only the last chunk may be shorter.

        A chunk may hold pairs from several samples.
        """
        pending = self._suffix_counts.new_empty(0, 2)
        for block in self._blocks():
            pending = torch.cat([pending, block])
            while len(pending) >= size:
                yield pending[:size]
                pending = pending[size:]
        if len(pending):
            yield pending

    def count_and_usage(self) -> tuple[int, Tensor]:
        """Returns the number of pairs, and a mask of the positions that they use.

        The mask is `[2, positions]`. Row 0 is true where a position is the `i` of some pair, and
        row 1 where it is a `j`.
        """
        if self._uniforms is None:
            # Each prefix pairs with a consecutive range of suffixes, so both results follow from
            # the lengths of those ranges, without listing any pair.
            counts = self._suffix_counts
            positions = torch.arange(len(counts), device=counts.device)
            is_reached = (positions + counts).cummax(0).values > positions
            is_suffix = F.pad(is_reached, (self._min_gap, 0))[: len(positions)]
            return int(counts.sum()), torch.stack([counts > 0, is_suffix])
        count = 0
        is_used = self._is_end.new_zeros(2, len(self._is_end))
        for block in self._blocks():
            count += len(block)
            is_used.scatter_(1, block.T, True)
        return count, is_used

    def counts_by_sample(self) -> Tensor:
        """Returns the number of pairs in each sample."""
        if self._uniforms is None:
            return self._suffix_counts.view(self._samples, -1).sum(1)
        counts = self._suffix_counts.new_zeros(self._samples)
        for block in self._blocks():
            counts += self.samples_of(block).bincount(minlength=self._samples)
        return counts

    def samples_of(self, pairs: Tensor) -> Tensor:
        """Returns the index of the sample that each of the `[pairs, 2]` lies in."""
        return pairs[:, 0] // self._window_size

    def _blocks(self) -> Iterator[Tensor]:
        """Yields the kept pairs of one block of prefixes after another, each as `[pairs, 2]`."""
        if not self._max_suffixes:
            return
        offsets = torch.arange(self._max_suffixes, device=self._is_end.device)
        suffix_is_end = self._at_suffixes(self._is_end)
        suffix_uniforms = None if self._uniforms is None else self._at_suffixes(self._uniforms[1])
        all_prefixes = self._suffix_counts.nonzero().flatten()
        prefixes_per_block = max(1, _CANDIDATES_PER_BLOCK // self._max_suffixes)
        for prefixes in all_prefixes.split(prefixes_per_block):
            is_kept = offsets < self._suffix_counts[prefixes, None]
            if self._uniforms is not None and suffix_uniforms is not None:
                # The fractional part of the sum of two uniform numbers is uniform, and independent
                # between any two pairs. So the pairs need no random numbers of their own.
                pair_uniforms = suffix_uniforms.index_select(0, prefixes)
                pair_uniforms.add_(self._uniforms[0, prefixes, None]).frac_()
                has_end = suffix_is_end.index_select(0, prefixes) | self._is_end[prefixes, None]
                is_kept &= (pair_uniforms < self._rate) | has_end
            rows, columns = is_kept.nonzero().T
            i = prefixes.index_select(0, rows)
            yield torch.stack([i, i + self._min_gap + columns], 1)

    def _at_suffixes(self, values: Tensor) -> Tensor:
        """Returns a view whose row `i` has the `values` at the candidate suffixes of prefix `i`."""
        padded = F.pad(values, (0, self._min_gap + self._max_suffixes))
        return padded[self._min_gap :].unfold(0, self._max_suffixes, 1)
