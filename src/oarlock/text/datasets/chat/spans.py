"""Finds the characters of a rendered conversation that the model has to produce.

Few chat templates mark the assistant's turns, so the turns are found by rendering shorter
conversations and comparing the texts:

- A turn starts where the template's generation prompt for it ends.
- A turn ends where the template would end it if it were the last turn.

Templates rewrite earlier turns, for example to drop their reasoning. Two texts are therefore
never compared from their start, but only from the nearest anchor onwards. An anchor marks where a
message's content, reasoning or tool call ends in the rendered text (see `rendering`).
"""

import contextlib
import functools
from collections.abc import Iterator
from os.path import commonprefix
from typing import NamedTuple

import oarlock
from oarlock.text.datasets.chat.conversations import Conversation, is_scored
from oarlock.text.datasets.chat.rendering import (
    CONTENT,
    TOOL_CALL,
    Anchor,
    AnchoredText,
    Messages,
    check_tools_rendered,
    fit_to_template,
    render_with_anchors,
)
from oarlock.text.tokenizers import Pretrained
from oarlock.text.tokenizers.base import Message, Span, Tools

# These stand in for real messages, to see what a template writes around them.
_DUMMY_QUESTION = {"role": "user", "content": "Why"}
_DUMMY_ANSWER = {"role": "assistant", "content": "Thus"}


class RenderedExample(NamedTuple):
    """A conversation as text, with the parts of it that have a loss.

    Attributes:
        text: What the chat template writes.
        spans: The start and end in `text` of each turn that has a loss. A span includes the token
            that ends the turn.
        has_unmarked: Whether the template's `generation` blocks leave some of the assistant's text
            out of the spans.
        is_first: Whether this is the first example that its conversation gave.
    """

    text: str
    spans: list[Span]
    has_unmarked: bool
    is_first: bool = False


def render_examples(conversation: Conversation, tokenizer: Pretrained) -> list[RenderedExample]:
    """Returns the examples of a conversation. Usually there is one, which is all of it.

    Many templates keep the reasoning of only the last turn. An earlier turn that has reasoning then
    gets an example of its own, in which the conversation ends with that turn.
    """
    try:
        messages = tokenizer.escape_markers(conversation.messages)
        examples = list(_split_into_examples(messages, conversation.tools, tokenizer))
    except oarlock.InputError as error:
        raise conversation.record.error(str(error).removesuffix(".")) from None
    for example in examples:
        conversation.record.as_text(example.text, "its text")  # This checks for invalid Unicode.
    return [examples[0]._replace(is_first=True), *examples[1:]]


def _split_into_examples(
    messages: Messages, tools: Tools, tokenizer: Pretrained
) -> Iterator[RenderedExample]:
    """Yields the examples of a conversation, so that each scored turn has a loss in exactly one.

    If the template drops some text of a turn, such as its reasoning, that turn is put off. The
    conversation is then cut after the last turn that was put off, and is rendered again.
    """
    remaining = [index for index, message in enumerate(messages) if is_scored(message)]
    while remaining:
        variant, anchored = fit_to_template(messages, tools, tokenizer)
        check_tools_rendered(variant, tools, tokenizer, anchored.text)
        incomplete = {anchor.message for anchor in anchored.lost}
        complete = [index for index in remaining if index not in incomplete]
        if complete:
            yield _TurnFinder(variant, anchored, tools, tokenizer).make_example(complete)
        remaining = [index for index in remaining if index in incomplete]
        messages = messages[: max(remaining, default=0) + 1]


@functools.lru_cache(maxsize=16)
def _has_generation_prompt(tokenizer: Pretrained) -> bool:
    """Returns whether the template adds anything when asked to begin the assistant's turn."""
    exchange = [_DUMMY_QUESTION, _DUMMY_ANSWER]
    try:
        messages, _ = fit_to_template(exchange, None, tokenizer)
    except oarlock.InputError:  # The template may need a system message.
        system = _DUMMY_QUESTION | {"role": "system"}
        messages, _ = fit_to_template([system, *exchange], None, tokenizer)
    return tokenizer.render(messages[:-1], asks=True) != tokenizer.render(messages[:-1])


class _TurnFinder:
    """Finds where the assistant's turns start and end in one rendered conversation."""

    def __init__(
        self, messages: Messages, anchored: AnchoredText, tools: Tools, tokenizer: Pretrained
    ) -> None:
        self._messages = messages
        self._anchored = anchored
        self._text = anchored.text
        self._tools = tools
        self._tokenizer = tokenizer
        # `_find_end` sets this to the end-of-text token, if the template ends the text without one.
        self._added_ending = ""

    def make_example(self, indices: list[int]) -> RenderedExample:
        """Returns the example in which the messages with these indices are scored."""
        spans = [span for index in indices for span in self._find_spans(index)]
        text = self._text + self._added_ending
        marked = self._tokenizer.generation_spans(self._messages, self._tools)
        if marked is None:
            return RenderedExample(text, spans, has_unmarked=False)
        spans = list(_narrow_to_marked(spans, marked))
        offsets = (offset for index in indices for offset in self._anchored.offsets_of(index))
        is_covered = all(any(start < offset <= end for start, end in spans) for offset in offsets)
        return RenderedExample(text, spans, has_unmarked=not is_covered)

    def _find_spans(self, index: int) -> list[Span]:
        """Returns one span for the message `index`, or two if its tools' results interrupt it."""
        message = self._messages[index]
        start = self._find_start(index)
        offsets = self._anchored.offsets
        content_end = offsets.get(Anchor(index, CONTENT, 0), -1)
        later = [at for anchor, at in offsets.items() if anchor.message > index]
        calls = [
            at
            for anchor, at in offsets.items()
            if anchor.message == index and anchor.kind == TOOL_CALL
        ]
        has_results = message.get("tool_responses") or any(at < content_end for at in later)
        is_interrupted = has_results and calls and content_end > max(calls)
        if not is_interrupted:
            last_anchor = max(self._anchored.offsets_of(index), default=start)
            return [(start, self._find_end(index, message, last_anchor))]
        # The template writes the calls, then their results, and then the message's content.
        calls_end = self._find_end(index, message | {"content": ""}, max(calls))
        return [(start, calls_end), self._find_content_span(message, content_end)]

    def _find_content_span(self, message: Message, content_end: int) -> Span:
        """Returns the span from the start of a message's content through the next special token."""
        content = message["content"]
        text = (content[0]["text"] if isinstance(content, list) else content).strip()
        found = self._text.rfind(text, 0, content_end + len(text))
        closing = self._tokenizer.special_token_pattern.search(self._text, found + len(text))
        start = found if found >= 0 else content_end
        end = closing.end() if closing else content_end
        return start, end

    def _find_start(self, index: int) -> int:
        """Returns the offset at which the model begins to write the message `index`."""
        before = self._messages[:index]
        # Comparisons begin at the last anchor that precedes this message's own text.
        limit = min(self._anchored.offsets_of(index), default=len(self._text))
        earlier = [
            (at, anchor)
            for anchor, at in self._anchored.offsets.items()
            if anchor.message < index and at < limit
        ]
        offset, anchor = max(earlier, default=(0, None))
        if before and _has_generation_prompt(self._tokenizer):
            # A KeyError means that the prompt has lost the anchor.
            with contextlib.suppress(oarlock.InputError, KeyError):
                prompt = self._render(before, asks=True)
                prompt_offset = prompt.offsets[anchor] if anchor else 0
                return self._end_of_match(prompt.text[prompt_offset:], offset)
        # Without a generation prompt, see what the template writes before a dummy answer.
        word = _DUMMY_ANSWER["content"]
        has_parts = isinstance(self._messages[0]["content"], list)
        content = [{"type": "text", "text": word}] if has_parts else word
        dummy = self._render([*before, _DUMMY_ANSWER | {"content": content}])
        dummy_offset = dummy.offsets.get(anchor, 0) if anchor else 0
        answer_start = dummy.offsets_of(index)[-1] - len(word)
        return self._end_of_match(dummy.text[dummy_offset:answer_start], offset)

    def _find_end(self, index: int, message: Message, offset: int) -> int:
        """Returns the offset at which the turn `index` ends.

        `message` is rendered as the last turn, to see what the template writes after it. `offset`
        is where the last anchor of `message` is in the text of the whole conversation.
        """
        text = self._text
        special_token = self._tokenizer.special_token_pattern
        message = {key: value for key, value in message.items() if key != "tool_responses"}
        try:
            as_last = self._render([*self._messages[:index], message])
            anchor = next(each for each, at in self._anchored.offsets.items() if at == offset)
            tail = as_last.text[as_last.offsets[anchor] :]
        except (oarlock.InputError, KeyError, StopIteration):
            # The template does not end a conversation here, as at a call that has no result yet.
            following = special_token.search(text, offset)
            return following.end() if following else len(text)
        markers, after_markers = self._tokenizer.turn_ending
        if markers:
            return self._end_of_match(tail.removesuffix(after_markers), offset)
        # The template has no token that ends a turn, but the model must learn to stop somehow.
        end = self._end_of_match(tail.rstrip(), offset)
        if following := special_token.match(text, end):  # The next turn's marker ends this one.
            return following.end()
        if not text[end:].strip() and self._tokenizer.end_of_text is not None:
            self._added_ending = self._tokenizer.decode([self._tokenizer.end_of_text])
            return len(text + self._added_ending)
        return len(text) - len(text[end:].lstrip("\n"))  # The line breaks after the turn end it.

    def _render(self, messages: Messages, asks: bool = False) -> AnchoredText:
        return render_with_anchors(messages, self._tools, self._tokenizer, asks)

    def _end_of_match(self, expected: str, offset: int) -> int:
        """Returns the offset up to which the text from `offset` on agrees with `expected`."""
        actual = self._text[offset : offset + len(expected)]
        return offset + len(commonprefix([expected, actual]))  # noqa: RUF071


def _narrow_to_marked(spans: list[Span], marked: list[Span]) -> Iterator[Span]:
    """Narrows the `spans` of turns to `marked`, the spans of the template's `generation` blocks.

    A turn that overlaps no block is dropped, and text before a turn's first block is cut off. The
    end of a turn is never cut off, so that the model still learns to stop.
    """
    for start, end in spans:
        overlapping_starts = [first for first, last in marked if first < end and last > start]
        if overlapping_starts:
            yield max(start, min(overlapping_starts)), end
