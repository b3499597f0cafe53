"""Computes an output layer's cross-entropy without ever holding all of its logits.

- `kernels` turns one chunk of logits into its losses and its gradient.
- `chunked` runs the output layer and a kernel on the scored rows, a chunk at a time.
- `lazy` has `LazyLogits`, which an unedited model gets from its output layer, and which become real
  only if they are used in another way. `buffers` tracks what their elements stand for.
- `losses` is `F.cross_entropy` of such logits.
- `layers` finds a model's output layers, and has them return such logits during a pass.
"""
