"""The `shakespeare` recipe: the `lm` model on tiny Shakespeare, with one token for each character.

The text is the one that Andrej Karpathy gathered for char-rnn. The recipe's only code is a corpus
that downloads it.
"""

from pathlib import Path

import oarlock
from oarlock.text import Corpus

__all__ = ["Plays"]

URL = (
    "https://raw.githubusercontent.com/karpathy/char-rnn/"
    "6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/data/tinyshakespeare/input.txt"
)
SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"


class Plays(Corpus):
    """A text corpus that reads tiny Shakespeare unless it is given a `path`."""

    def default_path(self) -> Path:
        """Downloads the text into the cache, if it is not there yet, and returns its path."""
        return oarlock.download("tinyshakespeare.txt", [URL], SHA256)
