"""Renders a conversation with a chat template, and finds where the template has put each message.

A template is an arbitrary Jinja program. It may trim, reorder or drop text, and it seldom says what
went where. So a small tag, an anchor, is put at the end of each text of a message before rendering:
its content, its reasoning and the name of each tool call. The tags in the output show where those
texts end, and are removed again. A missing tag shows that the template has dropped a text.

Templates also expect messages in different formats. For example, some want the content as a string
and others as a list of parts. `fit_to_template` tries several formats until nothing is dropped.
"""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import oarlock
from oarlock.text.tokenizers import Pretrained
from oarlock.text.tokenizers.base import Message, Tools

Messages = Sequence[Message]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""The keys under which different data sets and templates keep the assistant's reasoning."""

# The kinds of anchor. Each is one letter, which stands in the tag.
CONTENT = "c"
REASONING = "r"
TOOL_CALL = "t"
_KIND_NAMES = {CONTENT: "the text", REASONING: "the reasoning", TOOL_CALL: "a tool call"}

# A tag has only letters and digits, which pass unchanged through Jinja's filters and through JSON.
_TAG = re.compile(r"zq7x(\d+)([crt])(\d+)x7qz")
# Templates trim text and look at markup such as `</think>` at its end, so a tag goes before those.
_TRAILING_MARKUP = re.compile(r"(?:\s|<[^<>]{1,40}>)*\Z")
_MARKUP_SEARCH_CHARACTERS = 400
_END_OF_REASONING = re.compile(r"\s*</think>")
_ADVICE = "Give one that writes it in data.train.template"


class Anchor(NamedTuple):
    """Identifies one text within a conversation.

    Attributes:
        message: The index of its message.
        kind: `CONTENT`, `REASONING` or `TOOL_CALL`.
        number: Tells apart the texts of one kind within a message.
    """

    message: int
    kind: str
    number: int

    @property
    def tag(self) -> str:
        """The text that stands for this anchor while the conversation is rendered."""
        return f"zq7x{self.message}{self.kind}{self.number}x7qz"


class AnchoredText(NamedTuple):
    """A rendered conversation, and where its messages are in it.

    Attributes:
        text: What the template writes, without any tags.
        offsets: For each anchor, the offset in `text` at which its content, its reasoning or the
            name of its tool call ends.
        lost: The anchors of the texts that the template has dropped.
    """

    text: str
    offsets: dict[Anchor, int]
    lost: list[Anchor]

    def offsets_of(self, message: int) -> list[int]:
        """Returns the sorted offsets of the anchors of one message."""
        return sorted(at for anchor, at in self.offsets.items() if anchor.message == message)


def render_with_anchors(
    messages: Messages, tools: Tools, tokenizer: Pretrained, asks: bool = False
) -> AnchoredText:
    """Renders a conversation, and finds where each of its messages' texts ends.

    With `asks`, the result ends with the generation prompt, after which the assistant answers.
    """
    anchors: list[Anchor] = []
    tagged = [_tag_message(message, index, anchors) for index, message in enumerate(messages)]
    text = tokenizer.render(tagged, asks, tools)
    offsets: dict[Anchor, int] = {}
    removed = 0
    for tag in _TAG.finditer(text):
        anchor = Anchor(int(tag[1]), tag[2], int(tag[3]))
        # The first occurrence counts, because a call's name may come again in its result.
        offsets.setdefault(anchor, tag.start() - removed)
        removed += len(tag[0])
    lost = [anchor for anchor in anchors if anchor not in offsets]
    return AnchoredText(_TAG.sub("", text), offsets, lost)


def _tag_message(message: Message, index: int, anchors: list[Anchor]) -> Message:
    """Returns a copy of the message `index` with a tag in each text, and extends `anchors`."""
    tagged = dict(message)
    content = message.get("content")
    text = content[0]["text"] if isinstance(content, list) else content or ""
    # The assistant's content may begin with reasoning, as in `<think>...</think>`.
    reasoning = ""
    end = _END_OF_REASONING.search(text) if message["role"] == "assistant" else None
    if end:
        reasoning = text[: end.start()]
        if reasoning.strip() != "<think>":
            reasoning = _tag_text(reasoning, Anchor(index, REASONING, 0), anchors)
        reasoning += end[0]
        text = text[end.end() :]
    text = reasoning + _tag_text(text, Anchor(index, CONTENT, 0), anchors)
    if content:
        tagged["content"] = [content[0] | {"text": text}] if isinstance(content, list) else text
    for key in REASONING_KEYS:
        if isinstance(message.get(key), str):
            tagged[key] = _tag_text(message[key], Anchor(index, REASONING, 1), anchors)
    if message.get("tool_calls"):
        tagged["tool_calls"] = [
            _tag_call(call, Anchor(index, TOOL_CALL, number), anchors)
            for number, call in enumerate(message["tool_calls"])
        ]
    return tagged


def _tag_text(text: str, anchor: Anchor, anchors: list[Anchor]) -> str:
    """Inserts a tag at the end of a text, before any trailing markup. A blank text gets none."""
    markup = _TRAILING_MARKUP.search(text, max(0, len(text) - _MARKUP_SEARCH_CHARACTERS))
    assert markup is not None  # The pattern also matches nothing at all.
    end = markup.start()
    if not end:  # The text is nothing but markup, so the tag goes after that.
        end = len(text.rstrip())
    if not end:
        return text
    anchors.append(anchor)
    return text[:end] + anchor.tag + text[end:]


def _tag_call(call: Message, anchor: Anchor, anchors: list[Anchor]) -> Message:
    """Tags a call's name, and its first text argument too, because some templates omit the name."""
    function = dict(call.get("function", call))
    function["name"] = _tag_text(function["name"], anchor, anchors)
    arguments = function.get("arguments")
    if isinstance(arguments, dict):
        for key, value in arguments.items():
            if isinstance(value, str):
                function["arguments"] = arguments | {key: _tag_text(value, anchor, anchors)}
                break
    return _replace_function(call, function)


def _replace_function(call: Message, function: Message) -> Message:
    """Returns a tool call with its name and arguments replaced by those in `function`.

    A call has them either at its top level, or nested under the key "function".
    """
    return call | {"function": function} if "function" in call else function


def fit_to_template(
    messages: Messages, tools: Tools, tokenizer: Pretrained
) -> tuple[Messages, AnchoredText]:
    """Returns the messages in the first format that the template accepts, and their rendered text.

    A format is rejected if the template fails on it, or drops a text that it must keep. If all are
    rejected, the error is about the format that got furthest into the conversation.
    """
    problems = []
    lost_anchors = []
    for variant in _variants(messages):
        try:
            text = tokenizer.render(variant, tools=tools)
            anchored = render_with_anchors(variant, tools, tokenizer)
        except oarlock.InputError as error:
            problems.append(str(error))
            continue
        lost = _first_required_loss(variant, anchored)
        if lost is not None:
            lost_anchors.append(lost)
        elif _has_python_repr(variant, text):
            problems.append(
                f"the chat template writes a call's arguments as Python does. {_ADVICE}"
            )
        elif anchored.text != text:  # The tags have changed what the template does.
            problems.append("the chat template reads the messages, so their turns cannot be found")
        else:
            return variant, anchored
    if not lost_anchors:
        raise oarlock.InputError(problems[0])
    lost = max(lost_anchors, key=lambda anchor: anchor.message)
    raise oarlock.InputError(
        f"the chat template leaves out {_KIND_NAMES[lost.kind]} of message {lost.message + 1}, "
        f"which is the {messages[lost.message]['role']}'s. {_ADVICE}"
    )


def check_tools_rendered(
    messages: Messages, tools: Tools, tokenizer: Pretrained, text: str
) -> None:
    """Raises if the rendered `text` would be the same without the `tools`.

    The model would otherwise learn to call tools that it was never shown.
    """
    if tools and tokenizer.render(messages) == text:
        raise oarlock.InputError(
            "the chat template leaves out tools. Give one that writes them in data.train.template"
        )


def _first_required_loss(messages: Messages, anchored: AnchoredText) -> Anchor | None:
    """Returns the first text that the template has dropped although it must not.

    In any message but the last, a template may drop the reasoning. It may also drop the content of
    such a message if the message has tool calls.
    """
    for anchor in anchored.lost:
        is_beside_call = anchor.kind == CONTENT and messages[anchor.message].get("tool_calls")
        is_aside = anchor.kind == REASONING or is_beside_call
        if not is_aside or anchor.message == len(messages) - 1:
            return anchor
    return None


def _has_python_repr(messages: Messages, text: str) -> bool:
    """Returns whether the template expected a call's arguments as text, and has printed a dict."""
    calls = (call for message in messages for call in message.get("tool_calls") or ())
    arguments = (call.get("function", call).get("arguments") for call in calls)
    return any(isinstance(each, dict) and each and repr(each) in text for each in arguments)


def _variants(messages: Messages) -> Iterator[Messages]:
    """Yields the messages as they are, then with each of `_REWRITES`, each pair, and so on."""
    yield messages
    rewrites = [rewrite for rewrite in _REWRITES if list(map(rewrite, messages)) != messages]
    for count in range(1, len(rewrites) + 1):
        for chosen in itertools.combinations(rewrites, count):
            variant = messages
            for rewrite in chosen:
                variant = list(map(rewrite, variant))
            yield variant


def _with_arguments_as_json(message: Message) -> Message:
    if not message.get("tool_calls"):
        return message
    calls = []
    for call in message["tool_calls"]:
        function = dict(call.get("function", call))
        function["arguments"] = json.dumps(function.get("arguments", {}), ensure_ascii=False)
        calls.append(_replace_function(call, function))
    return message | {"tool_calls": calls}


def _with_null_content_beside_calls(message: Message) -> Message:
    is_only_calls = message.get("tool_calls") and not message["content"]
    return message | {"content": None} if is_only_calls else message


def _with_reasoning_under_every_key(message: Message) -> Message:
    reasoning = next(filter(None, map(message.get, REASONING_KEYS)), None)
    return message | dict.fromkeys(REASONING_KEYS, reasoning) if reasoning else message


def _with_content_as_parts(message: Message) -> Message:
    text = message["content"]
    return message if text is None else message | {"content": [{"type": "text", "text": text}]}


# Each of these converts a message to a format that some templates need.
_REWRITES: tuple[Callable[[Message], Message], ...] = (
    _with_arguments_as_json,
    _with_null_content_beside_calls,
    _with_reasoning_under_every_key,
    _with_content_as_parts,
)
