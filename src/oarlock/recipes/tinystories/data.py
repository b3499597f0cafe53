"""TinyStories, by Ronen Eldan and Yuanzhi Li: the second version, which GPT-4 wrote."""

from oarlock.text import Corpus


class Stories(Corpus):
    def default_path(self) -> str:
        return (
            "hf://roneneldan/TinyStories@f54c09fd23315a6f9c86f9dc80f725de7d8f9c64/"
            "TinyStoriesV2-GPT4-*.txt"
        )
