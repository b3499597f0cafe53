"""Wraps any tokenizer that `transformers` loads, together with its chat template.

Besides encoding and decoding, this module answers the questions that chat data and generation have
about a template, such as which token ends the assistant's turn. It finds the answers by rendering
small dummy conversations.
"""

import contextlib
import copy
import datetime
import functools
import importlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import oarlock
from oarlock.extras import import_extra
from oarlock.text.tokenizers.base import END_OF_TEXT, Message, Span, TokenIds, Tokenizer, Tools
from oarlock.text.tokenizers.markers import MarkerEscaper, any_of

# Generation stops at these tokens if the tokenizer has them, even if its `eos_token` is another.
_ALWAYS_STOPS = (END_OF_TEXT, "<|end_of_text|>")
# If a tokenizer declares no end-of-text token, the first of these that it has is used as one.
_USUAL_END_TOKENS = (*_ALWAYS_STOPS, "</s>", "<eos>", "[SEP]", "<|eos|>")
# The content of dummy messages. No template writes this private-use character by itself.
_PLACEHOLDER = "\ue000"
_GENERATION_BLOCK = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_STRFTIME_DIRECTIVE = re.compile(r"%-?[a-zA-Z]")


class _TemplateFraming(NamedTuple):
    """What a chat template writes around the messages of two questions and their answers."""

    before_first_question: str = ""
    before_first_answer: str = ""
    after_first_answer: str = ""
    before_last_answer: str = ""
    after_last_answer: str = ""


class Pretrained(Tokenizer):
    """A Hugging Face tokenizer. `inner` is the object that `AutoTokenizer` has loaded."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self.size = max(inner.get_vocab().values()) + 1
        # The backend is the underlying Rust tokenizer. A pure-Python tokenizer has no backend.
        self._backend = getattr(inner, "backend_tokenizer", None)
        if self._backend is not None:
            self._backend.no_truncation()
            self._backend.no_padding()
            _decode_without_subword_prefix(self._backend)
        self._added_tokens: dict[str, int] = {
            token.content: token_id
            for token_id, token in inner.added_tokens_decoder.items()
            if token.content.strip()
        }
        usual_ends = map(self._added_tokens.get, _USUAL_END_TOKENS)
        ends = [inner.eos_token_id, inner.sep_token_id, *usual_ends]
        self.end_of_text = next((end for end in ends if end is not None), None)
        # Many tokenizers declare a start token that they never add, so see what this one does.
        with_special = inner.encode("a")
        plain = inner.encode("a", add_special_tokens=False)
        self.start = with_special[0] if plain and with_special[0] != plain[0] else None

    @classmethod
    def load(cls, name_or_path: str | os.PathLike[str]) -> "Pretrained":
        """Loads a tokenizer by its name on the hub, its folder or its `tokenizer.json`."""
        name = os.fspath(name_or_path)
        path = Path(name)
        if path.is_absolute() and not path.exists():
            raise oarlock.InputError(f"There is no tokenizer at {name}.")
        transformers = import_extra("transformers", "text", f"The tokenizer {name}")
        is_file = path.is_file()
        try:
            revision = oarlock.hub_revision(name)
            if is_file and not path.with_name("tokenizer_config.json").exists():
                inner = transformers.PreTrainedTokenizerFast(tokenizer_file=name)
            else:
                inner = transformers.AutoTokenizer.from_pretrained(
                    path.parent if is_file else name, trust_remote_code=False, revision=revision
                )
        except Exception as error:  # The Rust library raises nothing more specific.
            cause = repr(error) if isinstance(error, KeyError) else str(error).strip()
            cause = cause.partition("\n")[0].rstrip(".")
            message = f"Cannot load the tokenizer '{name}': {cause}."
            if not path.exists():
                message += (
                    " Give bytes, characters, bpe, a name on the Hugging Face hub or a folder."
                )
            raise oarlock.InputError(message) from error
        if len(inner) <= len(inner.added_tokens_decoder):
            raise oarlock.InputError(f"{name} has no tokenizer files.")
        return cls(inner)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the tokenizer's files, with its chat template."""
        self._inner.save_pretrained(folder)

    def definition(self) -> str:
        """Returns the `tokenizer.json`, or if there is none, the class and the vocabulary."""
        if self._backend is None:
            return json.dumps([type(self._inner).__name__, self._inner.get_vocab()], sort_keys=True)
        return self._backend.to_str()

    def encode(self, text: str) -> TokenIds:
        """Returns a text's ids, without adding special tokens."""
        return np.array(self._inner.encode(text, add_special_tokens=False, verbose=False), np.int64)

    def encode_batch(self, texts: list[str]) -> Sequence[TokenIds | list[int]]:
        """Encodes several texts, on all cores if the tokenizer is written in Rust."""
        if self._backend is None:
            return super().encode_batch(texts)
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def encode_with_offsets(self, texts: list[str]) -> list[tuple[list[int], list[Span]]]:
        """Returns the ids of each rendered conversation, and each token's span in that text.

        Markers that `escape_markers` has escaped are encoded as plain text.
        """
        if self._backend is None:
            raise oarlock.InputError("Chat data needs a tokenizer that has a tokenizer.json.")
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)
        escaper = self._escaper
        return [
            escaper.encode(text) if escaper.has_escapes(text) else (encoding.ids, encoding.offsets)
            for text, encoding in zip(texts, encodings, strict=True)
        ]

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of some ids, with any special tokens written out."""
        return self._inner.decode(list(map(int, ids)), clean_up_tokenization_spaces=False)

    @property
    def added_ids(self) -> list[int]:
        """The sorted ids of the special and other added tokens, except those that are blank."""
        return sorted(self._added_tokens.values())

    @functools.cached_property
    def special_token_pattern(self) -> re.Pattern[str]:
        """A pattern for an added token after any white space. Its group 1 is the token."""
        return re.compile(rf"\s*({any_of(self._added_tokens)})")

    @functools.cached_property
    def stops(self) -> set[int]:
        """The ids that end a text, and the one that ends the assistant's turn."""
        added = self._added_tokens
        stops = super().stops | {added[token] for token in _ALWAYS_STOPS if token in added}
        markers, _ = self.turn_ending
        if markers:
            stops.add(added[markers[-1]])
        return stops

    @property
    def has_chat_template(self) -> bool:
        """Whether the tokenizer has a chat template."""
        return bool(self._inner.chat_template)

    @property
    def template_fingerprint(self) -> str:
        """Everything that `render` depends on apart from its arguments, for a cache key."""
        tokens = sorted(self._inner.special_tokens_map.items())
        return repr([self._inner.chat_template, tokens, self.date])

    def with_template(self, template: str) -> "Pretrained":
        """Returns a copy of this tokenizer that has another chat template."""
        inner = copy.deepcopy(self._inner)
        inner.chat_template = template
        if inner.eos_token is None and self.end_of_text is not None:  # The template may write it.
            inner.eos_token = self.decode([self.end_of_text])
        return Pretrained(inner)

    def with_end_of_text(self, token: int) -> "Pretrained":
        """Returns a copy of this tokenizer whose texts end with `token`, one of `added_ids`."""
        inner = copy.deepcopy(self._inner)
        inner.eos_token = inner.added_tokens_decoder[token]
        return Pretrained(inner)

    def render(self, messages: Sequence[Message], asks: bool = False, tools: Tools = None) -> str:
        """Applies the chat template to a conversation, and returns the text.

        With `asks`, the text ends with the generation prompt, after which the assistant answers.
        """
        try:
            return self._inner.apply_chat_template(
                list(messages),
                tools,
                tokenize=False,
                add_generation_prompt=asks,
                chat_template=self._template_source(tools),
            )
        except Exception as error:  # A template can raise anything.
            raise oarlock.InputError(f"The chat template fails: {error}") from error

    def chat_prompt(self, messages: Sequence[Mapping[str, Any]]) -> TokenIds:
        """Returns the ids of a conversation, up to where the assistant's next answer begins."""
        if not self.has_chat_template:
            return super().chat_prompt(messages)
        text = self.render(self.escape_markers(messages), asks=True)
        if self._escaper.has_escapes(text):
            ids, _ = self._escaper.encode(text)
            return np.array(ids, np.int64)
        return self.encode(text)

    def escape_markers(self, messages: Sequence[Mapping[str, Any]]) -> list[Message]:
        """Returns copies of the messages, with chat markers such as `<|im_end|>` escaped.

        A marker that a user or a tool has typed is then encoded as plain text. The assistant's
        messages are left as they are.
        """
        return [self._escaper.escape(message) for message in messages]

    @functools.cached_property
    def _escaper(self) -> MarkerEscaper:
        """The escaper of the special tokens, and of other added tokens that delimit turns."""
        framing = ""
        if self.has_chat_template:
            turns = [{"role": role, "content": "?"} for role in ("user", "assistant", "user")]
            with contextlib.suppress(oarlock.InputError):
                framing = self.render(turns, asks=True)
        # Some tokens frame only the turns of tools, which the dummy conversation does not have.
        framing += "".join(re.findall(r"<[^<>\s]*tool[^<>\s]*>", str(self._inner.chat_template)))
        added = self._inner.added_tokens_decoder.values() if self._backend else ()
        markers = [token.content for token in added if token.special or token.content in framing]
        return MarkerEscaper(self._backend, [marker for marker in markers if marker.strip()])

    @functools.cached_property
    def date(self) -> str | None:
        """The date that the template writes, or None if it writes none.

        By default it is the day on which the run first started, so that a resumed run gets the same
        tokens. A caller may assign another date, in ISO format.
        """
        if "strftime_now" not in str(self._inner.chat_template):
            return None
        return oarlock.pinned("the date", lambda: datetime.date.today().isoformat())

    def _template_source(self, tools: Tools) -> str:
        """Returns the chat template, changed to write `date` instead of today's date.

        `transformers` offers no way to replace its function `strftime_now`, so a Jinja macro of the
        same name is put in front of the template.
        """
        template: str = self._inner.get_chat_template(None, tools)
        if self.date is None:
            return template
        day = datetime.date.fromisoformat(self.date)
        directives = sorted(set(_STRFTIME_DIRECTIVE.findall(template)))
        filters = "".join(f" | replace({each!r}, {day.strftime(each)!r})" for each in directives)
        macro = "{% macro strftime_now(form) %}{{ form" + filters + " }}{% endmacro %}"
        return f"{macro}\n{template}"

    def generation_spans(self, messages: Sequence[Message], tools: Tools) -> list[Span] | None:
        """Returns the spans of the rendered text that the template marks as the assistant's.

        A template marks them with `{% generation %}` blocks. Most templates have no such blocks,
        and the result is then None.
        """
        template = self._template_source(tools)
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

    def turn_markers(self) -> set[int]:
        """Returns the added tokens that the template writes around turns, and the `stops`."""
        framing_ids = set(self.encode("".join(self._framing)).tolist())
        return (framing_ids & set(self._added_tokens.values())) | self.stops

    @functools.cached_property
    def turn_ending(self) -> tuple[list[str], str]:
        """The markers that end the assistant's last turn, and what the template writes after them.

        For ChatML this is `(["<|im_end|>"], "\\n")`. Usually there is one marker. A further marker
        counts only if it also follows an earlier answer, and does not occur before the first
        answer. This rules out a marker that opens the next turn.
        """
        framing = self._framing
        opening = framing.before_first_question + framing.before_first_answer
        rest = framing.after_last_answer
        markers: list[str] = []
        while match := self.special_token_pattern.match(rest):
            marker = match[1]
            ends_earlier_turn = framing.after_first_answer.startswith("".join(markers) + marker)
            if markers and (not ends_earlier_turn or marker in opening):
                break
            markers.append(marker)
            rest = rest[match.end() :]
        return markers, rest

    @functools.cached_property
    def _framing(self) -> _TemplateFraming:
        """What the template writes around dummy messages, or empty strings if it rejects them."""
        # Some templates take content only as a list of parts.
        for content in (_PLACEHOLDER, [{"type": "text", "text": _PLACEHOLDER}]):
            turns = [{"role": role, "content": content} for role in ("user", "assistant") * 2]
            with contextlib.suppress(oarlock.InputError):
                parts = self.render(turns).split(_PLACEHOLDER)
                if len(parts) == len(turns) + 1:
                    return _TemplateFraming(*parts)
        return _TemplateFraming()


def _decode_without_subword_prefix(backend: Any) -> None:
    """Makes a byte-level decoder drop the mark, such as `##`, of tokens that continue a word.

    A BPE model may have such a mark, but the byte-level decoder would write it out as text.
    """
    prefix = getattr(backend.model, "continuing_subword_prefix", None)
    if not prefix:
        return
    tokenizers = importlib.import_module("tokenizers")
    decoders = tokenizers.decoders
    if isinstance(backend.decoder, decoders.ByteLevel):
        # An added token, such as `### Answer`, may begin with the mark without continuing a word.
        added = [token.content for token in backend.get_added_tokens_decoder().values()]
        exceptions = any_of(token for token in added if token.startswith(prefix))
        mark = tokenizers.Regex(rf"\A(?!(?:{exceptions})\z){re.escape(prefix)}(?=.)")
        backend.decoder = decoders.Sequence([decoders.Replace(mark, ""), backend.decoder])
