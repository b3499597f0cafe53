"""Batch norm that gives the same result on every layout.

- `sync` decides which samples each call of batch norm takes its statistics from.
- `calls` intercepts those calls.
- `kernels` computes batch norm across ranks, and over groups of samples.
- `per_pass` serves `layout_independent: false`.
"""
