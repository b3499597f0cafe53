"""Pipeline parallelism (`mesh.pipeline`): each rank holds and runs some of the model's layers.

A *link* is a module that one rank runs whole, such as an embedding or a block. The *chain* lists
the calls of links in the order in which `forward` makes them, and a *stage* is a run of those.

Every stage runs the user's own `forward` from its start. A tensor is *learned* if it comes from a
link, from a weight or from another learned tensor. Anything else, such as a mask, is computed anew
on each stage. A stage records each call of a link, and each operation on a learned tensor, on a
*tape*. It stops when `forward` calls a link of a later stage, and sends that stage the tape and the
learned tensors that are still needed. The later stage replays the tape, which computes nothing, and
so reaches the same point of `forward` with the same variables. Then it goes on for real.

Before the run:

- `links` chooses the links.
- `tracing` finds the chain, its costs and what crosses each cut, from an `observation` of a pass.
- `cuts` cuts the chain into stages, and `stages` leaves a rank with the links of its own.
- `schedules` gives the order of each rank's forward and backward passes.

In a pass:

- `interception` sees the calls of links and the operations on learned tensors.
- `tape` records and replays them, along with what a link has left in lists and attributes.
- `stage_pass` runs one stage with these, and `staged_forward` has the model's `forward` do that.
- `stand_ins` has the tensors that take the place of those which a rank lacks.
- `p2p` sends and receives activations and gradients between stages.
- `weight_grads` defers the gradients of weights, for zero-bubble schedules.

`engine.pipeline_forward_backward` runs a step with these modules. It does not use PyTorch's
`PipelineStage`, which requires every micro-batch to have the shapes of the first, and makes an
extra forward pass to learn those shapes.
"""
