"""Text as token ids, and back."""

import os

from oarlock.text.tokenizers.base import END_OF_TEXT, Tokenizer
from oarlock.text.tokenizers.builtin import Bytes, Characters, Subwords
from oarlock.text.tokenizers.pretrained import Pretrained

__all__ = [
    "END_OF_TEXT",
    "Bytes",
    "Characters",
    "Pretrained",
    "Subwords",
    "Tokenizer",
    "load_tokenizer",
]


def load_tokenizer(name_or_path: str | os.PathLike[str]) -> Tokenizer:
    """`bytes`, or a Hugging Face tokenizer: a name on the hub, a folder or a `tokenizer.json`."""
    return Bytes() if name_or_path == "bytes" else Pretrained.load(name_or_path)
