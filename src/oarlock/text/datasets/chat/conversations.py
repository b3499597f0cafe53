"""Records as lists of messages: `messages`, ShareGPT, or a prompt and a response."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from oarlock.text.readers.formats import File
from oarlock.text.readers.reading import read_records
from oarlock.text.readers.records import Record, folded
from oarlock.text.readers.streams import Watcher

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
_MATERIAL = ("input", "context")
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function"), "tool"),
    **{role: role for role in ("system", "developer", "ipython")},
}
_HINT = "Name two in data.train.prompt_field and .response_field, or a list's in data.train.field."


class Layout(NamedTuple):
    """What the user has said of the records. What is None is found by its usual names."""

    field: str | None
    prompt: str | None
    response: str | None
    system: str | None


class Conversation(NamedTuple):
    messages: list[dict[str, Any]]
    tools: Any
    record: Record


def conversations(file: File, layout: Layout, watcher: Watcher) -> Iterator[Conversation]:
    choices: list[tuple[str, ...]] = [*((name,) for name in _LISTS), *_PAIRS]
    optional = ["system", "tools", "history", *_MATERIAL]
    if layout.prompt and layout.response:
        choices = [(layout.prompt, layout.response)]
    elif layout.field:
        choices = [(layout.field,)]
    empty, first = 0, ""
    for record in read_records(file, *choices, optional=optional, hint=_HINT, watcher=watcher):
        choice = next(
            c for c in choices if c[0] == next(iter(record.values)) and c[-1] in record.values
        )
        messages = _listed(record, choice[0]) if len(choice) == 1 else _paired(record, *choice)
        system = record.text("system") if record.values.get("system") else layout.system
        if system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        if not any(map(is_answer, messages)):
            raise record.error("no message is the assistant's, so there is nothing to learn")
        if any(map(_is_empty, messages)):
            empty, first = empty + 1, first or record.where
            continue
        tools = _parsed(record, "tools") or None
        if record.unit == "row":
            messages, tools = _without_nulls(messages), _without_nulls(tools)
        yield Conversation(messages, tools, record)
    if empty:
        watcher.warn(f"Records with an empty turn were left out: {empty:,}. The first is {first}.")


def is_answer(message: dict[str, Any]) -> bool:
    """OpenAI's format gives a weight of 0 to one that is not to be learned."""
    return message["role"] == "assistant" and message.get("weight") != 0


def _is_empty(message: dict[str, Any]) -> bool:
    says_nothing = not message["content"].strip() and not message.get("tool_calls")
    return says_nothing and message["role"] in ("user", "assistant")


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object the keys of all, with null for those that it lacks."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _parsed(record: Record, field: str) -> Any:
    """Tables hold a list as JSON text."""
    value = record.values.get(field)
    try:
        return json.loads(value) if value and isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise record.error(f"'{field}' is text, and not a list in JSON ({error})") from None


def _paired(record: Record, prompt: str, response: str) -> list[dict[str, Any]]:
    def turns(field: str, role: str) -> list[dict[str, Any]]:
        if isinstance(record.values[field], list):
            return _listed(record, field)
        return [{"role": role, "content": record.text(field)}]

    asked = turns(prompt, "user")
    for field in _MATERIAL if folded(prompt) in ("instruction", "question") else ():
        if field != folded(response) and record.values.get(field):
            asked[-1]["content"] += f"\n\n{record.text(field)}"
    return _history(record) + asked + turns(response, "assistant")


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
    content = message.pop("value", message.get("content", "" if "tool_calls" in message else None))
    if isinstance(content, list):
        parts = (part.get("text") if isinstance(part, dict) else part for part in content)
        content = "".join(record.as_text(part, f"a part of {what}") for part in parts)
    content = record.as_text(content, f"the content of {what}")
    return message | {"role": _ROLES[role.strip().lower()], "content": content}
