"""A generated graph of users, posts and topics, most of whose edges stay within a community."""

from typing import NamedTuple

import numpy as np

from oarlock.graph.datasets.numbering import EdgeArray
from oarlock.graph.schema import Graph, Relation

# With the edges that each entity on the left has.
_RELATIONS = {
    Relation("follows", "user", "user"): 8,
    Relation("likes", "user", "post"): 24,
    Relation("is_about", "post", "topic"): 1,
}


class Planted(NamedTuple):
    """Row `n` of each type is in community `n % communities`."""

    communities: int = 40
    users: int = 25
    """In each community, like the next two."""
    posts: int = 50
    topics: int = 2
    noise: float = 0.1
    """The share of edges that lead to any community."""

    def graph(self) -> Graph:
        sizes = {"user": self.users, "post": self.posts, "topic": self.topics}
        return Graph({name: n * self.communities for name, n in sizes.items()}, list(_RELATIONS))

    def edges(self) -> EdgeArray:
        draws = np.random.default_rng(0)
        rows = self.graph().entities
        parts = []
        for number, (relation, degree) in enumerate(_RELATIONS.items()):
            lhs = np.arange(rows[relation.lhs]).repeat(degree)
            anywhere = draws.integers(rows[relation.rhs], size=len(lhs))
            nearby = anywhere - anywhere % self.communities + lhs % self.communities
            rhs = np.where(draws.random(len(lhs)) < self.noise, anywhere, nearby)
            parts.append(np.stack([lhs, np.full_like(lhs, number), rhs], 1))
        return np.unique(np.concatenate(parts), axis=0)
