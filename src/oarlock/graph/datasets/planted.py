"""Generates a small graph of users, posts and topics, for a run that is given no files.

The graph has planted communities: most edges stay within one, so there is a structure to learn.
"""

from typing import NamedTuple

import numpy as np

from oarlock.graph.datasets.numbering import EdgeArray
from oarlock.graph.schema import Graph, Relation

# The relations, each with the number of edges that are drawn for every source entity.
_OUT_DEGREES = {
    Relation("follows", "user", "user"): 8,
    Relation("likes", "user", "post"): 24,
    Relation("is_about", "post", "topic"): 1,
}


class PlantedGraph(NamedTuple):
    """The settings of the generated graph. Row `n` of each type is in community `n % communities`.

    Attributes:
        communities: The number of communities.
        users: The number of users in each community.
        posts: The number of posts in each community.
        topics: The number of topics in each community.
        noise: The share of the edges whose target is drawn from all communities.
    """

    communities: int = 40
    users: int = 25
    posts: int = 50
    topics: int = 2
    noise: float = 0.1

    def graph(self) -> Graph:
        """Returns the graph's entity types and relations."""
        per_community = {"user": self.users, "post": self.posts, "topic": self.topics}
        sizes = {name: count * self.communities for name, count in per_community.items()}
        return Graph(sizes, list(_OUT_DEGREES))

    def edges(self) -> EdgeArray:
        """Returns the edges, without repeats. The same settings always give the same edges."""
        rng = np.random.default_rng(0)
        sizes = self.graph().entities
        edges = []
        for rel, (relation, degree) in enumerate(_OUT_DEGREES.items()):
            lhs = np.arange(sizes[relation.lhs]).repeat(degree)
            anywhere = rng.integers(sizes[relation.rhs], size=len(lhs))
            in_community = anywhere - anywhere % self.communities + lhs % self.communities
            rhs = np.where(rng.random(len(lhs)) < self.noise, anywhere, in_community)
            edges.append(np.stack([lhs, np.full_like(lhs, rel), rhs], 1))
        return np.unique(np.concatenate(edges), axis=0)
