"""Tokenizers, which turn text into token ids and back.

All share the interface `Tokenizer`. `Bytes`, `Characters` and `Subwords` are built in, for training
from scratch. `Pretrained` wraps a tokenizer of the `transformers` library.
"""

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
    """Loads `bytes`, or a Hugging Face tokenizer by its hub name, folder or `tokenizer.json`."""
    return Bytes() if name_or_path == "bytes" else Pretrained.load(name_or_path)
