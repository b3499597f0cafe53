"""What is made from users' files once, for all runs."""

from oarlock.data.cache.entries import cached

__all__ = ["cached"]
