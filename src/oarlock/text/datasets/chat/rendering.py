"""Finds where a template has put each text of a conversation, by rendering it with tags in them.

Gives a conversation the form in which its template writes all of it.
"""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import oarlock
from oarlock.text.tokenizers import Pretrained

Messages = Sequence[dict[str, Any]]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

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


class AnchoredText(NamedTuple):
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
    for key in REASONING_KEYS:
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


def render_with_anchors(
    messages: Messages, tools: Any, tokenizer: Pretrained, asks: bool = False
) -> AnchoredText:
    tags: list[Anchor] = []
    tagged = [_tagged(message, number, tags) for number, message in enumerate(messages)]
    text = tokenizer.render(tagged, asks, tools)
    places: dict[Anchor, int] = {}
    removed = 0
    for tag in _TAG.finditer(text):
        # A call's name may come again in its result.
        places.setdefault(Anchor(int(tag[1]), tag[2], int(tag[3])), tag.start() - removed)
        removed += len(tag[0])
    return AnchoredText(_TAG.sub("", text), places, [tag for tag in tags if tag not in places])


Message = dict[str, Any]

_WHAT = {"c": "the text", "r": "the reasoning", "t": "a tool call"}
_ADVICE = "Give one that writes it in data.train.template"


def _with_arguments_as_text(message: Message) -> Message:
    def call_with_text(call: Message) -> Message:
        function = dict(call.get("function", call))
        function["arguments"] = json.dumps(function.get("arguments", {}), ensure_ascii=False)
        return call | {"function": function} if "function" in call else function

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(call_with_text, calls))} if calls else message


def _with_null_beside_calls(message: Message) -> Message:
    is_only_calls = message.get("tool_calls") and not message["content"]
    return message | {"content": None} if is_only_calls else message


def _with_every_name_for_reasoning(message: Message) -> Message:
    thoughts = next(filter(None, map(message.get, REASONING_KEYS)), None)
    return message | dict.fromkeys(REASONING_KEYS, thoughts) if thoughts else message


def _with_parts(message: Message) -> Message:
    text = message["content"]
    return message if text is None else message | {"content": [{"type": "text", "text": text}]}


_CHANGES: tuple[Callable[[Message], Message], ...] = (
    _with_arguments_as_text,
    _with_null_beside_calls,
    _with_every_name_for_reasoning,
    _with_parts,
)


def _forms(messages: Messages) -> Iterator[Messages]:
    """Yields the record's own first, and then those with ever more changes."""
    yield messages
    changes = [change for change in _CHANGES if list(map(change, messages)) != messages]
    for count in range(1, len(changes) + 1):
        for chosen in itertools.combinations(changes, count):
            form = messages
            for change in chosen:
                form = list(map(change, form))
            yield form


def _prints_python(messages: Messages, text: str) -> bool:
    """Whether the template wants a call's arguments as text, and has printed a dict instead."""
    calls = (call for message in messages for call in message.get("tool_calls") or ())
    given = (call.get("function", call).get("arguments") for call in calls)
    return any(isinstance(each, dict) and each and repr(each) in text for each in given)


def _first_loss(messages: Messages, found: AnchoredText) -> Anchor | None:
    """Templates may leave out what the assistant thought, or said beside a call, earlier on."""

    def may_go(anchor: Anchor) -> bool:
        message = messages[anchor.message]
        is_aside = anchor.kind == "r" or (anchor.kind == "c" and message.get("tool_calls"))
        return bool(is_aside) and anchor.message < len(messages) - 1

    return next((anchor for anchor in found.lost if not may_go(anchor)), None)


def fit_to_template(
    messages: Messages, tools: Any, tokenizer: Pretrained
) -> tuple[Messages, AnchoredText]:
    """Returns the first form that loses nothing, or refuses for the one that gets furthest."""
    causes = []
    losses = []
    for form in _forms(messages):
        try:
            text = tokenizer.render(form, tools=tools)
            found = render_with_anchors(form, tools, tokenizer)
        except oarlock.InputError as error:
            causes.append(str(error))
            continue
        if lost := _first_loss(form, found):
            losses.append(lost)
        elif _prints_python(form, text):
            causes.append(f"the chat template writes a call's arguments as Python does. {_ADVICE}")
        elif found.text != text:
            causes.append("the chat template reads the messages, so their turns cannot be found")
        else:
            return form, found
    if not losses:
        raise oarlock.InputError(causes[0])
    lost = max(losses, key=lambda anchor: anchor.message)
    raise oarlock.InputError(
        f"the chat template leaves out {_WHAT[lost.kind]} of message {lost.message + 1}, which is "
        f"the {messages[lost.message]['role']}'s. {_ADVICE}"
    )


def check_tools_rendered(messages: Messages, tools: Any, tokenizer: Pretrained, text: str) -> None:
    """Or the model would learn to call what it was never shown."""
    if tools and tokenizer.render(messages) == text:
        raise oarlock.InputError(
            "the chat template leaves out tools. Give one that writes them in data.train.template"
        )
