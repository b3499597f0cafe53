"""Shortcuts that make training faster on a CPU, and would do nothing for a GPU.

Each shortcut has a switch in the settings under `runtime.cpu`, which `cpu.switches` holds.
"""
