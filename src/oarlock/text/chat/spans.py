"""Finds what the assistant says in a templated conversation, though the template marks nothing."""

from os.path import commonprefix
from typing import Any, NamedTuple

import oarlock
from oarlock.text.chat.conversations import Conversation
from oarlock.text.tokenizers import Pretrained

_STAND_IN = "\ue000?\ue001"


class Rendered(NamedTuple):
    text: str
    spans: list[tuple[int, int]]
    """The characters of each of the assistant's turns, with the token that ends it."""


def rendered(conversation: Conversation, tokenizer: Pretrained) -> Rendered:
    try:
        return _rendered(conversation.messages, conversation.tools, tokenizer)
    except oarlock.InputError as error:
        raise conversation.record.error(str(error).removesuffix(".")) from None


def _rendered(messages: list[dict[str, Any]], tools: Any, tokenizer: Pretrained) -> Rendered:
    """A turn is where the text differs from one that has a stand-in for it.

    To compare the texts of ever longer beginnings would not do: some templates rewrite earlier
    turns, or move the system message to the last.
    """
    text, spans = tokenizer.render(messages, tools=tools), []
    ending = ""
    for number, message in enumerate(messages):
        if message["role"] != "assistant":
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


def _shared(one: str, other: str) -> int:
    """The length of their common beginning."""
    return len(one) if other.startswith(one) else len(commonprefix([one, other]))  # noqa: RUF071
