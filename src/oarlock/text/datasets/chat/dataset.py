"""`Chat`, the dataset for fine-tuning on conversations."""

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

# This is the template for a tokenizer that has none of its own.
_PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\n\n' }}"
    "{% endfor %}"
    "{{ 'Assistant:\n' if add_generation_prompt }}"
)


class Chat(TextDataset):
    """A dataset of conversations, in which the assistant's turns are scored.

    Where `path` is a list, an argument that is a list has an entry for each path. The arguments
    that are not described here mean what they do for `Corpus`.

    Args:
        length: The most tokens in a sample. Longer conversations are truncated.
        tokenizer: A Hugging Face tokenizer, or its name or folder.
        held_out: The fraction of conversations to validate on, if a source has no validation files.
        field: The field of a record that holds its list of messages.
        prompt_field: The field that holds the prompt, or several that are joined with `+`.
        response_field: The field that holds the response.
        system: A system message for the records that have none.
        template: A Jinja chat template, or a file that holds one, to use in place of the
            tokenizer's own.
        date: The date that the template writes, as in `2025-01-31`. By default it is the day on
            which the run first started.
        pack: Whether to put several conversations in each sample. Attention then stays within each
            conversation.
        pad_to: Without `pack`, the length of a batch is rounded up to a multiple of this.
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
        if path is None:
            path = self.default_path()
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
        all_fields = _fields_per_source(len(sources), field, prompt_field, response_field, system)

        tokenizer = load_chat_tokenizer(tokenizer, template)
        if date is not None:
            if tokenizer.date is None:
                raise oarlock.InputError("date has no effect: the chat template writes none.")
            tokenizer.date = datetime.date.fromisoformat(date).isoformat()

        splits = {}
        for source, fields in zip(sources, all_fields, strict=True):
            train = tokenize_conversations(source.name, source.train, fields, tokenizer)
            if source.validation:
                held = tokenize_conversations(source.name, source.validation, fields, tokenizer)
                train_indices = np.arange(len(train.index))
                held_indices = np.arange(len(held.index))
            else:
                held = train
                conversations = train.is_first.numpy().cumsum() - 1
                train_indices, held_indices = hold_out(conversations, held_out)
            train_split = ChatSplit(train, train_indices, length, pack, source.name)
            held_split = None
            if source.validation or held_out:
                held_name = f"{source.name}, validation"
                held_split = ChatSplit(held, held_indices, length, pack, held_name)
            splits[source.name] = train_split, held_split

        self._length = length
        self._pad_to = length if pack else pad_to
        facts = {"vocabulary": tokenizer.size, "end_of_text": tokenizer.end_of_text, "prompt": None}
        super().__init__(splits, weights, repeats, tokenizer, facts)

    def _padded_length(self, longest: int) -> int:
        rounded_up = (longest + self._pad_to - 1) // self._pad_to * self._pad_to
        return min(self._length, rounded_up)

    def describe(self, sample: Mapping[str, Tensor]) -> str:
        """Returns a sample's text, with the scored parts in [[double brackets]]."""
        tokens = sample["tokens"].tolist()
        labels = sample["labels"].tolist()
        starts = sample["positions"] == 0 if "positions" in sample else [False] * len(tokens)
        # A scored token is taken from the labels, and any other from the tokens.
        flagged = []
        for offset, (token, label) in enumerate(zip(tokens, labels, strict=True)):
            if offset == 0 or starts[offset] or labels[offset - 1] == IGNORED:
                flagged.append((False, token))
            if label != IGNORED:
                flagged.append((True, label))
        runs = [
            (is_scored, [token for _, token in run])
            for is_scored, run in itertools.groupby(flagged, key=lambda pair: pair[0])
        ]
        last_is_scored, last_run = runs[-1]
        if not last_is_scored:
            while last_run and last_run[-1] == tokens[-1]:  # Padding repeats the last token.
                last_run.pop()
        return "".join(
            f"[[{self._decode(ids)}]]" if is_scored else self._decode(ids)
            for is_scored, ids in runs
        )


def _fields_per_source(
    count: int, field: object, prompt_field: object, response_field: object, system: object
) -> list[ChatFields]:
    """Returns the settings for each of `count` sources. Each argument is one value or a list."""
    settings = zip(
        per_path("field", field, count),
        per_path("prompt_field", prompt_field, count),
        per_path("response_field", response_field, count),
        per_path("system", system, count),
        strict=True,
    )
    all_fields = list(itertools.starmap(ChatFields, settings))
    for fields in all_fields:
        if bool(fields.prompt) != bool(fields.response) or (fields.field and fields.prompt):
            raise oarlock.InputError(
                "Give both prompt_field and response_field, or else field, or none of them."
            )
    return all_fields


def hold_out(
    conversation_of_example: NDArray[np.int64], fraction: float
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Returns the indices of the examples to train on, and of those to validate on.

    The examples of one conversation stay together. The held-out conversations are taken at even
    intervals, and not from the end, because chat files are often sorted by subject.
    """
    count = int(conversation_of_example.max(initial=-1)) + 1
    held_count = min(count, max(1, round(count * fraction))) if fraction else 0
    held_conversations = np.arange(1, held_count + 1) * count // max(held_count, 1) - 1
    is_held = np.isin(conversation_of_example, held_conversations)
    indices = np.arange(len(conversation_of_example))
    return indices[~is_held], indices[is_held]


def load_chat_tokenizer(choice: str | Tokenizer, template: str | None) -> Pretrained:
    """Loads the tokenizer that the setting `choice` names, and makes sure that it has a template.

    The user's `template` comes first, then the tokenizer's own, and then `_PLAIN_TEMPLATE`.
    """
    is_loadable = isinstance(choice, str | Path) and not TRAINED_TOKENIZER.fullmatch(str(choice))
    tokenizer = load_tokenizer(str(choice)) if is_loadable else choice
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
    return tokenizer.with_template(start + _PLAIN_TEMPLATE)


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
