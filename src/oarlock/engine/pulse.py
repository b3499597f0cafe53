from oarlock.watch.pulse import Phase, Pulse

__all__ = ["Phase", "Pulse"]
