"""Users' files as batches of numbered edges."""
