"""Other places for a run's records: the interface, its threads, and the trackers built in."""
