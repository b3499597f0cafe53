"""Meshes of devices, process groups, and the collectives over them.

This file imports nothing, so that launchers can read `distributed.launchers` without PyTorch.
"""
