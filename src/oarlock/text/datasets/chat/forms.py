"""Gives a conversation the form in which its template writes all of it."""

import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

import oarlock
from oarlock.text.datasets.chat.anchors import REASONING, Anchor, Anchored, Messages, anchored
from oarlock.text.tokenizers import Pretrained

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
    thoughts = next(filter(None, map(message.get, REASONING)), None)
    return message | dict.fromkeys(REASONING, thoughts) if thoughts else message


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


def _first_loss(messages: Messages, found: Anchored) -> Anchor | None:
    """Templates may leave out what the assistant thought, or said beside a call, earlier on."""

    def may_go(anchor: Anchor) -> bool:
        message = messages[anchor.message]
        is_aside = anchor.kind == "r" or (anchor.kind == "c" and message.get("tool_calls"))
        return bool(is_aside) and anchor.message < len(messages) - 1

    return next((anchor for anchor in found.lost if not may_go(anchor)), None)


def fitted(messages: Messages, tools: Any, tokenizer: Pretrained) -> tuple[Messages, Anchored]:
    """Returns the first form that loses nothing, or refuses for the one that gets furthest."""
    causes = []
    losses = []
    for form in _forms(messages):
        try:
            text = tokenizer.render(form, tools=tools)
            found = anchored(form, tools, tokenizer)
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


def refuse_lost_tools(messages: Messages, tools: Any, tokenizer: Pretrained, text: str) -> None:
    """Or the model would learn to call what it was never shown."""
    if tools and tokenizer.render(messages) == text:
        raise oarlock.InputError(
            "the chat template leaves out tools. Give one that writes them in data.train.template"
        )
