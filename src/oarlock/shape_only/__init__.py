"""Runs a model of any size in little time and memory, by skipping its large computations.

The planner takes its dry runs in this way, and a pipeline traces the model's `forward`.

- `mode` has `ShapeOnlyMode`, which computes small tensors and gives large ones only a shape.
- `inference` works out the shapes of an operator's results.
- `memory` records what the tensors would have taken.
"""
