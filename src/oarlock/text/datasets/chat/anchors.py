"""Finds where a template has put each text of a conversation, by rendering it with tags in them."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from oarlock.text.tokenizers import Pretrained

Messages = Sequence[dict[str, Any]]

REASONING = ("reasoning_content", "reasoning", "thinking")

# Letters and digits pass through every filter, and through JSON.
_TAG = re.compile(r"zq7x(\d+)([crt])(\d+)x7qz")
# Templates trim text and look at the markup around it, so a tag goes inside those.
_TRAILING = re.compile(r"(?:\s|<[^<>]{1,40}>)*\Z")
_END_OF_THOUGHTS = re.compile(r"\s*</think>")
_LOOKS_BACK = 400


class Anchor(NamedTuple):
    message: int
    kind: str
    """`c` for content, `r` for reasoning and `t` for a tool call."""
    number: int


class Anchored(NamedTuple):
    text: str
    places: dict[Anchor, int]
    """Where each text ends, or the name of each call."""
    lost: list[Anchor]

    def of(self, message: int) -> list[int]:
        return sorted(place for anchor, place in self.places.items() if anchor.message == message)


def _tagged_text(text: str, anchor: Anchor, tags: list[Anchor]) -> str:
    end = _TRAILING.search(text, max(0, len(text) - _LOOKS_BACK)).start()  # type: ignore[union-attr]
    if not end and not (end := len(text.rstrip())):
        return text
    tags.append(anchor)
    return "{}zq7x{}{}{}x7qz{}".format(text[:end], *anchor, text[end:])


def _tagged(message: dict[str, Any], number: int, tags: list[Anchor]) -> dict[str, Any]:
    tagged = dict(message)
    content = message.get("content")
    text = content[0]["text"] if isinstance(content, list) else content or ""
    thoughts = ""
    if message["role"] == "assistant" and (end := _END_OF_THOUGHTS.search(text)):
        thoughts = text[: end.start()]
        if thoughts.strip() != "<think>":
            thoughts = _tagged_text(thoughts, Anchor(number, "r", 0), tags)
        thoughts += end[0]
        text = text[end.end() :]
    text = thoughts + _tagged_text(text, Anchor(number, "c", 0), tags)
    if content:
        tagged["content"] = [content[0] | {"text": text}] if isinstance(content, list) else text
    for key in REASONING:
        if isinstance(message.get(key), str):
            tagged[key] = _tagged_text(message[key], Anchor(number, "r", 1), tags)
    if message.get("tool_calls"):
        calls = enumerate(message["tool_calls"])
        tagged["tool_calls"] = [_tagged_call(c, Anchor(number, "t", n), tags) for n, c in calls]
    return tagged


def _tagged_call(call: dict[str, Any], anchor: Anchor, tags: list[Anchor]) -> dict[str, Any]:
    """Some templates write the arguments and not the name, so their first text has a tag too."""
    function = dict(call.get("function", call))
    function["name"] = _tagged_text(function["name"], anchor, tags)
    if isinstance(arguments := function.get("arguments"), dict):
        for key in [key for key, value in arguments.items() if isinstance(value, str)][:1]:
            function["arguments"] = arguments | {key: _tagged_text(arguments[key], anchor, tags)}
    return call | {"function": function} if "function" in call else function


def anchored(messages: Messages, tools: Any, tokenizer: Pretrained, asks: bool = False) -> Anchored:
    tags: list[Anchor] = []
    tagged = [_tagged(message, number, tags) for number, message in enumerate(messages)]
    text = tokenizer.render(tagged, asks, tools)
    places: dict[Anchor, int] = {}
    removed = 0
    for tag in _TAG.finditer(text):
        # A call's name may come again in its result.
        places.setdefault(Anchor(int(tag[1]), tag[2], int(tag[3])), tag.start() - removed)
        removed += len(tag[0])
    return Anchored(_TAG.sub("", text), places, [tag for tag in tags if tag not in places])
