"""The `lm` model on TinyStories, with a BPE that is trained on them."""
