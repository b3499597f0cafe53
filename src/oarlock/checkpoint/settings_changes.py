"""Which changes of settings a resumed run can take."""

import json
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

from oarlock import secrets
from oarlock.checkpoint import snapshot
from oarlock.errors import InputError
from oarlock.settings import Settings, flatten, patterns, to_data, to_stored_data
from oarlock.settings.environment import digest_of_setting

_UNSET = "(not set)"
# Other arguments of these would read the saved state, or the position in the data, differently.
_OPTIMIZER_STATE = ("optimizer.type", "optimizer.amsgrad", "optimizer.centered")
_ORDER = ("seed", "data.shuffle")
_WEIGHTS = ("model.", "lora.alpha")
_RESULT = (
    *("model", "task", "lora", "freeze", "init_from", "data.collate", "batch.size", "precision"),
    *("optimizer", "parameter_groups", "tables", "schedule", "clip", "ema", "sync_batch_norm"),
)


class SettingChange(NamedTuple):
    key: str
    before: Any
    after: Any

    def __str__(self) -> str:
        before, after = (v if v is _UNSET else json.dumps(v, ensure_ascii=False) for v in self[1:])
        return f"{self.key}: {before} -> {after}"


def diff_settings(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[SettingChange]:
    old = flatten(before)
    new = flatten(after)
    found = [SettingChange(k, old.get(k, _UNSET), new.get(k, _UNSET)) for k in {**old, **new}]
    empty: tuple[Any, ...] = (_UNSET, None, {})
    return [
        c for c in found if c.before != c.after and not (c.before in empty and c.after in empty)
    ]


def as_json(data: Any) -> Any:
    return snapshot.encode_tree(data, "settings", lambda key, tensor: None)


def environment_digests(settings: Settings) -> dict[str, str]:
    """Returns what shows a change in a value that is stored only as a reference."""
    stored = flatten(as_json(to_stored_data(settings)))
    actual = flatten(as_json(to_data(settings)))
    borrowed = (key for key, value in stored.items() if actual.get(key, value) != value)
    digests = {key: digest_of_setting(key, ignore_location(actual[key])) for key in borrowed}
    return {key: digest for key, digest in digests.items() if digest}


def changes_since(run: Mapping[str, Any], settings: Settings) -> list[SettingChange]:
    """Returns those since a checkpoint's `run`. None shows text from the environment."""
    before = flatten(run["settings"])
    stored = flatten(as_json(to_stored_data(settings)))
    actual = flatten(as_json(to_data(settings)))
    found = diff_settings(before, stored)
    digests = run.get("environment", {})
    moved = {
        key
        for key, old in digests.items()
        if old != digest_of_setting(key, ignore_location(actual.get(key)))
    }

    def is_same(change: SettingChange) -> bool:
        if change.key in digests:
            return change.key not in moved
        old = (
            secrets.resolve_references(change.before)
            if isinstance(change.before, str)
            else change.before
        )
        return bool(old == actual.get(change.key, _UNSET))

    unseen = sorted(moved - {change.key for change in found})
    others = [
        SettingChange(key, before[key], f"{before[key]}, with another value") for key in unseen
    ]
    return [change for change in found if not is_same(change)] + others


def is_accepted(key: str, accepted: list[str]) -> bool:
    return any(patterns.matches(pattern, key, below=True) for pattern in accepted)


def corrupts(change: SettingChange, data_is_fingerprinted: bool) -> bool:
    key = change.key
    if key.startswith(("data.train.", "data.path")) and key != "data.train.type":
        return not data_is_fingerprinted
    if ignore_location(change.before) == ignore_location(change.after):
        return False
    if key.startswith(_WEIGHTS):
        # The number of heads, for one, changes what the weights mean but not their shapes.
        return "drop" not in key.rpartition(".")[2]
    if key == "data.train.type":
        return not data_is_fingerprinted
    if key in _OPTIMIZER_STATE[1:]:
        return (change.before is True) != (change.after is True)
    return key in (*_OPTIMIZER_STATE, *_ORDER)


def shapes_the_result(change: SettingChange) -> bool:
    is_decisive = any(f"{change.key}.".startswith(f"{key}.") for key in _RESULT)
    return is_decisive and ignore_location(change.before) != ignore_location(change.after)


def ignore_location(value: Any) -> Any:
    """A file that is now in another folder, or code that is now in another file, is no change."""
    if not isinstance(value, str):
        return value
    if "${oc.env:" in value:
        return value
    if code := re.fullmatch(r"<?.+:([\w.]+)>?", value):
        return code[1].lower()
    return PurePath(value).name if PurePath(value).is_absolute() else value.lower()


def resume_error(folder: object, problems: list[str], acceptable: list[str]) -> InputError:
    lines = "".join(f"\n  {problem}" for problem in problems)
    anyway = f"\nTo resume all the same, add resume.accept=[{','.join(acceptable)}]."
    return InputError(
        f"The run in {folder} cannot resume with these changes:{lines}\n"
        f"To start a new run from its weights, give another --out and init_from={folder}.\n"
        f"To delete it and start anew, add --overwrite.{anyway if acceptable else ''}"
    )
