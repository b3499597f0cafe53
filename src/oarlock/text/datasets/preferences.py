"""`Preferences`, the dataset of a prompt with a chosen and a rejected answer."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from oarlock.io.records.fields import FieldSelector, Record
from oarlock.text.datasets.base import IGNORED
from oarlock.text.datasets.chat.conversations import text_or_messages
from oarlock.text.datasets.records import Entry, RecordDataset
from oarlock.text.groups import group_of
from oarlock.text.tokenizers.base import Message

_PROMPT_FIELDS = ("prompt", "question", "instruction", "input")
_ANSWER_FIELDS = ("chosen", "rejected")
_Turns = str | list[Message]


class Preferences(RecordDataset):
    """A dataset of records with `prompt`, `chosen` and `rejected`, each a text or messages.

    Without a `prompt`, that is whatever the two answers begin with. A sample is a group of two
    sequences, the chosen one first, which `collate_groups` makes into batches. Its `reference` is
    for the task to fill in.
    """

    def _selector(self) -> FieldSelector:
        fields = [self._prompt_field] if self._prompt_field else _PROMPT_FIELDS
        choices: list[tuple[str, ...]] = [(field, *_ANSWER_FIELDS) for field in fields]
        if not self._prompt_field:
            choices.append(_ANSWER_FIELDS)
        return FieldSelector(choices, ["system", "system_prompt", "tools"], takes_all=True)

    def _to_entry(self, record: Record, selector: FieldSelector) -> Entry | str:
        *prompt_fields, _, _ = selector.find_choice(record.values) or ()
        chosen, rejected = (text_or_messages(record, field) for field in _ANSWER_FIELDS)
        if type(chosen) is not type(rejected):
            raise record.error("one of 'chosen' and 'rejected' is a text, and one has messages")
        if chosen == rejected:
            return "two equal answers"
        field = prompt_fields[0] if prompt_fields else "prompt"
        prompt = text_or_messages(record, field) if prompt_fields else ""
        if isinstance(chosen, str) and isinstance(prompt, str) and not self._is_message(field):
            assert isinstance(rejected, str)
            if not prompt_fields:
                _check_no_prompt_is_lost(record, chosen)
            if not (prompt or chosen[: _common_length(chosen, rejected)].strip()):
                return "an empty prompt"
            prompt_ids, sequences = self._encode_texts(record, prompt, [chosen, rejected])
        else:
            prompt_ids, sequences = self._encode_chats(record, prompt, [chosen, rejected])
        # A token may span the end of the prompt, and then belongs to the answer.
        shared = min(_common_length(prompt_ids, sequence) for sequence in sequences)
        if not shared:
            return "an empty prompt"
        answers = [sequence[shared:] for sequence in sequences]
        if not all(answers):
            return "an empty answer"
        return {"ids": prompt_ids[:shared], "answers": answers}

    def _encode_texts(
        self, record: Record, prompt: str, answers: list[str]
    ) -> tuple[list[int], list[list[int]]]:
        """Returns the ids of the prompt, and of the prompt with each answer and the end token."""
        end = self._tokenizer.end_of_text
        sequences = [self._encode_text(record, prompt + answer) for answer in answers]
        sequences = [ids if end is None or ids[-1:] == [end] else [*ids, end] for ids in sequences]
        if not prompt:
            prompt = answers[0][: _common_length(*answers)].removesuffix(" ")
        return self._encode_text(record, prompt), sequences

    def _encode_chats(
        self, record: Record, prompt: _Turns, answers: list[_Turns]
    ) -> tuple[list[int], list[list[int]]]:
        """Returns the ids of the prompt's messages, and of the conversation with each answer."""
        first, second = (_as_messages(answer, "assistant") for answer in answers)
        shared = _common_length(first, second)
        turns = _as_messages(prompt, "user") if prompt else []
        if any(message["role"] == "user" for message in first[:shared]):
            # The answers are whole conversations, so a prompt beside them has to be a repeat.
            written = {message["content"].strip() for message in first[:shared]}
            if any(message["content"].strip() not in written for message in turns):
                raise record.error("its answers begin with a user's turn that is not its prompt")
            turns = first[:shared]
            first = first[shared:]
            second = second[shared:]
        if not turns:
            raise record.error("it has no prompt, and its answers share no turn of the user's")
        encoded = []
        for answer in ([], first, second):
            messages, tools = self._conversation(record, [*turns, *answer])
            encoded.append(self._encode_messages(record, messages, tools, asks=not answer))
        return encoded[0], encoded[1:]

    def _to_sample(self, entry: Entry) -> dict[str, Any]:
        room = self._length - len(entry["ids"])
        group = group_of(entry["ids"], [answer[:room] for answer in entry["answers"]])
        return group | {"reference": torch.zeros(2, device="cpu")}

    def describe(self, sample: Mapping[str, torch.Tensor]) -> str:
        """Returns a sample's prompt, and then each answer in [[double brackets]]."""
        targets = sample["targets"]
        prompt_length = int((targets[0] != IGNORED).nonzero()[0]) + 1
        prompt = self._decode(sample["tokens"][0, :prompt_length].tolist())
        chosen, rejected = (self._decode(row[row != IGNORED].tolist()) for row in targets)
        return f"{prompt}\nchosen: [[{chosen}]]\nrejected: [[{rejected}]]"


def _check_no_prompt_is_lost(record: Record, chosen: str) -> None:
    """Raises if a record without a known prompt has several words in a field that is left out."""
    for name, value in record.values.items():
        is_words = isinstance(value, str) and " " in value.strip()
        if is_words and name not in _ANSWER_FIELDS and value.strip() not in chosen:
            raise record.error(
                f"it has no 'prompt'. If that is '{name}', add data.train.prompt_field={name}"
            )


def _as_messages(turns: _Turns, role: str) -> list[Message]:
    return [{"role": role, "content": turns}] if isinstance(turns, str) else turns


def _common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
