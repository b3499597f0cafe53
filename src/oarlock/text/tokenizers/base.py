"""The interface that every tokenizer implements."""

import abc
import functools
import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import oarlock

END_OF_TEXT = "<|endoftext|>"

TokenIds = NDArray[np.integer[Any]]

Span = tuple[int, int]
"""The offsets in a text at which a run of characters starts and ends."""

Message = dict[str, Any]
"""A message of a chat. It has a `role`, a `content`, and whatever else the user's data has."""

Tools = Sequence[object] | None
"""The descriptions of the tools that a chat offers the model, as the user's data has them."""


class Tokenizer(abc.ABC):
    """Turns text into token ids and back.

    Attributes:
        size: The size of the vocabulary. Every id is below it.
        start: The id that the model expects before a text, if there is one.
        end_of_text: The id that ends a text, if there is one.
    """

    size: int
    start: int | None = None
    end_of_text: int | None = None

    @abc.abstractmethod
    def encode(self, text: str) -> TokenIds:
        """Returns a text's ids.

        No special token is added, but one that is written out in the text becomes its id.
        """

    @abc.abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of some ids, with any special tokens written out."""

    @abc.abstractmethod
    def definition(self) -> str:
        """Returns the content of this tokenizer's `tokenizer.json`."""

    def encode_batch(self, texts: list[str]) -> Sequence[TokenIds | list[int]]:
        """Encodes several texts. A subclass may spread them over all cores."""
        return [self.encode(text) for text in texts]

    @property
    def stops(self) -> set[int]:
        """The ids that end a text or a turn of a chat. Generation stops at them."""
        return set() if self.end_of_text is None else {self.end_of_text}

    @property
    def has_chat_template(self) -> bool:
        """Whether `chat_prompt` can be used."""
        return False

    def chat_prompt(self, messages: Sequence[Mapping[str, Any]]) -> TokenIds:
        """Returns the ids of a conversation, up to where the assistant's next answer begins."""
        raise oarlock.InputError("This tokenizer has no chat template.")

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of everything that decides the ids. Tokenised text is cached under it."""
        description = f"{self.start} {self.end_of_text} {self.definition()}"
        return hashlib.sha256(description.encode()).hexdigest()

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the files that `transformers.AutoTokenizer` loads."""
        special = {"bos_token": self.start, "eos_token": self.end_of_text}
        config = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            **{name: self.decode([token]) for name, token in special.items() if token is not None},
        }
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, "tokenizer.json").write_text(self.definition(), "utf-8")
        Path(folder, "tokenizer_config.json").write_text(json.dumps(config, indent=2), "utf-8")
