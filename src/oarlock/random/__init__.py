"""Randomness keyed on the seed and on global positions, never on rank."""
