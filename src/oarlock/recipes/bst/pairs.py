"""The pairs of a prefix and a suffix that a batch is scored on.

There are O(T^2) of them, so they are numbered, and made a few at a time from their numbers.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from oarlock.recipes.bst.windows import Windows, next_marked

_MADE_AT_ONCE_ON_CPU, _MADE_AT_ONCE = 2**15, 2**22


class Pairs:
    """A pair is the prefix's last place and the suffix's first, in the flattened windows.

    To keep only a share `rate` of them, give uniform `draws`, shaped `[samples, 2, length + 1]`.
    """

    def __init__(
        self,
        windows: Windows,
        min_gap: int,
        max_gap: int | None,
        rate: float = 1.0,
        draws: Tensor | None = None,
    ) -> None:
        self._is_end, self._min_gap = windows.is_end.flatten(), min_gap
        self._rate, self._draws = rate, None if draws is None else draws.transpose(0, 1).flatten(1)
        places = torch.arange(windows.stops.shape[1], device=windows.stops.device)
        widest = F.pad(next_marked(windows.stops)[:, 1:], (0, 1)) - places
        widest = widest if max_gap is None else widest.clamp(max=max_gap)
        counts = ((widest - min_gap + 1).clamp(min=0) * windows.is_prefix).flatten()
        self._ends = counts.cumsum(0)
        self._starts, self._candidates = self._ends - counts, int(self._ends[-1])

    def _runs(self) -> Iterator[Tensor]:
        at_once = _MADE_AT_ONCE_ON_CPU if self._ends.is_cpu else _MADE_AT_ONCE
        for start in range(0, self._candidates, at_once):
            stop = min(start + at_once, self._candidates)
            numbers = torch.arange(start, stop, device=self._ends.device)
            i = torch.searchsorted(self._ends, numbers, right=True)
            j = i + self._min_gap + numbers - self._starts[i]
            pairs = torch.stack([i, j], 1)
            if self._draws is not None:
                # The sum of two draws, wrapped around, is uniform, and independent for any two
                # pairs. So a draw for each place serves in place of one for each pair.
                is_drawn = (self._draws[0, i] + self._draws[1, j]).frac() < self._rate
                pairs = pairs[is_drawn | self._is_end[i] | self._is_end[j]]
            yield pairs

    def chunks(self, size: int) -> Iterator[Tensor]:
        """Each is `[size, 2]`, whichever samples its pairs are from. The last may be shorter."""
        waiting = self._ends.new_empty(0, 2)
        for run in self._runs():
            waiting = torch.cat([waiting, run])
            while len(waiting) >= size:
                yield waiting[:size]
                waiting = waiting[size:]
        if len(waiting):
            yield waiting

    def survey(self) -> tuple[int, Tensor, Tensor]:
        """How many there are, and whether each place is some pair's prefix, and some's suffix."""
        count, used = 0, self._is_end.new_zeros(2, len(self._is_end))
        for run in self._runs():
            count += len(run)
            used.scatter_(1, run.T, True)
        return count, used[0], used[1]
