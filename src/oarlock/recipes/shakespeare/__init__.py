"""The `lm` model on tiny Shakespeare, character by character."""

from oarlock.recipes.shakespeare.data import Plays

__all__ = ["Plays"]
