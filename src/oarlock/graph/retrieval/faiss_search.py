"""Finds the best candidates for many queries in a FAISS index."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

import oarlock
from oarlock.extras import import_extra
from oarlock.graph.retrieval.exact_search import Hits
from oarlock.graph.retrieval.saved_table import SavedTable

_MIN_TRAINING_ROWS = 1 << 16
_TRAINING_ROWS_PER_LIST = 64
_DEFAULT_PROBES = 32
_HITS_AT_ONCE = 1 << 22


class FaissSearch:
    """Builds an index of a table, which it reads a block at a time, and searches the index.

    Args:
        description: The index, as `faiss.index_factory` takes it, such as `IVF1024,PQ16`.
        probes: How many lists of an IVF index each query looks at.

    Attributes:
        index: The FAISS index, whose ids are the rows of the table.
    """

    def __init__(
        self, table: SavedTable, is_distance: bool, description: str, probes: int | None
    ) -> None:
        faiss = import_extra("faiss", "retrieval", "An index")
        self._is_distance = is_distance
        self._description = description
        self._table = table
        metric = faiss.METRIC_L2 if is_distance else faiss.METRIC_INNER_PRODUCT
        with self._explain_errors():
            self.index: Any = faiss.index_factory(table.width, description, metric)
        if self.index.metric_type != metric:
            raise oarlock.InputError(f"The index '{description}' cannot rank as the model scores.")
        inverted = faiss.try_extract_index_ivf(self.index)
        if inverted is not None:
            inverted.nprobe = probes or _DEFAULT_PROBES
        elif probes is not None:
            raise oarlock.InputError(f"probes has no effect, because '{description}' has no IVF.")
        # For a table of under 10,000 rows, FAISS would print a warning for each byte of the codes.
        quantiser = getattr(faiss.downcast_index(inverted or self.index), "pq", None)
        if quantiser is not None:
            quantiser.cp.min_points_per_centroid = 1
        with self._explain_errors():
            if not self.index.is_trained:
                lists = 0 if inverted is None else inverted.nlist
                self._train(max(_MIN_TRAINING_ROWS, _TRAINING_ROWS_PER_LIST * lists))
            for _, block in table.blocks():
                self.index.add(block.float().numpy())

    def _train(self, most_rows: int) -> None:
        """Fits the index's lists and codes to a sample of the rows, which is always the same."""
        count = len(self._table)
        rows = np.random.default_rng(0).choice(count, min(count, most_rows), replace=False)
        self.index.train(self._table.vectors(torch.from_numpy(rows)).float().numpy())

    def search(self, queries: Tensor, top: int, excluded: Tensor) -> Hits:
        """Returns each query's `top` best rows, apart from those that are `excluded` for it.

        FAISS cannot leave out other rows for each query, so it is asked for that many more. Queries
        that need about as many go together, so that one hub does not slow all the others down.
        """
        hits = Hits.none(queries, top)
        row_count = len(self._table)
        excluded_keys = excluded[:, 0] * row_count + excluded[:, 1]
        needed = top + excluded[:, 0].bincount(minlength=len(queries))
        depths = needed.double().log2().ceil().exp2().long().clamp(max=row_count)
        for depth in depths.unique().tolist():
            for chosen in (depths == depth).nonzero()[:, 0].split(max(1, _HITS_AT_ONCE // depth)):
                scores, rows = self._search_index(queries[chosen], depth)
                is_excluded = torch.isin(chosen[:, None] * row_count + rows, excluded_keys)
                scores[is_excluded | (rows < 0)] = -torch.inf
                hits.scores[chosen], order = scores.topk(top)
                hits.rows[chosen] = rows.gather(1, order)
        hits.rows[hits.scores.isneginf()] = -1
        return hits

    def _search_index(self, queries: Tensor, depth: int) -> Hits:
        with self._explain_errors():
            values, rows = map(torch.from_numpy, self.index.search(queries.float().numpy(), depth))
        scores = -values.clamp(min=0).sqrt() if self._is_distance else values
        return Hits(scores.to(queries.dtype), rows)

    @contextlib.contextmanager
    def _explain_errors(self) -> Iterator[None]:
        """Turns an error of FAISS into one that names the index, without the C++ source line."""
        try:
            yield
        except RuntimeError as error:
            cause = re.sub(r"(?s)^Error in .*?:\d+: (Error: '.*?' failed: )?", "", str(error))
            table = self._table
            raise oarlock.InputError(
                f"FAISS cannot use the index '{self._description}' for the {len(table):,} vectors "
                f"of {table.type}, whose width is {table.width}: {cause.strip().rstrip('.')}."
            ) from None
