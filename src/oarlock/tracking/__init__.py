"""What a run shows and writes down: the terminal, the log and the records."""
