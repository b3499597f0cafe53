"""Mixture embeddings, which describe an entity by several interests in place of one vector.

The candidates are clustered. An entity's mixture is the few clusters into which most of its known
edges lead, weighted by those edges. Each cluster then fills its share of the entity's list with the
candidates that score highest for the cluster's centre.
"""

import heapq
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

import oarlock
from oarlock.extras import import_extra
from oarlock.graph.retrieval.exact_search import Hits, Search
from oarlock.graph.retrieval.saved_table import SavedTable

_MIN_SAMPLED_EDGES = 1 << 16
_SAMPLED_EDGES_PER_CLUSTER = 256

_Ranking = list[tuple[int, float]]
"""Rows with their scores, the best first."""


class Mixtures:
    """Clusters the candidates by k-means, and retrieves from an entity's clusters.

    Args:
        table: The candidates.
        linked: The row of the candidate of each known edge. A candidate counts once for each of its
            edges, so the clusters are finest where most edges lead.
        clusters: The number of clusters.
        components: The most clusters that one entity's mixture has.
        is_distance: Whether the model scores by distance. If not, vectors are clustered by their
            direction alone.
        shift: What is added to a cluster's centre to make its query.
    """

    def __init__(
        self,
        table: SavedTable,
        linked: NDArray[np.int64],
        clusters: int,
        components: int,
        is_distance: bool,
        shift: Tensor | float,
    ) -> None:
        faiss = import_extra("faiss", "retrieval", "A mixture embedding")
        sample_size = max(_MIN_SAMPLED_EDGES, _SAMPLED_EDGES_PER_CLUSTER * clusters)
        # Sorting makes the clusters independent of the order of the edges.
        linked = np.sort(linked)
        distinct = len(np.unique(linked))
        if clusters > distinct:
            raise oarlock.InputError(
                f"clusters is {clusters:,}, but the known edges lead to only {distinct:,} entities."
            )
        if len(linked) > sample_size:
            linked = np.random.default_rng(0).choice(linked, sample_size, replace=False)

        def points(vectors: Tensor) -> NDArray[np.float32]:
            return (vectors if is_distance else F.normalize(vectors, dim=-1)).float().numpy()

        sample = table.vectors(torch.from_numpy(linked))
        k_means = faiss.Kmeans(
            table.width,
            clusters,
            spherical=not is_distance,
            min_points_per_centroid=1,
            max_points_per_centroid=sample_size,
        )
        k_means.train(points(sample))
        by_block = [k_means.assign(points(block))[1] for _, block in table.blocks()]
        self._cluster_of_row = torch.from_numpy(np.concatenate(by_block))
        members = self._cluster_of_row[linked]
        sums = sample.new_zeros(clusters, table.width).index_add_(0, members, sample)
        centres = sums / members.bincount(minlength=clusters).clamp(min=1)[:, None]
        self._queries = centres + shift
        self._components = components

    def weights(self, linked: Sequence[int]) -> dict[int, float]:
        """Returns each cluster's weight in the mixture of an entity that links to these rows."""
        counts = Counter(sorted(self._cluster_of_row[list(linked)].tolist()))
        largest = counts.most_common(self._components)
        total = sum(count for _, count in largest)
        return {cluster: count / total for cluster, count in largest}

    def retrieve(
        self, search: Search, count: int, links: Tensor, excluded: Tensor, top: int
    ) -> Hits:
        """Returns the `top` candidates of each of `count` entities. One without links gets none.

        `links` and `excluded` are `[pairs, 2]`: an entity's index, and a candidate's row.
        """
        linked = _group(links, count)
        unwanted = _group(excluded, count)
        depth = min(top + max(map(len, unwanted)), len(self._cluster_of_row))
        by_cluster = search.search(self._queries, depth, excluded[:0])
        rankings = [
            [
                (row, score)
                for row, score in zip(rows.tolist(), scores.tolist(), strict=True)
                if row >= 0
            ]
            for scores, rows in zip(*by_cluster, strict=True)
        ]
        hits = Hits.none(self._queries.new_empty(count, 0), top)
        for number, rows in enumerate(linked):
            chosen = interleave(rankings, self.weights(rows), unwanted[number], top)
            hits.rows[number, : len(chosen)] = hits.rows.new_tensor([row for row, _ in chosen])
            hits.scores[number, : len(chosen)] = hits.scores.new_tensor([s for _, s in chosen])
        return hits


def interleave(
    rankings: Sequence[_Ranking], weights: dict[int, float], unwanted: Collection[int], top: int
) -> _Ranking:
    """Merges the clusters' rankings into one, in which each has its weight's share of the places.

    The places are given out one at a time, by the method of Sainte-Laguë, so every start of the
    list is in proportion too. A cluster passes over rows that are `unwanted` or listed already.
    """
    taken = set(unwanted)
    remaining = {cluster: iter(rankings[cluster]) for cluster in weights}
    turns = [(0.5 / weight, cluster) for cluster, weight in weights.items()]
    heapq.heapify(turns)
    merged: _Ranking = []
    while turns and len(merged) < top:
        turn, cluster = heapq.heappop(turns)
        hit = next((hit for hit in remaining[cluster] if hit[0] not in taken), None)
        if hit is not None:
            merged.append(hit)
            taken.add(hit[0])
            heapq.heappush(turns, (turn + 1 / weights[cluster], cluster))
    return merged


def _group(pairs: Tensor, count: int) -> list[list[int]]:
    """Returns the second values of the pairs, in a list for each first value up to `count`."""
    groups: list[list[int]] = [[] for _ in range(count)]
    for owner, row in pairs.tolist():
        groups[owner].append(row)
    return groups
