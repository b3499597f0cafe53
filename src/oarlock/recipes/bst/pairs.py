"""The pairs of a prefix and a suffix that a batch is scored on.

There are O(T^2) of them, so they are made for a few prefixes at a time. That is done on the host,
which has to know how many there are, and would otherwise wait for a GPU to say so.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from oarlock.recipes.bst.windows import TokenWindows, next_marked

_CANDIDATES_PER_BLOCK = 2**17


class Pairs:
    """A pair is the prefix's last place and the suffix's first, in the flattened windows.

    To keep only a share `rate` of them, give uniform `draws`, shaped `[samples, 2, length + 1]`.
    """

    def __init__(
        self,
        windows: TokenWindows,
        min_gap: int,
        max_gap: int | None,
        rate: float = 1.0,
        draws: Tensor | None = None,
    ) -> None:
        self._is_end = windows.is_end.flatten()
        self._min_gap = min_gap
        self._rate = rate
        self._draws = None if draws is None else draws.transpose(0, 1).flatten(1)
        places = torch.arange(windows.stops.shape[1], device=windows.stops.device)
        widest = F.pad(next_marked(windows.stops)[:, 1:], (0, 1)) - places
        widest = widest if max_gap is None else widest.clamp(max=max_gap)
        self._suffix_counts = ((widest - min_gap + 1).clamp(min=0) * windows.is_prefix).flatten()
        self._most_suffixes = int(self._suffix_counts.max())

    def _at_suffixes(self, values: Tensor) -> Tensor:
        """Returns a view whose row `i` has the values at the candidate suffixes of prefix `i`."""
        padded = F.pad(values, (0, self._min_gap + self._most_suffixes))
        return padded[self._min_gap :].unfold(0, self._most_suffixes, 1)

    def _runs(self) -> Iterator[Tensor]:
        if not self._most_suffixes:
            return
        offsets = torch.arange(self._most_suffixes, device=self._is_end.device)
        suffix_is_end = self._at_suffixes(self._is_end)
        suffix_draws = None if self._draws is None else self._at_suffixes(self._draws[1])
        prefixes = self._suffix_counts.nonzero().flatten()
        for run in prefixes.split(max(1, _CANDIDATES_PER_BLOCK // self._most_suffixes)):
            is_kept = offsets < self._suffix_counts[run, None]
            if self._draws is not None and suffix_draws is not None:
                # The sum of two draws, wrapped around, is uniform, and independent for any two
                # pairs. So a draw for each place serves in place of one for each pair.
                draws = suffix_draws.index_select(0, run).add_(self._draws[0, run, None]).frac_()
                is_at_end = suffix_is_end.index_select(0, run) | self._is_end[run, None]
                is_kept &= (draws < self._rate) | is_at_end
            rows, columns = is_kept.nonzero().T
            i = run.index_select(0, rows)
            yield torch.stack([i, i + self._min_gap + columns], 1)

    def chunks(self, size: int) -> Iterator[Tensor]:
        """Each is `[size, 2]`, whichever samples its pairs are from. The last may be shorter."""
        waiting = self._suffix_counts.new_empty(0, 2)
        for run in self._runs():
            waiting = torch.cat([waiting, run])
            while len(waiting) >= size:
                yield waiting[:size]
                waiting = waiting[size:]
        if len(waiting):
            yield waiting

    def count_and_usage(self) -> tuple[int, Tensor]:
        """Returns their number, and `[2, places]` marks of those used as a prefix and a suffix."""
        if self._draws is None:
            # A prefix's suffixes are consecutive, so the pairs need not be made.
            counts = self._suffix_counts
            places = torch.arange(len(counts), device=counts.device)
            is_reached = (places + counts).cummax(0).values > places
            is_suffix = F.pad(is_reached, (self._min_gap, 0))[: len(places)]
            return int(counts.sum()), torch.stack([counts > 0, is_suffix])
        count = 0
        is_used = self._is_end.new_zeros(2, len(self._is_end))
        for run in self._runs():
            count += len(run)
            is_used.scatter_(1, run.T, True)
        return count, is_used
