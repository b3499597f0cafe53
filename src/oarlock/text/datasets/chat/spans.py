"""Finds what the model has to produce in a templated conversation, whether or not that is marked.

A turn starts where the template's prompt for it ends, and ends where the template ends a last turn.
Templates rewrite earlier turns, so texts are compared only from a message's own anchor onwards.
"""

import contextlib
import functools
from collections.abc import Iterator
from os.path import commonprefix
from typing import Any, NamedTuple

import oarlock
from oarlock.text.datasets.chat.conversations import Conversation, is_answer
from oarlock.text.datasets.chat.rendering import (
    Anchor,
    AnchoredText,
    Messages,
    check_tools_rendered,
    fit_to_template,
    render_with_anchors,
)
from oarlock.text.tokenizers import Pretrained

Span = tuple[int, int]

_QUESTION = {"role": "user", "content": "Why"}
_ANSWER = {"role": "assistant", "content": "Thus"}


class RenderedExample(NamedTuple):
    text: str
    spans: list[Span]
    """The characters of each of the assistant's turns, with the token that ends it."""
    has_unmarked: bool
    """Whether the template's `generation` blocks leave out something that the assistant says."""
    is_first: bool = False
    """Whether it is the first example of its conversation."""


def render_examples(conversation: Conversation, tokenizer: Pretrained) -> list[RenderedExample]:
    """Returns the whole conversation, and a beginning of it for each turn that would be cut there.

    Many templates keep reasoning only in the last turn. Such a turn is learnt where it is the last.
    """
    try:
        messages = tokenizer.as_plain_text(conversation.messages)
        examples = list(_examples(messages, conversation.tools, tokenizer))
    except oarlock.InputError as error:
        raise conversation.record.error(str(error).removesuffix(".")) from None
    for example in examples:
        conversation.record.as_text(example.text, "its text")
    return [examples[0]._replace(is_first=True), *examples[1:]]


def _examples(messages: Messages, tools: Any, tokenizer: Pretrained) -> Iterator[RenderedExample]:
    left = [number for number, message in enumerate(messages) if is_answer(message)]
    while left:
        form, found = fit_to_template(messages, tools, tokenizer)
        check_tools_rendered(form, tools, tokenizer, found.text)
        cut = {anchor.message for anchor in found.lost}
        if whole := [number for number in left if number not in cut]:
            yield _Turns(form, found, tools, tokenizer).scored(whole)
        left = [number for number in left if number in cut]
        messages = messages[: max(left, default=0) + 1]


@functools.lru_cache(maxsize=16)
def _has_prompt(tokenizer: Pretrained) -> bool:
    """Whether the template adds anything when asked for the start of the assistant's turn."""
    try:
        form, _ = fit_to_template([_QUESTION, _ANSWER], None, tokenizer)
    except oarlock.InputError:  # It may need a system message.
        form, _ = fit_to_template(
            [_QUESTION | {"role": "system"}, _QUESTION, _ANSWER], None, tokenizer
        )
    return tokenizer.render(form[:-1], asks=True) != tokenizer.render(form[:-1])


class _Turns:
    def __init__(
        self, messages: Messages, found: AnchoredText, tools: Any, tokenizer: Pretrained
    ) -> None:
        self._messages = messages
        self._found = found
        self._text = found.text
        self._tools = tools
        self._tokenizer = tokenizer
        self._ending = ""

    def scored(self, numbers: list[int]) -> RenderedExample:
        spans = [span for number in numbers for span in self._spans_of(number)]
        marked = self._tokenizer.marked_spans(self._messages, self._tools)
        if marked is None:
            return RenderedExample(self._text + self._ending, spans, has_unmarked=False)
        spans = list(_narrowed(spans, marked))
        said = (place for number in numbers for place in self._found.of(number))
        is_whole = all(any(start < place <= end for start, end in spans) for place in said)
        return RenderedExample(self._text + self._ending, spans, has_unmarked=not is_whole)

    def _spans_of(self, number: int) -> list[Span]:
        message = self._messages[number]
        own = self._found.of(number)
        start = self._start(number)
        content = self._found.places.get(Anchor(number, "c", 0), -1)
        later = [place for a, place in self._found.places.items() if a.message > number]
        has_results = message.get("tool_responses") or any(place < content for place in later)
        calls = [p for a, p in self._found.places.items() if a[:2] == (number, "t")]
        if not (has_results and calls and content > max(calls)):
            return [(start, self._end(number, message, own[-1] if own else start))]
        # The template writes the calls, then their results, and then the message's text.
        text = message["content"]
        words = (text[0]["text"] if isinstance(text, list) else text).strip()
        resumed = self._text.rfind(words, 0, content + len(words))
        after = self._tokenizer.special_token.search(self._text, resumed + len(words))
        return [
            (start, self._end(number, message | {"content": ""}, max(calls))),
            (resumed if resumed >= 0 else content, after.end() if after else content),
        ]

    def _start(self, number: int) -> int:
        before = self._messages[:number]
        earlier = [(place, a) for a, place in self._found.places.items() if a.message < number]
        limit = min(self._found.of(number), default=len(self._text))
        place, anchor = max((each for each in earlier if each[0] < limit), default=(0, None))
        if before and _has_prompt(self._tokenizer):
            with contextlib.suppress(oarlock.InputError, KeyError):
                prompt = render_with_anchors(before, self._tools, self._tokenizer, asks=True)
                tail = prompt.text[prompt.places[anchor] if anchor else 0 :]
                return place + self._shared(tail, place)
        is_in_parts = isinstance(self._messages[0]["content"], list)
        answer = [{"type": "text", "text": "Thus"}] if is_in_parts else "Thus"
        plain = render_with_anchors(
            [*before, _ANSWER | {"content": answer}], self._tools, self._tokenizer
        )
        begin = plain.places.get(anchor, 0) if anchor else 0
        return place + self._shared(plain.text[begin : plain.of(number)[-1] - len("Thus")], place)

    def _end(self, number: int, message: dict[str, Any], place: int) -> int:
        """`place` is that of the message's last anchor."""
        text = self._text
        special = self._tokenizer.special_token
        message = {key: value for key, value in message.items() if key != "tool_responses"}
        try:
            last = render_with_anchors(
                [*self._messages[:number], message], self._tools, self._tokenizer
            )
            anchors = (a for a, at in self._found.places.items() if at == place)
            tail = last.text[last.places[next(anchors)] :]
        except (oarlock.InputError, KeyError, StopIteration):
            # The template does not end a conversation here, as at a call that has no result yet.
            following = special.search(text, place)
            return following.end() if following else len(text)
        markers, after = self._tokenizer.closing
        if markers:
            return place + self._shared(tail.removesuffix(after), place)
        end = place + self._shared(tail.rstrip(), place)
        if following := special.match(text, end):  # The next turn's marker ends this one.
            return following.end()
        if not text[end:].strip() and self._tokenizer.end_of_text is not None:
            self._ending = self._tokenizer.decode([self._tokenizer.end_of_text])
            return len(text + self._ending)
        return len(text) - len(text[end:].lstrip("\n"))

    def _shared(self, expected: str, place: int) -> int:
        """Returns for how long the text, from that place, is as expected."""
        return len(commonprefix([expected, self._text[place : place + len(expected)]]))  # noqa: RUF071


def _narrowed(spans: list[Span], marked: list[Span]) -> Iterator[Span]:
    """A template's `generation` blocks may leave out a turn, or its beginning, but not its end."""
    for start, end in spans:
        if starts := [first for first, last in marked if first < end and last > start]:
            yield max(start, min(starts)), end
