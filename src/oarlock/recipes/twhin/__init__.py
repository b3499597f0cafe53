"""Embeddings of a graph with several types of entity."""
