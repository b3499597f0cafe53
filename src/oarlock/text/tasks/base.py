"""What the tasks of the language recipes share: a tokenizer that has to stay the same."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from torch import nn

import oarlock
from oarlock.text.models.files import write_tokenizer
from oarlock.text.models.vocabulary import fit_vocabulary
from oarlock.text.tokenizers import Characters, Subwords, Tokenizer, load_tokenizer


class TextTask:
    """A base for tasks. It exports the tokenizer, and refuses a checkpoint of another."""

    def __init__(self, tokenizer: Tokenizer | str | None) -> None:
        self._given = load_tokenizer(tokenizer) if isinstance(tokenizer, str) else tokenizer
        self._learned: str | None = None
        if isinstance(self._given, Characters | Subwords):
            spellings = [self._given.decode([token]) for token in range(self._given.size)]
            self._learned = hashlib.sha256(ascii(spellings).encode()).hexdigest()

    @property
    def has_tokenizer(self) -> bool:
        """Token files can be trained on without one."""
        return self._given is not None

    @property
    def tokenizer(self) -> Tokenizer:
        if self._given is None:
            raise oarlock.InputError("task.tokenizer is not set, so text cannot become tokens.")
        return self._given

    def prepare_model(self, model: nn.Module, facts: Mapping[str, Any]) -> None:
        """Gives a pretrained model a row for each of the tokenizer's tokens."""
        if not hasattr(model, "fingerprint") or not hasattr(model, "vocabulary_layers"):
            return
        if self._given is not None:
            fit_vocabulary(model, self._given)
        rows = len(cast(Any, model).vocabulary_layers()[0].weight)
        if (facts.get("vocabulary") or 0) > rows:
            raise oarlock.InputError(
                f"The data's ids reach {facts['vocabulary'] - 1}, but the model has {rows} rows. "
                "Give the task and the data one tokenizer, in vars.tokenizer."
            )

    def state_dict(self) -> dict[str, str | None]:
        return {"learned_tokenizer": self._learned}

    def load_state_dict(self, state: Mapping[str, str | None]) -> None:
        """Other text gives other ids, though the model's shapes may fit them."""
        if state["learned_tokenizer"] != self._learned:
            raise oarlock.InputError(
                "The tokenizer is not the one that the run was trained with. 'bpe' and "
                "'characters' are made from the training data, so keep data.path. To read other "
                "text, name it in data.train.validation."
            )

    def write_files(self, folder: Path) -> None:
        if self._given is not None:
            write_tokenizer(folder, self._given)
