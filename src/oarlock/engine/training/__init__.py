"""One step: the passes, the objective and the update."""
