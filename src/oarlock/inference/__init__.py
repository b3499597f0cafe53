"""Uses a run's trained weights outside of training.

`evaluate`, `predict`, `generate` and `export` each implement one command. They share `loading`,
which builds a `Trainer` without an optimizer and restores a checkpoint into it. `prediction_file`
writes the output of `predict`.
"""
