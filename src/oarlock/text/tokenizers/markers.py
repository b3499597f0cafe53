"""Keeps a marker such as `<|im_end|>` plain text where a user or a tool has typed it.

A tokenizer finds its special tokens anywhere in a text, so a message could end its own turn and
forge the next. Typed markers are therefore disguised before the template adds the real ones. Such a
text is encoded by a copy of the tokenizer that knows the real ones under other names. A disguise or
a name differs from its marker in the first character only, so no offset moves.
"""

import functools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from oarlock.text.tokenizers.base import Message

# Unicode's two planes for private use.
_FIRST_DISGUISE = 0x100000
_FIRST_NAME = 0xF0000


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class MarkerEscaper:
    def __init__(self, backend: Any, markers: list[str]) -> None:
        self._backend = backend
        self._names = {m: chr(_FIRST_NAME + n) + m[1:] for n, m in enumerate(markers)}
        self._disguises = {m: chr(_FIRST_DISGUISE + n) + m[1:] for n, m in enumerate(markers)}
        self._typed = {disguise: marker for marker, disguise in self._disguises.items()}
        self._any_marker = _any_of(markers)
        self._any_disguise = _any_of(self._typed)

    def disguised(self, message: Message) -> dict[str, Any]:
        """The assistant's own markers stay tokens, because the model is to learn to write them."""
        content = message.get("content")
        if message.get("role") == "assistant" or not isinstance(content, str):
            return dict(message)
        return {**message, "content": _replaced(content, self._any_marker, self._disguises)}

    def has_disguise(self, text: str) -> bool:
        return not text.isascii() and bool(self._any_disguise.search(text))

    def encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Returns the ids of a text that has disguises, and the characters of each."""
        twin, original_ids = self._twin
        text = _replaced(text, self._any_marker, self._names)
        text = _replaced(text, self._any_disguise, self._typed)
        encoding = twin.encode(text, add_special_tokens=False)
        return [original_ids.get(token, token) for token in encoding.ids], encoding.offsets

    @functools.cached_property
    def _twin(self) -> tuple[Any, dict[int, int]]:
        """The copy numbers its added tokens anew, so it comes with a map back."""
        definition = json.loads(self._backend.to_str())
        added = definition["added_tokens"]
        for token in added:
            token["content"] = self._names.get(token["content"], token["content"])
        twin = type(self._backend).from_str(json.dumps(definition))
        return twin, {twin.token_to_id(token["content"]): token["id"] for token in added}


def _replaced(text: str, pattern: re.Pattern[str], replacements: Mapping[str, str]) -> str:
    return pattern.sub(lambda match: replacements[match[0]], text)
