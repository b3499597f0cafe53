"""Sends a run's metrics and outputs to experiment trackers.

`interface` defines what a tracker is, and `dispatch` runs each one in a thread. The other modules
are the built-in trackers.
"""
