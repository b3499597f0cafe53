"""Keeps a chat marker such as `<|im_end|>` plain text where a user or a tool has typed it.

A tokenizer finds its special tokens anywhere in a text, so a message could end its own turn and
forge the next. This module prevents that in three steps:

1. Before the template is applied, each marker that was typed in a message is escaped.
2. The template adds the real markers. In the rendered text the real markers are renamed, and the
   escaped markers get their original spelling back.
3. A copy of the tokenizer, which knows the markers only by their new names, encodes the text. It
   sees the typed markers as ordinary characters.

Escaping and renaming each replace only the first character of a marker, so no offset moves.
"""

import functools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from oarlock.text.tokenizers.base import Message, Span

# The replacement characters come from Unicode's two planes for private use.
_FIRST_ESCAPE_CHARACTER = 0x100000
_FIRST_RENAME_CHARACTER = 0xF0000


class MarkerEscaper:
    """Escapes chat markers in messages, and encodes the rendered text that has such escapes.

    Args:
        backend: A `Tokenizer` of the `tokenizers` library.
        markers: The tokens of `backend` that a message must not be able to forge.
    """

    def __init__(self, backend: Any, markers: list[str]) -> None:
        self._backend = backend
        self._renamed = _replace_first_characters(markers, _FIRST_RENAME_CHARACTER)
        self._escaped = _replace_first_characters(markers, _FIRST_ESCAPE_CHARACTER)
        self._unescaped = {escaped: marker for marker, escaped in self._escaped.items()}
        self._marker_pattern = re.compile(any_of(markers))
        self._escape_pattern = re.compile(any_of(self._unescaped))

    def escape(self, message: Mapping[str, Any]) -> Message:
        """Returns a copy of a message, with the markers in its content escaped.

        The assistant's own markers stay tokens, because the model is to learn to write them.
        """
        content = message.get("content")
        if message.get("role") == "assistant" or not isinstance(content, str):
            return dict(message)
        return {**message, "content": _substitute(content, self._marker_pattern, self._escaped)}

    def has_escapes(self, text: str) -> bool:
        """Returns whether a rendered text has an escaped marker, and so needs `encode`."""
        return not text.isascii() and bool(self._escape_pattern.search(text))

    def encode(self, text: str) -> tuple[list[int], list[Span]]:
        """Returns the ids of a text that has escaped markers, and each token's span in the text."""
        backend, original_ids = self._renamed_backend
        text = _substitute(text, self._marker_pattern, self._renamed)
        text = _substitute(text, self._escape_pattern, self._unescaped)
        encoding = backend.encode(text, add_special_tokens=False)
        return [original_ids.get(token, token) for token in encoding.ids], encoding.offsets

    @functools.cached_property
    def _renamed_backend(self) -> tuple[Any, dict[int, int]]:
        """A copy of the tokenizer whose markers are renamed, and a map back to the original ids.

        The map is needed because the copy may give its added tokens other ids.
        """
        definition = json.loads(self._backend.to_str())
        added = definition["added_tokens"]
        for token in added:
            token["content"] = self._renamed.get(token["content"], token["content"])
        backend = type(self._backend).from_str(json.dumps(definition))
        return backend, {backend.token_to_id(token["content"]): token["id"] for token in added}


def any_of(texts: Iterable[str]) -> str:
    """Returns a regular expression that matches any of the texts, and prefers the longest."""
    longest_first = sorted(texts, key=len, reverse=True)
    return "|".join(map(re.escape, longest_first)) or "(?!)"  # The latter never matches.


def _replace_first_characters(markers: list[str], first_code_point: int) -> dict[str, str]:
    return {marker: chr(first_code_point + n) + marker[1:] for n, marker in enumerate(markers)}


def _substitute(text: str, pattern: re.Pattern[str], replacements: Mapping[str, str]) -> str:
    return pattern.sub(lambda match: replacements[match[0]], text)
