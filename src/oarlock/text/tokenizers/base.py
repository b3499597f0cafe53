"""What every tokenizer offers."""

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
Message = Mapping[str, Any]


class Tokenizer(abc.ABC):
    size: int
    start: int | None = None
    """The id that the model expects before a text."""
    end_of_text: int | None = None

    @abc.abstractmethod
    def encode(self, text: str) -> TokenIds:
        """No special token is added. One that is written out in the text becomes its id."""

    @abc.abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abc.abstractmethod
    def definition(self) -> str:
        """The content of its `tokenizer.json`."""

    def encode_batch(self, texts: list[str]) -> Sequence[TokenIds | list[int]]:
        return [self.encode(text) for text in texts]

    @property
    def stops(self) -> set[int]:
        """The ids that end a text or a turn."""
        return set() if self.end_of_text is None else {self.end_of_text}

    @property
    def has_chat_template(self) -> bool:
        return False

    def chat_prompt(self, messages: Sequence[Message]) -> TokenIds:
        """The conversation so far, up to where the assistant's answer begins."""
        raise oarlock.InputError("This tokenizer has no chat template.")

    @functools.cached_property
    def fingerprint(self) -> str:
        described = f"{self.start} {self.end_of_text} {self.definition()}"
        return hashlib.sha256(described.encode()).hexdigest()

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
