"""Splits a plain module over the mesh: one file for each axis."""
