"""Tensors that are split over the ranks of the tensor and context axes, but behave as if whole.

All those ranks run the same program on the same batch. A `SplitTensor` has the shape that the
tensor has in one process, so the model's code needs no change, while a rank stores and computes
only its own part. An operation that has no rule for its operands gathers them, and is computed
whole. A split can therefore be slow, but not wrong.

- `layouts` describes which indices each rank has, and `exchange` cuts and gathers by that.
- `tensor` has the `SplitTensor`, and `dispatch` sends each call to its rule or computes it whole.
- `rules` has the rules. Most of them name their operands' dimensions, and call `alignment`.
- `state` holds the axes of the call that is running.
- `local` lets a layer work on plain local tensors.
- `gradients` gives code that looks at gradients the ones of one process.
- `compiling` is the `torch.compile` backend for code that meets split tensors.

Autograd records only the local tensors and the collectives between them. A rank's gradient is thus
its share of a sum, as `distributed.collectives` describes.
"""

from oarlock.split import rules as rules
