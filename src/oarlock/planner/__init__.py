"""Estimates memory and time without running the model, and ranks layouts."""
