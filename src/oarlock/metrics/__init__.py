"""Losses and metrics that come out the same for every layout and micro-batch size.

A task reports each metric as a total with a count (see `values`), or as a torchmetrics object.
`accumulators` adds up the totals and the counts over micro-batches and ranks, and divides them only
once, when the metrics are logged. The values that are logged together are called a record.
"""
