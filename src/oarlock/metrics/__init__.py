"""Losses and metrics as totals with counts, divided once over all ranks and micro-batches."""
