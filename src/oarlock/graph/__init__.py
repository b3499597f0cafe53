"""Embeddings of a graph's entities and relations: its edges, a model, and a task."""

from oarlock.graph.datasets.edges import Edges, HeldOut
from oarlock.graph.model import Embeddings
from oarlock.graph.nearest import neighbours
from oarlock.graph.schema import Graph, Relation
from oarlock.graph.task import PredictLinks

__all__ = ["Edges", "Embeddings", "Graph", "HeldOut", "PredictLinks", "Relation", "neighbours"]
