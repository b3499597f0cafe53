"""An embedding table whose rows ranks share out, and of which a step updates only those it used."""

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oarlock import compat
from oarlock.random.seeds import derive_key

# From ids, to rows and each id's place among them. Without places, there is a row for each id.
Fetch = Callable[[Tensor], tuple[Tensor, Tensor | None]]

_VALUES_IN_A_DRAW = 1 << 20


class _Changeable(torch.autograd.Function):
    """Lets the model change fetched rows in place, with no copy. Only their gradient is read."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        return rows.data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class Table(nn.Module):
    """An embedding layer whose rows are spread over the ranks.

    Gives a row for each id, or with `pooling` one for each bag of ids.

    Bags are the last dimension of `ids`, in which negative ones are padding; or with `offsets`,
    runs of a flat list, as in `nn.EmbeddingBag`. `weights` multiply the rows of a sum.

    Values start normal, with `init_std` or else `width ** -0.5`. Outside a run this is an ordinary
    layer with sparse gradients.
    """

    def __init__(
        self,
        rows: int,
        width: int,
        pooling: Literal["sum", "mean"] | None = None,
        init_std: float | None = None,
    ) -> None:
        super().__init__()
        if rows < 1 or width < 1:
            raise ValueError(f"A table needs rows and width above 0, but got {rows} and {width}.")
        if pooling not in (None, "sum", "mean"):
            raise ValueError(f"A table's pooling is 'sum', 'mean' or None, not {pooling!r}.")
        self.rows = rows
        self.width = width
        self.pooling = pooling
        self.init_std = width**-0.5 if init_std is None else init_std
        self._seed = int(torch.randint(2**62, (), device="cpu"))
        self._fetch: Fetch | None = None
        """Set by a run, whose ranks share the rows out."""
        self._is_deferred = False
        """Set as the weight is registered, by a run in which each rank will make its own rows."""
        self.weight = nn.Parameter(torch.empty(rows, width, device="meta"))
        if not self._is_deferred:
            self.weight = nn.Parameter(torch.empty(rows, width))
            self._fill(self.weight.data, 0)

    def _fill(self, rows: Tensor, first: int) -> None:
        """Writes the initial values of the rows from `first` on. Each block has its own seed."""
        length = max(1, _VALUES_IN_A_DRAW // self.width)
        for start in range(first // length * length, first + len(rows), length):
            generator = torch.Generator().manual_seed(derive_key(self._seed, start) >> 1)
            shape = min(length, self.rows - start), self.width
            block = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
            wanted = block[max(first - start, 0) : first + len(rows) - start].mul_(self.init_std)
            rows[max(start - first, 0) :][: len(wanted)] = wanted

    @compat.disable_dynamo
    def forward(
        self, ids: Tensor, offsets: Tensor | None = None, weights: Tensor | None = None
    ) -> Tensor:
        if ids.is_floating_point():
            raise TypeError(f"A table takes integer ids, but got {ids.dtype}.")
        if self.pooling is None and (offsets is not None or weights is not None):
            raise ValueError("offsets and weights are for bags: give the table a pooling.")
        if self.pooling is None:
            return self._looked_up(ids.reshape(-1)).view(*ids.shape, self.width)
        if offsets is not None:
            return self._pooled(ids, offsets, weights)
        if ids.is_meta:
            return self.weight.new_empty(*ids.shape[:-1], self.width)
        is_real = ids >= 0
        lengths = is_real.sum(-1).flatten()
        weights = None if weights is None else weights[is_real]
        bags = self._pooled(ids[is_real], lengths.cumsum(0) - lengths, weights)
        return bags.view(*ids.shape[:-1], self.width)

    def _looked_up(self, ids: Tensor) -> Tensor:
        if self._fetch is None:
            return F.embedding(ids.long(), self.weight, sparse=True)
        rows, places = self._fetch(ids.long())
        return _Changeable.apply(rows) if places is None else rows.index_select(0, places)

    def _pooled(self, ids: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
        rows, places = (self.weight, ids.long()) if self._fetch is None else self._fetch(ids.long())
        return F.embedding_bag(
            torch.arange(len(ids), device=ids.device) if places is None else places,
            rows,
            offsets.long(),
            mode=self.pooling or "",
            sparse=self._fetch is None,
            per_sample_weights=None if weights is None else weights.to(rows.dtype),
        )

    def extra_repr(self) -> str:
        return f"{self.rows}, {self.width}" + (f", pooling={self.pooling}" if self.pooling else "")
