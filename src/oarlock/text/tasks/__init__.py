"""Losses over tokens, and text from a model."""
