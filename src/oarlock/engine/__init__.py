"""Builds a run from its settings, and holds the one step and the one loop."""
