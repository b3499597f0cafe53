"""Graph embeddings: a vector for each entity and each relation, such that true edges score high.

An edge is a triple of a source entity, a relation and a target entity, which the code calls `lhs`,
`rel` and `rhs`. The source and the target are the edge's two *ends*. Training is link prediction:
each end in turn is hidden, and the model has to score the true entity above the *negatives*, which
are other entities put in its place.

The recipes `triples` and `twhin` are built from the names that this package exports:

- `Edges` and `HeldOut` are the datasets for training and for evaluation.
- `Graph` lists the entity types and the relations. `Edges` creates it, and the settings pass it to
  the model as `${facts.graph}`.
- `Embeddings` is the model, and `PredictLinks` is the task.
- `Retriever` lists candidates from a trained model, and `neighbours` does so for one entity.
"""

from oarlock.graph.datasets.edges import Edges, HeldOut
from oarlock.graph.model import Embeddings
from oarlock.graph.retrieval.retriever import Retriever, neighbours
from oarlock.graph.schema import Graph, Relation
from oarlock.graph.task import PredictLinks

__all__ = [
    "Edges",
    "Embeddings",
    "Graph",
    "HeldOut",
    "PredictLinks",
    "Relation",
    "Retriever",
    "neighbours",
]
