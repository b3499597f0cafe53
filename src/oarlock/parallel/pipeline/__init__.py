"""Pipeline parallelism (`mesh.pipeline`): each rank holds and runs some of the model's layers.

The plan's `chain` lists the modules that the model's `forward` calls in turn. Each of those calls
is a *link*, and a *stage* is a run of consecutive links on one rank. A stage sends its activations
to the next stage, and gets their gradients back.

- `tracing` runs `forward` once, to learn which values flow between the links.
- `stages` cuts the chain into stages, and runs one stage's links.
- `schedules` gives the order of each rank's forward and backward passes.
- `p2p` sends and receives activations and gradients between stages.
- `weight_grads` defers the gradients of weights, for zero-bubble schedules.

`engine.pipeline_forward_backward` runs a step with these modules. It does not use PyTorch's
`PipelineStage`, which requires every micro-batch to have the shapes of the first, and makes an
extra forward pass to learn those shapes.
"""
