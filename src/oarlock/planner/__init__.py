"""Estimates a run's memory and speed, on hardware that need not be there."""
