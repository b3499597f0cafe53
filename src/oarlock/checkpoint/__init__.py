"""Checkpoints, exports and other files of weights. The format is in docs/checkpoint-format.md."""
