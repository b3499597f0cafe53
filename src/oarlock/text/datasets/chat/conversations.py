"""Turns records into conversations: lists of messages, each with a `role` and a `content`.

A record has either a list of messages, in OpenAI's or ShareGPT's spelling, or a prompt and a
response in fields of their own, as in Alpaca. Unless the user names the fields, they are found by
their usual names, and a record is refused if it has text in another field that would be left out.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from oarlock.io.records import read_nullable_records
from oarlock.io.records.fields import FieldSelector, JsonObject, Record, fold_name
from oarlock.io.records.formats import DataFile
from oarlock.io.records.streams import ReadCallbacks
from oarlock.text.datasets.chat.rendering import REASONING_KEYS
from oarlock.text.tokenizers.base import Message, Tools

_LIST_FIELDS = ("messages", "conversations", "conversation")
_PAIR_FIELDS = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("input", "output"),
)
# Alpaca and Dolly keep the text that an instruction is about in a field of its own.
_MATERIAL_FIELDS = ("input", "context", "passage", "document")
_SYSTEM_FIELDS = ("system", "system_prompt")
_TEXT_FIELDS = {*(name for pair in _PAIR_FIELDS for name in pair), *_MATERIAL_FIELDS}
# A message that has one of these keys needs no content.
_NON_CONTENT_KEYS = ("tool_calls", *REASONING_KEYS)
# Outside `_TEXT_FIELDS`, a text below these limits is taken for an id, a source or a label, and may
# be left out of the conversation without an error.
_PROSE_WORDS = 6
_PROSE_CHARACTERS = 40
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function"), "tool"),
    **{role: role for role in ("system", "developer", "ipython")},
}
_SPELLED_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_HINT = "Name two in data.train.prompt_field and .response_field, or a list's in data.train.field."


class ChatFields(NamedTuple):
    """The user's settings for reading one source.

    If `field`, `prompt` and `response` are all None, the fields are found by their usual names.

    Attributes:
        field: The field that holds a list of messages.
        prompt: The field that holds the prompt, or several that are joined with `+`.
        response: The field that holds the response.
        system: The text of a system message, for the records that have none.
    """

    field: str | None
    prompt: str | None
    response: str | None
    system: str | None


class Conversation(NamedTuple):
    """The messages of one record, and the tools that the assistant may call in them."""

    messages: list[Message]
    tools: Tools
    record: Record


def read_conversations(
    file: DataFile, fields: ChatFields, callbacks: ReadCallbacks
) -> Iterator[Conversation]:
    """Yields a conversation for each record. Records with an empty turn are skipped and counted."""
    selector = _make_selector(fields)
    empty_count = 0
    first_empty = ""
    for record in read_nullable_records(file, selector, callbacks, header=True):
        choice = _choose_fields(record, selector)
        if len(choice) == 1:
            messages = messages_from_list(record, choice[0])
        else:
            messages = _messages_from_pair(record, choice)
        _add_system_message(messages, record, fields.system)
        if not fields.prompt and not fields.field:
            _check_no_text_lost(record, choice, messages)
        if not any(map(is_scored, messages)):
            raise record.error("no message is the assistant's, so there is nothing to learn")
        if any(map(_is_empty_turn, messages)):
            empty_count += 1
            first_empty = first_empty or record.where
            continue
        yield Conversation(*_for_template(messages, record), record)
    if empty_count:
        callbacks.warn(
            f"Records with an empty turn were left out: {empty_count:,}. "
            f"The first is {first_empty}."
        )


def is_scored(message: Message) -> bool:
    """Returns whether the model is to learn a message.

    It learns the assistant's, except those that have `"weight": 0`, as in OpenAI's format.
    """
    return message["role"] == "assistant" and message.get("weight") != 0


def _is_empty_turn(message: Message) -> bool:
    is_empty = not message["content"].strip() and not any(map(message.get, _NON_CONTENT_KEYS))
    return is_empty and message["role"] in ("user", "assistant")


def _make_selector(fields: ChatFields) -> FieldSelector:
    choices: list[tuple[str, ...]]
    if fields.prompt and fields.response:
        choices = [(*fields.prompt.split("+"), fields.response)]
    elif fields.field:
        choices = [(fields.field,)]
    else:
        choices = [*((name,) for name in _LIST_FIELDS), *_PAIR_FIELDS]
    optional = [*_SYSTEM_FIELDS, "tools", "history", "instruction", *_MATERIAL_FIELDS]
    return FieldSelector(choices, optional, _HINT, takes_all=True)


def _choose_fields(record: Record, selector: FieldSelector) -> Sequence[str]:
    """Returns the names of the fields that hold a record's conversation.

    The result is either one field with a list of messages, such as `("messages",)`, or the prompt
    fields followed by the response field, such as `("question", "answer")`.
    """
    choice = selector.find_choice(record.values) or ()
    for name in choice:
        if record.values[name] is None:
            raise record.error(f"'{name}' is null")
    return choice


def messages_from_list(record: Record, field: str) -> list[Message]:
    """Returns the messages in a record's field, each with a standard `role` and a `content`."""
    messages = _parse_field(record, field)
    if not isinstance(messages, list) or not messages:
        raise record.error(f"'{field}' should be a list of messages, but is {messages!r:.60}")
    return [
        _normalise_message(record, message, f"message {number}")
        for number, message in enumerate(messages, 1)
    ]


def text_or_messages(record: Record, field: str) -> str | list[Message]:
    """Returns a field that may hold a text or a list of messages, which a CSV has as JSON."""
    value = record.values[field]
    if isinstance(value, list) or (isinstance(value, str) and _SPELLED_MESSAGES.match(value)):
        return messages_from_list(record, field)
    return record.text(field)


def messages_and_tools(
    messages: list[Message], record: Record, system: str | None
) -> tuple[list[Message], Tools]:
    """Returns copies of some of a record's messages as a template takes them, and its tools."""
    messages = [dict(message) for message in messages]
    _add_system_message(messages, record, system)
    return _for_template(messages, record)


def _for_template(messages: list[Message], record: Record) -> tuple[list[Message], Tools]:
    tools = _parse_field(record, "tools") or None
    if record.unit == "row":  # It comes from a Parquet or Arrow file.
        messages = _drop_nulls(messages)
        tools = _drop_nulls(tools)
    return [_parse_tool_calls(message, record) for message in messages], tools


def _normalise_message(record: Record, given: object, what: str) -> Message:
    """Gives a message a standard `role` and a `content` that is text. Errors call it `what`."""
    if not isinstance(given, dict):
        raise record.error(f"{what} is {given!r:.60}, not an object with a role and content")
    message = {key.strip().lower(): value for key, value in given.items() if value is not None}
    # ShareGPT says `from` and `value` for `role` and `content`.
    role = message.pop("from", message.get("role"))
    if str(role).strip().lower() not in _ROLES:
        raise record.error(f"{what} has the role {role!r:.40}, not user, assistant, system or tool")
    default_content = "" if message.keys() & _NON_CONTENT_KEYS else None
    content = message.pop("value", message.get("content", default_content))
    if isinstance(content, list):
        parts = (part.get("text") if isinstance(part, dict) else part for part in content)
        content = "".join(record.as_text(part, f"a part of {what}") for part in parts)
    content = record.as_text(content, f"the content of {what}")
    return message | {"role": _ROLES[role.strip().lower()], "content": content}


def _messages_from_pair(record: Record, choice: Sequence[str]) -> list[Message]:
    """Makes messages from a record that has its prompt and its response in separate fields.

    `choice` names the prompt fields, and then the response field. The user's message joins the
    record's `instruction`, the prompt fields and any `_MATERIAL_FIELDS`, in that order. The prompt
    and the response may each be a list of messages instead of a text.
    """
    *prompt_fields, response_field = choice
    chosen = set(map(fold_name, choice))

    def other_texts(fields: Sequence[str]) -> list[str]:
        present = [name for name in fields if name not in chosen and record.values.get(name)]
        return [_field_as_text(record, name) for name in present]

    if len(prompt_fields) == 1 and isinstance(record.values[prompt_fields[0]], list):
        prompt = messages_from_list(record, prompt_fields[0])
        texts = [prompt[-1]["content"]]
    else:
        prompt = [{"role": "user", "content": ""}]
        texts = [_field_as_text(record, name) for name in prompt_fields]
    texts = [*other_texts(["instruction"]), *texts, *other_texts(_MATERIAL_FIELDS)]
    prompt[-1]["content"] = "\n\n".join(filter(None, texts))
    history = _messages_from_history(record)
    if isinstance(record.values[response_field], list):
        response = messages_from_list(record, response_field)
    else:
        response = [{"role": "assistant", "content": record.text(response_field)}]
    return history + prompt + response


def _field_as_text(record: Record, field: str) -> str:
    """Returns a field's text. If the field is a list, as of passages, each item becomes a line."""
    value = record.values[field]
    items = value if isinstance(value, list) else [value]
    return "\n".join(record.as_text(item, f"'{field}'") for item in items)


def _messages_from_history(record: Record) -> list[Message]:
    """Returns the earlier turns, which Alpaca's format keeps as pairs in the field `history`."""
    pairs = _parse_field(record, "history") or []
    if not isinstance(pairs, list) or any(type(p) is not list or len(p) != 2 for p in pairs):
        raise record.error("'history' should be a list of [prompt, response] pairs")
    return [
        {"role": role, "content": record.as_text(text, "a turn of 'history'")}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _add_system_message(messages: list[Message], record: Record, default: str | None) -> None:
    """Merges the record's `_SYSTEM_FIELDS` into a system message at the start of `messages`.

    `default` is used only if the record has neither such a field nor a system message.
    """
    texts = [record.text(name) for name in _SYSTEM_FIELDS if record.values.get(name)]
    if messages[0]["role"] == "system":
        texts.append(messages[0]["content"])
    elif texts or default:
        messages.insert(0, {"role": "system", "content": default})
    if texts:
        distinct = dict.fromkeys(filter(None, texts))
        messages[0]["content"] = "\n\n".join(distinct)


def _check_no_text_lost(record: Record, choice: Sequence[str], messages: list[Message]) -> None:
    """Raises if the record has text that the `messages` leave out, and so would not be trained on.

    `choice` names the fields from which the messages were made, such as `("question", "answer")`.
    Text in any other field counts if it is prose, or if the field is one of `_TEXT_FIELDS`.
    """
    for name, value in record.values.items():
        if name in (*choice, "tools", "history"):
            continue
        for text in _nested_texts(value):
            matters = _is_prose(text) or fold_name(name) in _TEXT_FIELDS
            if matters and not _repeats_conversation(text, messages):
                advice = _lost_text_advice(name, choice)
                raise record.error(f"the text in '{name}' would be left out. {advice}")


def _nested_texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value.strip()
    elif isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        for item in items:
            yield from _nested_texts(item)


def _is_prose(text: str) -> bool:
    """Returns whether a text is too long to be an id or a label.

    Length is counted in words, and also in characters for scripts without spaces, such as Chinese.
    """
    if len(text.split()) >= _PROSE_WORDS:
        return True
    return len(text) >= _PROSE_CHARACTERS and not text.isascii()


def _repeats_conversation(text: str, messages: list[Message]) -> bool:
    """Returns whether a text only repeats the messages.

    It may lie within one turn, like UltraChat's `prompt`, or hold all turns, like Alpaca's `text`.
    """
    if any(text in message["content"].strip() for message in messages):
        return True
    turns = [message["content"].strip() for message in messages if message["role"] != "system"]
    return all(turn[:_PROSE_CHARACTERS] in text for turn in turns)


def _lost_text_advice(name: str, choice: Sequence[str]) -> str:
    if len(choice) == 1:
        return f"Move it into '{choice[0]}', or to leave it out, add data.train.field={choice[0]}"
    return (
        f"To make it part of the prompt, add data.train.prompt_field={name}+{choice[0]} "
        f"data.train.response_field={choice[1]}. To leave it out, add those without '{name}+'"
    )


def _parse_tool_calls(message: Message, record: Record) -> Message:
    """Returns the message with the arguments of each tool call as an object, as templates expect.

    OpenAI's format has the arguments as JSON text.
    """
    if not message.get("tool_calls"):
        return {key: value for key, value in message.items() if key != "tool_calls"}
    calls = _parse_if_json(record, "tool_calls", message["tool_calls"])
    if not isinstance(calls, list):
        calls = [calls]
    parsed = []
    for call in calls:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise record.error(f"the tool call {call!r:.60} has no name")
        arguments = function.get("arguments")
        if isinstance(arguments, str):
            arguments = _parse_if_json(record, "arguments", arguments or "{}")
            function = function | {"arguments": arguments}
        parsed.append(call | {"function": function} if "function" in call else function)
    return message | {"tool_calls": parsed}


def _drop_nulls(value: Any) -> Any:
    """Removes null entries at any depth.

    Parquet gives every object in a column the same keys, and fills those that an object lacks with
    nulls. An object that was stored as JSON text is not filled in, so its nulls are real and are
    kept.
    """
    if isinstance(value, JsonObject):
        return json.loads(json.dumps(value))  # This makes plain dicts of it, at every depth.
    if isinstance(value, dict):
        return {key: _drop_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_drop_nulls, value))
    return value


def _parse_field(record: Record, field: str) -> Any:
    """Returns a field that should hold a list, which a table such as a CSV stores as JSON text."""
    return _parse_if_json(record, field, record.values.get(field))


def _parse_if_json(record: Record, field: str, value: object) -> Any:
    """Parses a non-empty string as JSON, and returns any other value as it is."""
    if not isinstance(value, str) or not value:
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        kind = "an object" if field == "arguments" else "a list"
        raise record.error(f"'{field}' is text, and not {kind} in JSON ({error})") from None
