"""Starts a job's ranks, or joins those that torchrun started, and reports how the job ended."""
