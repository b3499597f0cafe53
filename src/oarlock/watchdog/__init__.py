"""Notices a rank that hangs, has gone or is slow, and says which it is."""
