"""The `lm` model on TinyStories, with a BPE that is trained on them."""

from oarlock.recipes.tinystories.data import Stories

__all__ = ["Stories"]
