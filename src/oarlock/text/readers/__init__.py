"""Finds users' files, and reads their text or records. Nothing here knows of tokens."""
