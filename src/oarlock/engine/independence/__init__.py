"""Keeps the promise that every layout gives the result of one process with one pass.

Before the first update, `check` has the first batch run in two ways of cutting it. If the results
differ by more than rounding, it tries the remedies that the engine has, and refuses the run if none
helps. Start reading there.

- `trial` tries the `remedies` in turn.
- `cuts` chooses the two ways, and `pair_runner` runs them.
- `rehearsal` runs a batch without leaving a trace, for which it watches the `writes` to weights.
- `small_passes` learns from a few samples how the model draws, and what sizes it can take.
- `comparison` tells a real difference from rounding.
- `diagnosis` names the module or the part of the task that is at fault.
"""
