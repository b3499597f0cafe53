"""Records as lists of messages: `messages`, ShareGPT, or a prompt and a response."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from oarlock.io.records import read_nullable_records
from oarlock.io.records.fields import FieldSelector, JsonObject, Record, fold_name
from oarlock.io.records.formats import DataFile
from oarlock.io.records.streams import ReadCallbacks
from oarlock.text.datasets.chat.rendering import REASONING_KEYS

_LISTS = ("messages", "conversations", "conversation")
_PAIRS = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("input", "output"),
)
# Alpaca and Dolly keep what an instruction is about in a field of its own.
_MATERIAL = ("input", "context", "passage", "document")
_BESIDE_CONTENT = ("tool_calls", *REASONING_KEYS)
_SYSTEM = ("system", "system_prompt")
_TEXT_FIELDS = {*(name for pair in _PAIRS for name in pair), *_MATERIAL}
# A field of another name is taken for an id, a source or a label if it is shorter.
_PROSE_WORDS = 6
_PROSE_CHARACTERS = 40
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function"), "tool"),
    **{role: role for role in ("system", "developer", "ipython")},
}
_HINT = "Name two in data.train.prompt_field and .response_field, or a list's in data.train.field."


class ChatFields(NamedTuple):
    """What the user has said of the records. What is None is found by its usual names."""

    field: str | None
    prompt: str | None
    response: str | None
    system: str | None


class Conversation(NamedTuple):
    messages: list[dict[str, Any]]
    tools: Any
    record: Record


def read_conversations(
    file: DataFile, layout: ChatFields, watcher: ReadCallbacks
) -> Iterator[Conversation]:
    choices: list[tuple[str, ...]] = [*((name,) for name in _LISTS), *_PAIRS]
    if layout.prompt and layout.response:
        choices = [(*layout.prompt.split("+"), layout.response)]
    elif layout.field:
        choices = [(layout.field,)]
    optional = [*_SYSTEM, "tools", "history", "instruction", *_MATERIAL]
    wanted = FieldSelector(choices, optional, _HINT, takes_all=True)
    empty = 0
    first = ""
    for record in read_nullable_records(file, wanted, watcher, header=True):
        choice = _choice_of(record, wanted)
        messages = _listed(record, choice[0]) if len(choice) == 1 else _paired(record, choice)
        _add_system(messages, record, layout)
        if not layout.prompt and not layout.field:
            _refuse_lost_text(record, choice, messages)
        if not any(map(is_answer, messages)):
            raise record.error("no message is the assistant's, so there is nothing to learn")
        if any(map(_is_empty, messages)):
            empty = empty + 1
            first = first or record.where
            continue
        tools = _parsed(record, "tools") or None
        if record.unit == "row":
            messages = _without_nulls(messages)
            tools = _without_nulls(tools)
        yield Conversation([_with_parsed_calls(m, record) for m in messages], tools, record)
    if empty:
        watcher.warn(f"Records with an empty turn were left out: {empty:,}. The first is {first}.")


def _with_parsed_calls(message: dict[str, Any], record: Record) -> dict[str, Any]:
    """OpenAI's format has a call's arguments as JSON text. Templates take them as an object."""
    if not message.get("tool_calls"):
        return {key: value for key, value in message.items() if key != "tool_calls"}
    calls = _from_json(record, "tool_calls", message["tool_calls"])
    parsed = []
    for call in calls if isinstance(calls, list) else [calls]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise record.error(f"the tool call {call!r:.60} has no name")
        if isinstance(arguments := function.get("arguments"), str):
            function = function | {"arguments": _from_json(record, "arguments", arguments or "{}")}
        parsed.append(call | {"function": function} if "function" in call else function)
    return message | {"tool_calls": parsed}


def _choice_of(record: Record, wanted: FieldSelector) -> Sequence[str]:
    choice = wanted.find_choice(record.values) or ()
    if null := next((name for name in choice if record.values[name] is None), None):
        raise record.error(f"'{null}' is null")
    return choice


def _add_system(messages: list[dict[str, Any]], record: Record, layout: ChatFields) -> None:
    own = [record.text(name) for name in _SYSTEM if record.values.get(name)]
    if messages[0]["role"] == "system":
        own.append(messages[0]["content"])
    elif own or layout.system:
        messages.insert(0, {"role": "system", "content": layout.system})
    if own:
        messages[0]["content"] = "\n\n".join(dict.fromkeys(filter(None, own)))


def _refuse_lost_text(
    record: Record, choice: Sequence[str], messages: list[dict[str, Any]]
) -> None:
    """A field may repeat the conversation, as the `text` of Alpaca and UltraChat's `prompt` do."""
    said = [message["content"].strip() for message in messages]
    for name, value in record.values.items():
        if name in (*choice, "tools", "history"):
            continue
        for text in _texts_in(value):
            is_prose = len(text.split()) >= _PROSE_WORDS or (
                len(text) >= _PROSE_CHARACTERS and not text.isascii()
            )
            is_repeat = any(text in turn for turn in said) or all(
                turn[:_PROSE_CHARACTERS] in text
                for turn, message in zip(said, messages, strict=True)
                if message["role"] != "system"
            )
            if (is_prose or fold_name(name) in _TEXT_FIELDS) and not is_repeat:
                raise record.error(
                    f"the text in '{name}' would be left out. {_advice(name, choice)}"
                )


def _advice(name: str, choice: Sequence[str]) -> str:
    if len(choice) == 1:
        return f"Move it into '{choice[0]}', or to leave it out, add data.train.field={choice[0]}"
    return (
        f"To make it part of the prompt, add data.train.prompt_field={name}+{choice[0]} "
        f"data.train.response_field={choice[1]}. To leave it out, add those without '{name}+'"
    )


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value.strip()
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)


def is_answer(message: dict[str, Any]) -> bool:
    """OpenAI's format gives a weight of 0 to one that is not to be learned."""
    return message["role"] == "assistant" and message.get("weight") != 0


def _is_empty(message: dict[str, Any]) -> bool:
    says_nothing = not message["content"].strip() and not any(map(message.get, _BESIDE_CONTENT))
    return says_nothing and message["role"] in ("user", "assistant")


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object the keys of all, with null for those that it lacks."""
    if isinstance(value, JsonObject):
        return json.loads(json.dumps(value))
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _parsed(record: Record, field: str) -> Any:
    """Tables hold a list as JSON text."""
    return _from_json(record, field, record.values.get(field))


def _from_json(record: Record, field: str, value: Any) -> Any:
    try:
        return json.loads(value) if value and isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        kind = "an object" if field == "arguments" else "a list"
        raise record.error(f"'{field}' is text, and not {kind} in JSON ({error})") from None


def _paired(record: Record, choice: Sequence[str]) -> list[dict[str, Any]]:
    """The prompt is the record's instruction, the chosen fields, and then its material."""
    *prompts, response = choice
    chosen = set(map(fold_name, choice))
    before, after = (
        [name for name in names if name not in chosen and record.values.get(name)]
        for names in (["instruction"], _MATERIAL)
    )
    asked = [{"role": "user", "content": ""}]
    if len(prompts) == 1 and isinstance(record.values[prompts[0]], list):
        asked = _listed(record, prompts[0])
        parts = [asked[-1]["content"]]
    else:
        parts = [_joined(record, name) for name in prompts]
    parts = [*(_joined(record, n) for n in before), *parts, *(_joined(record, n) for n in after)]
    asked[-1]["content"] = "\n\n".join(filter(None, parts))
    if isinstance(record.values[response], list):
        return _history(record) + asked + _listed(record, response)
    return [*_history(record), *asked, {"role": "assistant", "content": record.text(response)}]


def _joined(record: Record, field: str) -> str:
    """A list, such as of passages or of answers to choose from, gives a line for each item."""
    value = record.values[field]
    items = value if isinstance(value, list) else [value]
    return "\n".join(record.as_text(item, f"'{field}'") for item in items)


def _history(record: Record) -> list[dict[str, Any]]:
    """Alpaca's earlier turns."""
    pairs = _parsed(record, "history") or []
    if not isinstance(pairs, list) or any(type(p) is not list or len(p) != 2 for p in pairs):
        raise record.error("'history' should be a list of [prompt, response] pairs")
    return [
        {"role": role, "content": record.as_text(text, "a turn of 'history'")}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _listed(record: Record, field: str) -> list[dict[str, Any]]:
    messages = _parsed(record, field)
    if not isinstance(messages, list) or not messages:
        raise record.error(f"'{field}' should be a list of messages, but is {messages!r:.60}")
    return [_message(record, message, f"message {n}") for n, message in enumerate(messages, 1)]


def _message(record: Record, given: Any, what: str) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise record.error(f"{what} is {given!r:.60}, not an object with a role and content")
    message = {key.strip().lower(): value for key, value in given.items() if value is not None}
    role = message.pop("from", message.get("role"))
    if str(role).strip().lower() not in _ROLES:
        raise record.error(f"{what} has the role {role!r:.40}, not user, assistant, system or tool")
    content = message.pop(
        "value", message.get("content", "" if message.keys() & _BESIDE_CONTENT else None)
    )
    if isinstance(content, list):
        parts = (part.get("text") if isinstance(part, dict) else part for part in content)
        content = "".join(record.as_text(part, f"a part of {what}") for part in parts)
    content = record.as_text(content, f"the content of {what}")
    return message | {"role": _ROLES[role.strip().lower()], "content": content}
