"""Conversations as a dataset in which only the assistant's tokens are scored."""

import datetime
import itertools
import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

import oarlock
from oarlock.io.records.formats import TEXT_FORMATS, Format
from oarlock.io.records.streams import read_text
from oarlock.text.datasets.base import IGNORED, TextDataset
from oarlock.text.datasets.chat.conversations import ChatFields
from oarlock.text.datasets.chat.examples import ChatSplit, tokenize_conversations
from oarlock.text.datasets.preparation import TRAINED_TOKENIZER
from oarlock.text.datasets.sources import Location, check_settings_apply, find_sources, per_path
from oarlock.text.tokenizers import Pretrained, Tokenizer, load_tokenizer

log = logging.getLogger(__name__)

PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\n\n' }}"
    "{% endfor %}"
    "{{ 'Assistant:\n' if add_generation_prompt }}"
)


class Chat(TextDataset):
    """A dataset of conversations, in which the assistant's turns are scored.

    docs/text-data.md describes the arguments. Lists have an entry for each path.
    """

    def __init__(
        self,
        path: Location | list[Location] | None = None,
        length: int = 1024,
        tokenizer: str | Tokenizer | None = None,
        *,
        held_out: float = 0.02,
        validation: Location | list[Location | None] | None = None,
        weights: list[float] | None = None,
        repeats: list[float] | None = None,
        names: str | list[str | None] | None = None,
        format: Format | list[Format | None] | None = None,
        subset: str | list[str | None] | None = None,
        encoding: str | list[str | None] | None = None,
        field: str | list[str | None] | None = None,
        prompt_field: str | list[str | None] | None = None,
        response_field: str | list[str | None] | None = None,
        system: str | list[str | None] | None = None,
        template: str | None = None,
        date: str | None = None,
        pack: bool = False,
        pad_to: int = 8,
    ) -> None:
        if length < 1 or pad_to < 1 or not 0 <= held_out < 1:
            raise ValueError("length and pad_to should be above 0, and held_out from 0 to below 1")
        path = self.default_path() if path is None else path
        if path is None or tokenizer is None:
            raise oarlock.InputError("Chat data needs a path and a tokenizer.")
        sources = find_sources(
            path,
            names=names,
            validation=validation,
            format=format,
            subset=subset,
            encoding=encoding,
        )
        check_settings_apply(sources, {"encoding": (encoding, TEXT_FORMATS)})
        self.check([source.name for source in sources], weights, repeats)
        given = {
            "field": field,
            "prompt_field": prompt_field,
            "response_field": response_field,
            "system": system,
        }
        columns = (per_path(key, value, len(sources)) for key, value in given.items())
        layouts = list(itertools.starmap(ChatFields, zip(*columns, strict=True)))
        if any(bool(x.prompt) != bool(x.response) or (x.field and x.prompt) for x in layouts):
            raise oarlock.InputError(
                "Give both prompt_field and response_field, or else field, or none of them."
            )
        made = _with_template(tokenizer, template)
        parts = {}
        if date is not None:
            if made.date is None:
                raise oarlock.InputError("date has no effect: the chat template writes none.")
            made.date = datetime.date.fromisoformat(date).isoformat()
        for source, layout in zip(sources, layouts, strict=True):
            train = held = tokenize_conversations(source.name, source.train, layout, made)
            numbers = np.arange(len(train.index))
            if source.validation:
                held = tokenize_conversations(source.name, source.validation, layout, made)
                apart = np.arange(len(held.index))
            else:
                # The examples of one conversation stay together.
                owners = train.firsts.whole().cumsum() - 1
                chosen = _spread(int(owners.max(initial=-1)) + 1, held_out)
                apart = numbers[np.isin(owners, chosen)]
                numbers = np.delete(numbers, apart)
            parts[source.name] = (
                ChatSplit(train, numbers, length, pack, source.name),
                ChatSplit(held, apart, length, pack, f"{source.name}, validation")
                if source.validation or held_out
                else None,
            )
        self._length = length
        self._pad_to = length if pack else pad_to
        facts = {"vocabulary": made.size, "end_of_text": made.end_of_text, "prompt": None}
        super().__init__(parts, weights, repeats, made, facts)

    def _width(self, longest: int) -> int:
        return min(self._length, -(-longest // self._pad_to) * self._pad_to)

    def describe(self, sample: Mapping[str, Tensor]) -> str:
        """The text, with what is scored in double brackets."""
        tokens = sample["tokens"].tolist()
        labels = sample["labels"].tolist()
        starts = sample["positions"] == 0 if "positions" in sample else [False] * len(tokens)
        marked = []
        for place, (token, label) in enumerate(zip(tokens, labels, strict=True)):
            if not place or starts[place] or labels[place - 1] == IGNORED:
                marked.append((False, token))
            if label != IGNORED:
                marked.append((True, label))
        runs = [(k, [t for _, t in run]) for k, run in itertools.groupby(marked, lambda m: m[0])]
        if not runs[-1][0]:  # Padding repeats the last token.
            while len(runs[-1][1]) > 0 and runs[-1][1][-1] == tokens[-1]:
                runs[-1][1].pop()
        return "".join(f"[[{self._decode(ids)}]]" if k else self._decode(ids) for k, ids in runs)


def _spread(count: int, fraction: float) -> NDArray[np.int64]:
    """Evenly, because such files are often sorted by subject."""
    held = min(count, max(1, round(count * fraction))) if fraction else 0
    return np.arange(1, held + 1) * count // max(held, 1) - 1


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _with_template(choice: str | Tokenizer, template: str | None) -> Pretrained:
    is_named = isinstance(choice, str | Path) and not TRAINED_TOKENIZER.fullmatch(str(choice))
    tokenizer = load_tokenizer(str(choice)) if is_named else choice
    if not isinstance(tokenizer, Pretrained):
        raise oarlock.InputError(
            "Chat data needs a Hugging Face tokenizer: a name on the hub, or a folder."
        )
    if template is not None:
        text = template if _is_jinja(template) else read_text(Path(template))
        if not _is_jinja(text):
            raise oarlock.InputError(f"{template} is not a Jinja template.")
        return tokenizer.with_template(text)
    if tokenizer.has_chat_template:
        return tokenizer
    log.info("The tokenizer has no chat template, so turns are headed 'User:' and 'Assistant:'.")
    start = "" if tokenizer.start is None else tokenizer.decode([tokenizer.start])
    return tokenizer.with_template(start + PLAIN_TEMPLATE)
