"""The `lm` model on tiny Shakespeare, character by character."""
