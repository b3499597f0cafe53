"""Makes what a model and a task do pass by pass come out as it would for the whole batch.

- `mean_tracking` follows each mean, such as a cross-entropy, into the loss and the metrics.
- `mean_weights` weights those means by their true counts.
- `balancing_loss` presents the balancing loss of a mixture of experts as one more such mean.
- `changed_tensors` has the buffers that `forward` changes change once a step.

`engine.independence` finds out which of these a run needs, and checks that they are enough.
"""
