"""Losses and metrics that come out the same for every layout and micro-batch size.

A task reports each metric as a total with a count (`values`), or as a torchmetrics object. The
totals are added up over micro-batches and ranks, and divided only once, when a record is due
(`accumulators`).
"""
