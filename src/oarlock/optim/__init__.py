"""Parameter groups, schedules, the gradient norm, loss scaling and the update."""
