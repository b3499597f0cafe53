"""Keeps a run's records and checkpoints, and continues from them."""
