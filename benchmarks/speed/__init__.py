"""Oarlock beside its peers, with a target for each ratio. `make bench` runs it."""
