"""`Prompts`, the dataset from which a model samples completions to be rewarded."""

import json
from collections.abc import Mapping
from typing import Any

import torch

from oarlock.io.records.fields import FieldSelector, Record
from oarlock.text.datasets.chat.conversations import text_or_messages
from oarlock.text.datasets.records import Entry, RecordDataset

_PROMPT_FIELDS = ("prompt", "question", "problem", "instruction")
_HINT = "Name the prompt's in data.train.prompt_field."


class Prompts(RecordDataset):
    """A dataset of records with a `prompt`, which is a text or a list of messages.

    A sample has the prompt's ids as `tokens`, shaped `[1, length]`, and a `record`. That is a JSON
    text with the `prompt` and the record's other `fields`, such as its answer.
    """

    def _selector(self) -> FieldSelector:
        fields = [self._prompt_field] if self._prompt_field else _PROMPT_FIELDS
        choices = [(field,) for field in fields]
        return FieldSelector(choices, ["system", "system_prompt", "tools"], _HINT, takes_all=True)

    def _to_entry(self, record: Record, selector: FieldSelector) -> Entry | str:
        [field] = selector.find_choice(record.values) or ()
        prompt = text_or_messages(record, field)
        if not prompt:
            return "an empty prompt"
        if isinstance(prompt, str) and not self._is_message(field):
            ids = self._encode_text(record, prompt)
        else:
            turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            if turns[-1]["role"] == "assistant":
                raise record.error(f"'{field}' ends with the assistant's turn, so it asks nothing")
            prompt, tools = self._conversation(record, turns)
            ids = self._encode_messages(record, prompt, tools, asks=True)

        def as_json(value: object) -> str:
            """Spells out what JSON has no type for, such as a date."""
            return record.as_text(value, "a field") if isinstance(value, bytes) else str(value)

        fields = {name: value for name, value in record.values.items() if name != field}
        text = json.dumps({"prompt": prompt, "fields": fields}, default=as_json)
        return {"ids": ids, "record": text}

    def _to_sample(self, entry: Entry) -> dict[str, Any]:
        return {"tokens": torch.tensor([entry["ids"]], device="cpu"), "record": entry["record"]}

    def describe(self, sample: Mapping[str, Any]) -> str:
        """Returns a sample's prompt as the model gets it, and then its other fields."""
        fields = json.loads(sample["record"])["fields"]
        return f"{self._decode(sample['tokens'][0].tolist())}\n{fields}"
