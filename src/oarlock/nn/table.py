"""An embedding table whose rows are spread over the ranks, and updated only where they were used.

This is the layer that a model holds. Within a run, `parallel.tables` spreads its rows over the
ranks, and gives it a function that fetches them.
"""

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oarlock import compat
from oarlock.random.seeds import derive_key

Fetch = Callable[[Tensor], tuple[Tensor, Tensor | None]]
"""Maps ids to `(rows, indices)`, where `rows[indices[i]]` is the row for `ids[i]`.

`indices` is None if `rows` already has one row for each id, in order.
"""

_VALUES_PER_INIT_BLOCK = 1 << 20


class _AllowInPlace(torch.autograd.Function):
    """An identity whose result the model may change in place, although the input is a leaf.

    It makes no copy. That is safe for fetched rows, because the engine later reads only their
    gradient, and not their values.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        return rows.data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class Table(nn.Module):
    """An embedding layer whose rows are spread over the ranks.

    It returns a row for each id, or with `pooling` one row for each bag of ids. Outside a run it is
    an ordinary layer with sparse gradients.

    Args:
        rows: The number of rows.
        width: The size of a row.
        pooling: Whether to return the sum or the mean of each bag's rows.
        init_std: The standard deviation of the normal initial values. It defaults to
            `width ** -0.5`.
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
        # `parallel.tables` sets this once it has spread the rows over the ranks.
        self._fetch: Fetch | None = None
        # `parallel.tables.defer_large_tables` may set this from a hook, at the moment when the meta
        # weight below is registered. Each rank then makes only its own rows, and the full table is
        # never allocated.
        self._is_deferred = False
        self.weight = nn.Parameter(torch.empty(rows, width, device="meta"))
        if not self._is_deferred:
            self.weight = nn.Parameter(torch.empty(rows, width))
            self._init_rows(self.weight.data, 0)

    def _init_rows(self, rows: Tensor, first: int) -> None:
        """Writes the initial values of the table's rows from index `first` on into `rows`.

        The table is drawn in blocks that each have their own seed, so a row's values do not depend
        on how the rows are spread.
        """
        block_rows = max(1, _VALUES_PER_INIT_BLOCK // self.width)
        stop = first + len(rows)
        for block_start in range(first // block_rows * block_rows, stop, block_rows):
            generator = torch.Generator().manual_seed(derive_key(self._seed, block_start) >> 1)
            shape = min(block_rows, self.rows - block_start), self.width
            block = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
            overlap = block[max(first - block_start, 0) : stop - block_start].mul_(self.init_std)
            rows[max(block_start - first, 0) :][: len(overlap)] = overlap

    @compat.disable_dynamo
    def forward(
        self, ids: Tensor, offsets: Tensor | None = None, weights: Tensor | None = None
    ) -> Tensor:
        """Looks the ids up, and pools their rows if the table has a `pooling`.

        Args:
            ids: The ids. With `pooling` and no `offsets`, the last dimension holds the bags, and
                negative ids are padding.
            offsets: Where each bag starts in a flat list of `ids`, as in `nn.EmbeddingBag`.
            weights: A factor for each id's row, with `pooling="sum"`.
        """
        if ids.is_floating_point():
            raise TypeError(f"A table takes integer ids, but got {ids.dtype}.")
        if self.pooling is None and (offsets is not None or weights is not None):
            raise ValueError("offsets and weights are for bags: give the table a pooling.")
        if self.pooling is None:
            return self._look_up(ids.reshape(-1)).view(*ids.shape, self.width)
        if offsets is not None:
            return self._pool_bags(ids, offsets, weights)
        if ids.is_meta:
            return self.weight.new_empty(*ids.shape[:-1], self.width)
        is_real = ids >= 0
        lengths = is_real.sum(-1).flatten()
        weights = None if weights is None else weights[is_real]
        bags = self._pool_bags(ids[is_real], lengths.cumsum(0) - lengths, weights)
        return bags.view(*ids.shape[:-1], self.width)

    def _look_up(self, ids: Tensor) -> Tensor:
        if self._fetch is None:
            return F.embedding(ids.long(), self.weight, sparse=True)
        rows, indices = self._fetch(ids.long())
        return _AllowInPlace.apply(rows) if indices is None else rows.index_select(0, indices)

    def _pool_bags(self, ids: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
        rows: Tensor = self.weight
        indices: Tensor | None
        if self._fetch is None:
            indices = ids.long()
        else:
            rows, indices = self._fetch(ids.long())
        if indices is None:
            indices = torch.arange(len(ids), device=ids.device)
        return F.embedding_bag(
            indices,
            rows,
            offsets.long(),
            mode=self.pooling or "",
            sparse=self._fetch is None,
            per_sample_weights=None if weights is None else weights.to(rows.dtype),
        )

    def extra_repr(self) -> str:
        """Returns the arguments that `print(model)` shows."""
        pooling = f", pooling={self.pooling}" if self.pooling else ""
        return f"{self.rows}, {self.width}{pooling}"
