"""Any tokenizer that `transformers` loads, with its chat template."""

import contextlib
import copy
import datetime
import functools
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import oarlock
from oarlock.extras import import_extra
from oarlock.text.tokenizers.base import END_OF_TEXT, Message, TokenIds, Tokenizer
from oarlock.text.tokenizers.markers import Markers

_USUAL_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
# For templates that write the date, or the data would differ from day to day.
_TODAY = datetime.datetime(2024, 7, 26)


class Pretrained(Tokenizer):
    def __init__(self, inner: Any) -> None:
        self._inner, self.size = inner, max(inner.get_vocab().values()) + 1
        self._backend = getattr(inner, "backend_tokenizer", None)
        if self._backend is not None:
            self._backend.no_truncation()
            self._backend.no_padding()
        added = inner.added_tokens_decoder.items()
        self._added = {token.content: n for n, token in added if token.content.strip()}
        ends = [inner.eos_token_id, inner.sep_token_id, *map(self._added.get, _USUAL_ENDS)]
        self.end_of_text = next((end for end in ends if end is not None), None)
        marked, bare = inner.encode("a"), inner.encode("a", add_special_tokens=False)
        self.start = marked[0] if bare and marked[0] != bare[0] else None

    @classmethod
    def load(cls, name_or_path: str | os.PathLike[str]) -> "Pretrained":
        name = os.fspath(name_or_path)
        if Path(name).is_absolute() and not Path(name).exists():
            raise oarlock.InputError(f"There is no tokenizer at {name}.")
        transformers = import_extra("transformers", "text", f"The tokenizer {name}")
        is_file = Path(name).is_file()
        try:
            if is_file and not Path(name).with_name("tokenizer_config.json").exists():
                inner = transformers.PreTrainedTokenizerFast(tokenizer_file=name)
            else:
                source = Path(name).parent if is_file else name
                inner = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        except Exception as error:  # The Rust library raises nothing more specific.
            cause = repr(error) if isinstance(error, KeyError) else str(error).strip()
            cause = cause.partition("\n")[0].rstrip(".")
            hint = " Give bytes, characters, bpe, a name on the Hugging Face hub or a folder."
            raise oarlock.InputError(
                f"Cannot load the tokenizer '{name}': {cause}.{'' if Path(name).exists() else hint}"
            ) from error
        if len(inner) <= len(inner.added_tokens_decoder):
            raise oarlock.InputError(f"{name} has no tokenizer files.")
        return cls(inner)

    def encode(self, text: str) -> TokenIds:
        return np.array(self._inner.encode(text, add_special_tokens=False, verbose=False), np.int64)

    def encode_batch(self, texts: list[str]) -> Sequence[TokenIds | list[int]]:
        if self._backend is None:
            return super().encode_batch(texts)
        return [e.ids for e in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_with_places(self, texts: list[str]) -> list[tuple[list[int], list[tuple[int, int]]]]:
        """Each text's ids, and the characters at which each of them begins and ends."""
        if self._backend is None:
            raise oarlock.InputError("Chat data needs a tokenizer that has a tokenizer.json.")
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)
        markers = self._markers
        return [
            markers.encode(text) if markers.has_disguise(text) else (found.ids, found.offsets)
            for text, found in zip(texts, encodings, strict=True)
        ]

    def as_plain_text(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        """Returns messages whose typed markers `encode_with_places` will keep as text."""
        return [self._markers.disguised(message) for message in messages]

    @functools.cached_property
    def _markers(self) -> Markers:
        """Its special tokens, and any other added ones with which the template frames a turn."""
        turns = [{"role": role, "content": "?"} for role in ("user", "assistant", "user")]
        frames = ""
        with contextlib.suppress(oarlock.InputError):
            frames = self.render(turns, asks=True) if self.has_chat_template else ""
        # Some frame only the turns of tools.
        frames += "".join(re.findall(r"<[^<>\s]*tool[^<>\s]*>", str(self._inner.chat_template)))
        added = self._inner.added_tokens_decoder.values() if self._backend else ()
        markers = [t.content for t in added if t.special or t.content in frames]
        return Markers(self._backend, [marker for marker in markers if marker.strip()])

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode(list(map(int, ids)), clean_up_tokenization_spaces=False)

    def definition(self) -> str:
        if self._backend is None:
            return json.dumps([type(self._inner).__name__, self._inner.get_vocab()], sort_keys=True)
        return self._backend.to_str()

    def save(self, folder: str | os.PathLike[str]) -> None:
        self._inner.save_pretrained(folder)

    @property
    def template_inputs(self) -> str:
        """All that `render` depends on, but for the messages."""
        return repr([self._inner.chat_template, sorted(self._inner.special_tokens_map.items())])

    @property
    def has_chat_template(self) -> bool:
        return bool(self._inner.chat_template)

    def with_template(self, template: str) -> "Pretrained":
        inner = copy.deepcopy(self._inner)
        inner.chat_template = template
        if inner.eos_token is None and self.end_of_text is not None:
            inner.eos_token = self.decode([self.end_of_text])
        return Pretrained(inner)

    def render(self, messages: Sequence[Message], asks: bool = False, tools: Any = None) -> str:
        """With `asks`, the text goes on to where the assistant's answer begins."""
        try:
            return self._inner.apply_chat_template(
                list(messages),
                tools,
                tokenize=False,
                add_generation_prompt=asks,
                strftime_now=_TODAY.strftime,
            )
        except Exception as error:  # A template can raise anything.
            raise oarlock.InputError(f"The chat template fails: {error}") from error

    def chat_prompt(self, messages: Sequence[Message]) -> TokenIds:
        if not self.has_chat_template:
            return super().chat_prompt(messages)
        text = self.render(self.as_plain_text(messages), asks=True)
        if self._markers.has_disguise(text):
            return np.array(self._markers.encode(text)[0], np.int64)
        return self.encode(text)

    @functools.cached_property
    def special_token(self) -> re.Pattern[str]:
        """Matches one, with any space before it."""
        longest_first = sorted(self._added, key=len, reverse=True)
        return re.compile(rf"\s*({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    @functools.cached_property
    def stops(self) -> set[int]:
        stops = super().stops | {self._added[end] for end in _USUAL_ENDS[:2] if end in self._added}
        if self.has_chat_template:
            turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "\ue000"}]
            if closing := self.special_token.match(self.render(turns).rpartition("\ue000")[2]):
                stops.add(self._added[closing[1]])
        return stops
