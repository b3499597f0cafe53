"""Any tokenizer that `transformers` loads, with its chat template."""

import contextlib
import copy
import datetime
import functools
import importlib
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
from oarlock.text.tokenizers.markers import MarkerEscaper

_USUAL_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_STAND_IN = "\ue000"
_GENERATION_BLOCK = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_DIRECTIVE = re.compile(r"%-?[a-zA-Z]")


class Pretrained(Tokenizer):
    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self.size = max(inner.get_vocab().values()) + 1
        self._backend = getattr(inner, "backend_tokenizer", None)
        if self._backend is not None:
            self._backend.no_truncation()
            self._backend.no_padding()
        added = inner.added_tokens_decoder.items()
        self._added = {token.content: n for n, token in added if token.content.strip()}
        ends = [inner.eos_token_id, inner.sep_token_id, *map(self._added.get, _USUAL_ENDS)]
        self.end_of_text = next((end for end in ends if end is not None), None)
        marked = inner.encode("a")
        bare = inner.encode("a", add_special_tokens=False)
        self.start = marked[0] if bare and marked[0] != bare[0] else None

    @classmethod
    def load(cls, name_or_path: str | os.PathLike[str]) -> "Pretrained":
        name = os.fspath(name_or_path)
        if Path(name).is_absolute() and not Path(name).exists():
            raise oarlock.InputError(f"There is no tokenizer at {name}.")
        transformers = import_extra("transformers", "text", f"The tokenizer {name}")
        is_file = Path(name).is_file()
        try:
            how = {"trust_remote_code": False, "revision": oarlock.hub_revision(name)}
            if is_file and not Path(name).with_name("tokenizer_config.json").exists():
                inner = transformers.PreTrainedTokenizerFast(tokenizer_file=name)
            else:
                source = Path(name).parent if is_file else name
                inner = transformers.AutoTokenizer.from_pretrained(source, **how)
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
    def _markers(self) -> MarkerEscaper:
        """Its special tokens, and any other added ones with which the template frames a turn."""
        turns = [{"role": role, "content": "?"} for role in ("user", "assistant", "user")]
        frames = ""
        with contextlib.suppress(oarlock.InputError):
            frames = self.render(turns, asks=True) if self.has_chat_template else ""
        # Some frame only the turns of tools.
        frames += "".join(re.findall(r"<[^<>\s]*tool[^<>\s]*>", str(self._inner.chat_template)))
        added = self._inner.added_tokens_decoder.values() if self._backend else ()
        markers = [t.content for t in added if t.special or t.content in frames]
        return MarkerEscaper(self._backend, [marker for marker in markers if marker.strip()])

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
        tokens = sorted(self._inner.special_tokens_map.items())
        return repr([self._inner.chat_template, tokens, self.date])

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
                chat_template=self._template(tools),
            )
        except Exception as error:  # A template can raise anything.
            raise oarlock.InputError(f"The chat template fails: {error}") from error

    @functools.cached_property
    def date(self) -> str | None:
        """The day that the template writes, if any: by default that of the run's first start."""
        if "strftime_now" not in str(self._inner.chat_template):
            return None
        return oarlock.pinned("the date", lambda: datetime.date.today().isoformat())

    def _template(self, tools: Any) -> str:
        """The library takes no function for the date, so a macro hides its own."""
        template: str = self._inner.get_chat_template(None, tools)
        if self.date is None:
            return template
        day = datetime.date.fromisoformat(self.date)
        directives = sorted(set(_DIRECTIVE.findall(template)))
        filters = "".join(f" | replace({each!r}, {day.strftime(each)!r})" for each in directives)
        return (
            f"{{% macro strftime_now(form) %}}{{{{ form{filters} }}}}{{% endmacro %}}\n{template}"
        )

    def marked_spans(self, messages: Sequence[Message], tools: Any) -> list[tuple[int, int]] | None:
        """Returns the characters in the template's `generation` blocks, or None if it has none."""
        template = self._template(tools)
        if not _GENERATION_BLOCK.search(template):
            return None
        templates = importlib.import_module("transformers.utils.chat_template_utils")
        _, (spans,) = templates.render_jinja_template(
            [list(messages)],
            tools,
            chat_template=template,
            return_assistant_tokens_mask=True,
            **self._inner.special_tokens_map,
        )
        return spans

    @property
    def added_ids(self) -> list[int]:
        return sorted(self._added.values())

    def turn_markers(self) -> set[int]:
        """Returns the added tokens that the template writes around a question and its answer."""
        return (
            set(self.encode("".join(self._exchanges)).tolist()) & set(self._added.values())
            | self.stops
        )

    @functools.cached_property
    def _exchanges(self) -> list[str]:
        """What the template writes before, between and after two questions and their answers."""
        for content in (_STAND_IN, [{"type": "text", "text": _STAND_IN}]):
            turns = [{"role": role, "content": content} for role in ("user", "assistant") * 2]
            with contextlib.suppress(oarlock.InputError):
                if len(parts := self.render(turns).split(_STAND_IN)) == 5:
                    return parts
        return [""] * 5

    @functools.cached_property
    def closing(self) -> tuple[list[str], str]:
        """The markers that end the assistant's last turn, and what the template writes after them.

        There are several if the next ones also end an earlier turn, and are in no prompt.
        """
        start, prompt, earlier, _, rest = self._exchanges
        markers: list[str] = []
        while marker := self.special_token.match(rest):
            is_more = (
                earlier.startswith("".join(markers) + marker[1]) and marker[1] not in start + prompt
            )
            if markers and not is_more:
                break
            markers.append(marker[1])
            rest = rest[marker.end() :]
        return markers, rest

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
        stops.update(self._added[marker] for marker in self.closing[0][-1:])
        return stops
