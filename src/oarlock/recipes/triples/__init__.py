"""Embeddings of a knowledge graph."""
