"""`oarlock plan`: estimates a run's memory and time without running it, and ranks layouts.

There are two ways to an estimate:

- A *dry run* (`dry_run`) has the real engine build a layout and take one step, in this one process.
  Its tensors have shapes but no memory (`oarlock.shape_only`), and the other ranks and the GPU are
  faked (`emulation`). Its estimate of memory is close, but it takes seconds.
- The *cost model* (`cost_model`) works out memory and time by formulas, from a profile of one dry
  run of the unsplit model (`profile`). It is rougher, and fast enough for thousands of layouts.

`search` ranks layouts by the cost model, and confirms the best by dry runs. `plan` is the place to
start reading: it puts all of that together into a `result.PlanResult`, which `display` prints.
"""
