"""What `Preferences` and `Prompts` have in common: a sample for each record, kept in the cache."""

import abc
import hashlib
import json
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import oarlock
from oarlock.io.records import read_nullable_records
from oarlock.io.records.fields import FieldSelector, Record
from oarlock.io.records.formats import TEXT_FORMATS, DataFile, Format
from oarlock.io.records.streams import ReadCallbacks
from oarlock.text.datasets.base import TextDataset
from oarlock.text.datasets.chat.conversations import messages_and_tools
from oarlock.text.datasets.chat.dataset import hold_out, load_chat_tokenizer
from oarlock.text.datasets.preparation import TRAINED_TOKENIZER, prepare
from oarlock.text.datasets.sources import Location, check_settings_apply, find_sources
from oarlock.text.datasets.token_files import FileArray
from oarlock.text.tokenizers import Pretrained, Tokenizer, load_tokenizer
from oarlock.text.tokenizers.base import Message, Tools

log = logging.getLogger(__name__)

Entry = dict[str, Any]
"""What the cache keeps of a record, as JSON. Its `ids` are those of the prompt."""

_INDEX_DTYPE = np.dtype([("end", "<i8"), ("prompt", "<i4"), ("longest", "<i4")])


class RecordDataset(TextDataset):
    """A dataset that turns each record with a prompt into one sample.

    Where `path` is a list, an argument that is a list has an entry for each path. The arguments
    that are not described here mean what they do for `Chat`.

    Args:
        length: The most tokens in a sequence. A record whose prompt is as long is left out.
        prompt_field: The field that holds the prompt, as a text or as a list of messages.
        chat: Whether a prompt that is a text is a user's message. By default a text in the field
            `prompt` is continued as it is, and one in any other field is a message if the
            tokenizer has a chat template.
    """

    _pads = False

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
        prompt_field: str | None = None,
        chat: bool | None = None,
        system: str | None = None,
        template: str | None = None,
    ) -> None:
        if length < 2 or not 0 <= held_out < 1:
            raise ValueError("length should be above 1, and held_out from 0 to below 1")
        if path is None:
            path = self.default_path()
        if path is None or tokenizer is None:
            raise oarlock.InputError("This data needs a path and a tokenizer.")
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
        self._length = length
        self._prompt_field = prompt_field
        self._chat = chat
        self._system = system
        self._tokenizer = _load_tokenizer(tokenizer, template, bool(chat))

        splits = {}
        for source in sources:
            train = self._read(source.name, source.train)
            held = train
            if source.validation:
                held = self._read(source.name, source.validation)
                train_indices = np.arange(len(train))
                held_indices = np.arange(len(held))
            else:
                train_indices, held_indices = hold_out(train.prompt_numbers(), held_out)
            train_split = _Split(train, train_indices, length, source.name, self._to_sample)
            held_split = None
            if source.validation or held_out:
                held_name = f"{source.name}, validation"
                held_split = _Split(held, held_indices, length, held_name, self._to_sample)
            splits[source.name] = train_split, held_split
        facts = {"vocabulary": self._tokenizer.size, "end_of_text": self._tokenizer.end_of_text}
        super().__init__(splits, weights, repeats, self._tokenizer, facts)

    @abc.abstractmethod
    def _selector(self) -> FieldSelector:
        """Returns which fields to read."""

    @abc.abstractmethod
    def _to_entry(self, record: Record, selector: FieldSelector) -> Entry | str:
        """Tokenises a record, or returns the reason to leave it out."""

    @abc.abstractmethod
    def _to_sample(self, entry: Entry) -> dict[str, Any]:
        """Returns the sample for an entry of the cache."""

    def _is_message(self, field: str) -> bool:
        """Returns whether a text in this field is a user's message."""
        if self._chat is not None:
            return self._chat
        return field != "prompt" and self._tokenizer.has_chat_template

    def _conversation(self, record: Record, messages: list[Message]) -> tuple[list[Message], Tools]:
        """Returns a prompt's messages with their system message, and the record's tools."""
        return messages_and_tools(messages, record, self._system)

    def _encode_text(self, record: Record, text: str) -> list[int]:
        if self._system is not None:
            raise record.error("system has no effect on a plain text. Add data.train.chat=true")
        tokenizer = self._tokenizer
        start = [] if tokenizer.start is None else [tokenizer.start]
        try:
            return start + tokenizer.encode(text).tolist()
        except oarlock.InputError as error:
            raise record.error(str(error).removesuffix(".")) from None

    def _encode_messages(
        self, record: Record, messages: list[Message], tools: Tools, asks: bool
    ) -> list[int]:
        tokenizer = self._tokenizer
        if not isinstance(tokenizer, Pretrained) or not tokenizer.has_chat_template:
            raise record.error(
                "it has messages, but the tokenizer has no chat template. Give one in "
                "data.train.template, or add data.train.chat=true for a plain one"
            )
        try:
            text = tokenizer.render(tokenizer.escape_markers(messages), asks, tools)
        except oarlock.InputError as error:
            raise record.error(str(error).removesuffix(".")) from None
        [(ids, _)] = tokenizer.encode_with_offsets([record.as_text(text, "its text")])
        return ids

    def _read(self, name: str, files: list[DataFile]) -> "_Entries":
        """Returns the entries of some files, and caches them the first time."""

        def build(folder: Path, callbacks: ReadCallbacks) -> dict[str, object]:
            digest = hashlib.sha256()
            with (
                (folder / "entries").open("wb") as entries,
                (folder / "index").open("wb") as index,
                (folder / "prompts").open("wb") as prompts,
            ):
                for entry in self._entries_of(files, callbacks):
                    data = json.dumps(entry).encode()
                    entries.write(data)
                    digest.update(data)
                    prompt = len(entry["ids"])
                    longest = prompt + max(map(len, entry.get("answers", [[]])))
                    index.write(np.array((entries.tell(), prompt, longest), _INDEX_DTYPE).data)
                    prompts.write(hashlib.sha256(repr(entry["ids"]).encode()).digest()[:8])
            return {"digest": digest.hexdigest()}

        tokenizer = self._tokenizer
        template = getattr(tokenizer, "template_fingerprint", None)
        settings = [self._prompt_field, self._chat, self._system]
        key = ["records", self._selector().choices, *settings, tokenizer.fingerprint, template]
        folder, notes = prepare(f"Tokenising {name}", key, files, build)
        return _Entries(folder, notes["digest"])

    def _entries_of(self, files: list[DataFile], callbacks: ReadCallbacks) -> Iterator[Entry]:
        selector = self._selector()
        left_out: dict[str, list[str]] = {}
        is_empty = True
        for file in files:
            for record in read_nullable_records(file, selector, callbacks, header=True):
                entry = self._to_entry(record, selector)
                if isinstance(entry, str):
                    left_out.setdefault(entry, []).append(record.where)
                else:
                    is_empty = False
                    yield entry
        if is_empty:
            cause = f"only records with {' or '.join(left_out)}" if left_out else "no records"
            raise oarlock.InputError(f"{files[0].path}: it has {cause}.")
        for reason, places in left_out.items():
            callbacks.warn(
                f"Records with {reason} were left out: {len(places):,}. The first is {places[0]}."
            )


def _load_tokenizer(choice: str | Tokenizer, template: str | None, is_chat: bool) -> Tokenizer:
    if template is not None or is_chat:
        return load_chat_tokenizer(choice, template)
    if isinstance(choice, Tokenizer):
        return choice
    if TRAINED_TOKENIZER.fullmatch(str(choice)):
        raise oarlock.InputError(
            f"The tokenizer '{choice}' is made from a corpus. Name the folder of the model's."
        )
    return load_tokenizer(str(choice))


class _Entries:
    """The cached entries of some files."""

    def __init__(self, folder: Path, digest: str) -> None:
        self.digest = digest
        self.index = FileArray.from_file(folder / "index", _INDEX_DTYPE)
        self._data = FileArray.from_file(folder / "entries", np.uint8)
        self._prompt_hashes = FileArray.from_file(folder / "prompts", np.int64)

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, number: int) -> Entry:
        ends = self.index.numpy()["end"]
        start = ends[number - 1] if number else 0
        return json.loads(self._data.numpy()[start : ends[number]].tobytes())

    def prompt_numbers(self) -> NDArray[np.int64]:
        """Numbers the distinct prompts in the order in which they first occur."""
        hashes = self._prompt_hashes.numpy()
        _, firsts, numbers = np.unique(hashes, return_index=True, return_inverse=True)
        return firsts.argsort().argsort()[numbers]


class _Split:
    """The training or validation samples of one source."""

    def __init__(
        self,
        entries: _Entries,
        selected: NDArray[np.int64],
        length: int,
        name: str,
        to_sample: Callable[[Entry], dict[str, Any]],
    ) -> None:
        index = entries.index.numpy()[selected]
        is_kept = index["prompt"] < length
        if not len(index):
            raise oarlock.InputError(
                f"{name}: no prompt is left. To hold none out, set vars.held_out=0 and "
                "data.validation=null."
            )
        if not is_kept.any():
            raise oarlock.InputError(f"{name}: every prompt has {length} tokens or more.")
        self._entries = entries
        self._selected = selected[is_kept]
        self._to_sample = to_sample
        self._length = length
        dropped = int((~is_kept).sum())
        truncated = int((index["longest"][is_kept] > length).sum())
        if dropped or truncated:
            log.warning(
                "%s",
                f"{name}: at a length of {length} tokens, {dropped:,} of {len(index):,} records "
                f"are left out and {truncated:,} are truncated. The longest has "
                f"{index['longest'].max():,}.",
            )

    def __len__(self) -> int:
        return len(self._selected)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._to_sample(self._entries[self._selected[index]])

    def fingerprint(self) -> str:
        """Returns a text that changes if the records, their number or their truncation do."""
        return f"{self._entries.digest}, {len(self)} of {self._length}"

    def summary(self) -> str:
        """Returns the number of records, for the log."""
        return f"{len(self):,} records"
