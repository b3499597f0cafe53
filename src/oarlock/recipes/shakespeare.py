"""The `lm` model on tiny Shakespeare, character by character.

Tiny Shakespeare, as gathered for char-rnn by Andrej Karpathy.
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
    def default_path(self) -> Path:
        return oarlock.download("tinyshakespeare.txt", [URL], SHA256)
