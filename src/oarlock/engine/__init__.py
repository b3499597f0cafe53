"""Builds a run from its settings, and trains it.

Read it in this order:

1. `loop` is the training loop: fetch, step, yield, guard, log, evaluate, save, stop.
2. `trainer` has one step: the forward and backward passes, and then the optimizer's update.
3. `objective` has the task compute the loss, and `forward_backward` runs the micro-batches.
4. `components` builds the parts that the loop drives, and `building` builds the model, the data
   and the task.

`run` and `step` are the public `oarlock.Run` and `oarlock.Step`.
"""
