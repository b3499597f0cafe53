"""TinyStories, by Ronen Eldan and Yuanzhi Li: the second version, which GPT-4 wrote."""

from oarlock.text.corpus import Corpus


class Stories(Corpus):
    default_path = (
        "hf://roneneldan/TinyStories@f54c09fd23315a6f9c86f9dc80f725de7d8f9c64/"
        "TinyStoriesV2-GPT4-*.txt"
    )
