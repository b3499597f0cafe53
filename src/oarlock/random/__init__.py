"""Randomness that is the same on every layout.

A random value depends on the run's seed, on its sample's global position, on the module that draws
it and on its index in the full tensor. It never depends on the rank or on the micro-batch.

- `patches` puts keyed functions in the place of PyTorch's, NumPy's and Python's during a pass.
- `dropout`, `sampling` and `host_sampling` are those functions. `attention`, `attention_kernels`
  and `recurrent` serve the dropout that is inside attention and recurrent layers.
- `draws` gives one draw its keys, according to its batch dimension (`batch_dims`), which a trial
  has found (`learning`), and which `calling_lines` helps to look up.
- `replay` repeats draws when the model seeds a generator or restores its state.
- `keys` tracks the samples and the running module, and `frames` derives the keys from them.
- `stateless` hashes keys and coordinates into random tensors.
- `context` lets a task or a model draw in the same way.
- `seeds` derives keys on the host, and seeds the global generators.
"""
