"""The `tinystories` recipe: the `lm` model on TinyStories, with a BPE tokenizer trained on them.

TinyStories is by Ronen Eldan and Yuanzhi Li. The recipe uses the second version, which GPT-4 wrote.
"""

from oarlock.text import Corpus

__all__ = ["Stories"]


class Stories(Corpus):
    """A text corpus that reads TinyStories unless it is given a `path`."""

    def default_path(self) -> str:
        """Returns the address of the stories on the Hugging Face Hub, at a fixed revision."""
        return (
            "hf://roneneldan/TinyStories@f54c09fd23315a6f9c86f9dc80f725de7d8f9c64/"
            "TinyStoriesV2-GPT4-*.txt"
        )
