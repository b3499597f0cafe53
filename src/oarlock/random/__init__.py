"""Randomness that is the same on every layout.

A random value depends on the run's seed, on its sample's global position, on the module that draws
it and on its index in the full tensor. It never depends on the rank or on the micro-batch.

- `dropout` replaces `F.dropout`, and is where a dropout mask is keyed.
- `keys` works out the key of each draw, from the sample and the running module.
- `stateless` hashes keys and coordinates into random tensors.
- `activation_sharding` tracks which part of the full activations this rank holds.
- `context` lets a task or a model draw in the same way.
- `seeds` derives keys on the host, and seeds the global generators.
"""
