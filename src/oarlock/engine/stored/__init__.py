"""The parts of a run as a checkpoint holds them, and how to find a saved run."""
