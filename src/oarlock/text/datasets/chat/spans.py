"""Finds what the assistant says in a templated conversation, though the template marks nothing."""

from os.path import commonprefix
from typing import Any, NamedTuple

import oarlock
from oarlock.text.datasets.chat.conversations import Conversation, is_answer
from oarlock.text.tokenizers import Pretrained

_STAND_IN = "\ue000?\ue001"


class Rendered(NamedTuple):
    text: str
    spans: list[tuple[int, int]]
    """The characters of each of the assistant's turns, with the token that ends it."""


def rendered(conversation: Conversation, tokenizer: Pretrained) -> Rendered:
    try:
        messages = tokenizer.as_plain_text(conversation.messages)
        text, spans = _rendered(messages, conversation.tools, tokenizer)
    except oarlock.InputError as error:
        raise conversation.record.error(str(error).removesuffix(".")) from None
    return Rendered(conversation.record.as_text(text, "its text"), spans)


def _rendered(messages: list[dict[str, Any]], tools: Any, tokenizer: Pretrained) -> Rendered:
    """A turn is where the text differs from one that has a stand-in for it.

    To compare the texts of ever longer beginnings would not do: some templates rewrite earlier
    turns, or move the system message to the last.
    """
    text, spans = tokenizer.render(messages, tools=tools), []
    _refuse_lost_tools(text, messages, tools, tokenizer)
    ending = ""
    for number, message in enumerate(messages):
        if not is_answer(message):
            _refuse_lost_message(text, messages, number, tools, tokenizer)
            continue
        other = [
            *messages[:number],
            {"role": "assistant", "content": _STAND_IN},
            *messages[number + 1 :],
        ]
        before, found, after = tokenizer.render(other, tools=tools).partition(_STAND_IN)
        if not found:
            raise oarlock.InputError(f"the chat template leaves out message {number + 1}")
        start = _shared(before, text)
        end = max(start, len(text) - _shared(after[::-1], text[::-1]))
        # What follows the prompt is the model's to write, such as an empty block of thoughts.
        prompt = tokenizer.render(messages[:number], True, tools) if number else before
        if len(prompt) < start and text.startswith(prompt):
            is_prompted = prompt != tokenizer.render(messages[:number], False, tools)
            start = len(prompt) if is_prompted else start
        if closing := tokenizer.special_token.match(text, end):
            end = closing.end()
        elif number == len(messages) - 1 and tokenizer.end_of_text is not None:
            ending = tokenizer.decode([tokenizer.end_of_text])
            end = len(text + ending)
        else:
            end = len(text) - len(text[end:].lstrip("\n"))
        spans.append((start, end))
    return Rendered(text + ending, spans)


def _refuse_lost_message(
    text: str, messages: list[dict[str, Any]], number: int, tools: Any, tokenizer: Pretrained
) -> None:
    """A template may change a message's text, as by quoting it, but has to depend on it."""
    message = messages[number]
    if message["content"].strip() not in text:
        other = [*messages[:number], message | {"content": _STAND_IN}, *messages[number + 1 :]]
        if tokenizer.render(other, tools=tools) == text:
            raise oarlock.InputError(
                f"the chat template leaves out message {number + 1}, of the role "
                f"{message['role']}. Give one that writes it in data.train.template"
            )


def _refuse_lost_tools(
    text: str, messages: list[dict[str, Any]], tools: Any, tokenizer: Pretrained
) -> None:
    """Or the model would learn to answer with nothing, or to call what it was never shown."""
    advice = "Give one that writes them in data.train.template"
    if any(message.get("tool_calls") for message in messages):
        without = [{k: v for k, v in message.items() if k != "tool_calls"} for message in messages]
        if tokenizer.render(without, tools=tools) == text:
            raise oarlock.InputError(f"the chat template leaves out tool_calls. {advice}")
    if tools and tokenizer.render(messages) == text:
        raise oarlock.InputError(f"the chat template leaves out tools. {advice}")


def _shared(one: str, other: str) -> int:
    """The length of their common beginning."""
    return len(one) if other.startswith(one) else len(commonprefix([one, other]))  # noqa: RUF071
