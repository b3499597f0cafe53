"""Uses trained weights: to evaluate, predict, generate and export."""
