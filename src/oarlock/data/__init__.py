"""Decides which samples each rank needs at each step, and loads them.

Everything here works with positions. A run's samples are numbered 0, 1, 2, ... across all its
epochs, and each step takes the next batch of those positions. The sample at a position
depends only on the seed, so a run sees the same batches on any number of ranks, and resumes from
one integer.

- `batch_split` divides a step's positions among the ranks and their micro-batches.
- `sampling` maps a position to an index of the dataset.
- `sources`, `streams` and `fetching` read and collate the samples at given positions.
- `cutting` makes micro-batches that are one process's rows of the batch, if need be with `rows`.
- `regrouping` puts samples of like `lengths` into one pass, after a `sample_exchange` among ranks.
- `traits` and `dependence` learn in trials how a dataset may be read. `isolation` hides the trials.
- `state` follows what changes in a dataset, with `watching` and `variables`.
- `one_process` keeps a dataset from splitting itself by rank.
- `loader` yields each step's micro-batches, from this process or from background workers.
- `transfer` moves a batch to the device.
- `fingerprint` and `digest` notice when a resumed run has different data.
- `facts` sends what a dataset says about itself to a process that has not opened it.
"""
