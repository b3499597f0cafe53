"""From the bytes of files, and overrides, to one tree of plain data."""
