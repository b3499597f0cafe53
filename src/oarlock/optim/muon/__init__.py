"""Muon, on any layout."""
