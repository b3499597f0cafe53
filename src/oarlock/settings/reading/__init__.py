"""Reads settings files, keyword arguments and overrides into one tree of plain data.

`sources` reads each of them as a layer of assignments, using the parsers in `formats` and `hocon`.
`layers` merges the layers into a tree, and `interpolation` resolves the `${...}` references in it.
"""
