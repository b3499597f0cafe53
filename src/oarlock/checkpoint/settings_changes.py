"""Finds the settings that have changed since a checkpoint, and says which changes are safe.

Most settings, such as the learning rate or the layout, may change when a run resumes. A few would
make the saved state mean something else, so a resume refuses to change those settings unless
`resume.accept` names them.

A checkpoint never stores text that came from an environment variable, only a `${oc.env:NAME}`
reference to it. A short digest of the value is stored too, so that a change still shows.
"""

import json
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

from oarlock import secrets
from oarlock.checkpoint.metadata import SettingsMetadata
from oarlock.checkpoint.snapshot import encode_tree
from oarlock.errors import InputError
from oarlock.settings import Settings, flatten, patterns, to_data, to_stored_data
from oarlock.settings.environment import digest_of_setting

_UNSET = "(not set)"
_EMPTY_VALUES: tuple[object, ...] = (_UNSET, None, {}, [])
# These flags change which state the optimizer keeps.
_OPTIMIZER_STATE_FLAGS = ("optimizer.amsgrad", "optimizer.centered")
# These change which samples come after the saved position in the data.
_SAMPLE_ORDER_KEYS = ("seed", "data.shuffle", "data.shuffle_buffer")
# These change what the saved weights mean.
_WEIGHT_KEY_PREFIXES = ("model.", "lora.alpha")
# A run would have ended with other weights if any setting under one of these had been different.
_RESULT_KEYS = (
    "model",
    "task",
    "lora",
    "freeze",
    "init_from",
    "data.collate",
    "data.weights",
    "batch.size",
    "batch.tokens",
    "batch.schedule",
    "precision",
    "optimizer",
    "parameter_groups",
    "updates",
    "change_gradients",
    "tables",
    "schedule",
    "clip",
    "ema",
    "batch_norm",
    "sync_batch_norm",
)


class SettingChange(NamedTuple):
    """A setting's dotted key, with its old and its new value. It prints as `key: old -> new`."""

    key: str
    before: object
    after: object

    def __str__(self) -> str:
        return f"{self.key}: {_format_value(self.before)} -> {_format_value(self.after)}"


def _format_value(value: object) -> str:
    return _UNSET if value is _UNSET else json.dumps(value, ensure_ascii=False)


def as_json(data: object) -> Any:
    """Returns settings as the JSON values that a checkpoint stores, without tensors' contents."""
    return encode_tree(data, "settings", lambda key, tensor: None)


def diff_settings(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[SettingChange]:
    """Returns the differences between nested settings. Absent, null and empty count as equal."""
    old_values = flatten(before)
    new_values = flatten(after)
    changes = []
    for key in old_values | new_values:
        old = old_values.get(key, _UNSET)
        new = new_values.get(key, _UNSET)
        if _without_nulls(old) != _without_nulls(new) and not (
            old in _EMPTY_VALUES and new in _EMPTY_VALUES
        ):
            changes.append(SettingChange(key, old, new))
    return changes


def _without_nulls(value: object) -> object:
    """Leaves out the unset keys of a list's entries, since a later release may add such keys."""
    if isinstance(value, dict):
        return {name: item for name, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def environment_digests(settings: Settings) -> dict[str, str]:
    """Returns a digest of the value of each setting that comes from an environment variable.

    A checkpoint stores only the reference to the variable, so it needs the digest to notice a new
    value. A setting that may hold a credential gets no digest.
    """
    stored = flatten(as_json(to_stored_data(settings)))
    actual = flatten(as_json(to_data(settings)))
    digests = {}
    for key, stored_value in stored.items():
        if actual.get(key, stored_value) == stored_value:
            continue
        digest = _digest(key, actual[key])
        if digest:
            digests[key] = digest
    return digests


def _digest(key: str, value: object) -> str | None:
    return digest_of_setting(key, ignore_location(value))


def changes_since(run: SettingsMetadata, settings: Settings) -> list[SettingChange]:
    """Returns how the settings differ from those in a checkpoint's metadata.

    The changes are safe to print, because they show references in place of the environment's text.
    """
    saved = flatten(run["settings"])
    stored = flatten(as_json(to_stored_data(settings)))
    actual = flatten(as_json(to_data(settings)))
    saved_digests = run.get("environment", {})
    keys_with_new_digest = {
        key for key, digest in saved_digests.items() if digest != _digest(key, actual.get(key))
    }

    def has_new_value(change: SettingChange) -> bool:
        """Returns False if only the spelling changed, between a value and a reference to it."""
        if change.key in saved_digests:
            return change.key in keys_with_new_digest
        old = change.before
        if isinstance(old, str):
            old = secrets.resolve_references(old)
        return bool(old != actual.get(change.key, _UNSET))

    differences = diff_settings(saved, stored)
    changes = [change for change in differences if has_new_value(change)]
    # In these keys the reference is still the same, but the variable's value is not.
    for key in sorted(keys_with_new_digest - {change.key for change in differences}):
        changes.append(SettingChange(key, saved[key], f"{saved[key]}, with another value"))
    return changes


def is_accepted(key: str, accepted: list[str]) -> bool:
    """Returns whether a pattern of `resume.accept` matches a key, or a section that holds it."""
    return any(patterns.matches(pattern, key, below=True) for pattern in accepted)


def would_corrupt_run(change: SettingChange, data_is_fingerprinted: bool) -> bool:
    """Returns whether a resumed run would misread its saved state after this change.

    `data_is_fingerprinted` says that the training data has a reliable fingerprint. The caller then
    compares fingerprints, so a change in the training data's settings does not count here.
    """
    key = change.key
    if key.startswith(("data.train.", "data.path")) and key != "data.train.type":
        return not data_is_fingerprinted
    if _is_only_a_move(change):
        return False
    if key.startswith(_WEIGHT_KEY_PREFIXES):
        # The number of heads, for one, changes what the weights mean but not their shapes. Only a
        # dropout rate is known to be harmless.
        argument = key.rpartition(".")[2]
        return "drop" not in argument
    if key == "data.train.type":
        return not data_is_fingerprinted
    if key in _OPTIMIZER_STATE_FLAGS:
        return (change.before is True) != (change.after is True)
    if key == "parameter_groups":
        return _own_optimizers(change.before) != _own_optimizers(change.after)
    if re.fullmatch(r"updates\.[^.]+\.every", key):  # Is an update new, or gone?
        return _UNSET in (change.before, change.after)
    is_type = re.fullmatch(r"(updates\.[^.]+\.)?optimizer\.type", key) is not None
    return is_type or key in _SAMPLE_ORDER_KEYS


def _own_optimizers(groups: object) -> list[object]:
    """Returns the parameters and the type of each parameter group that has its own optimizer."""
    typed = [group for group in groups if group.get("type")] if isinstance(groups, list) else []
    return [(group["match"], group["ndim"], ignore_location(group["type"])) for group in typed]


def affects_result(change: SettingChange) -> bool:
    """Returns whether a finished run would have ended differently with this change."""
    is_result_key = any(f"{change.key}.".startswith(f"{key}.") for key in _RESULT_KEYS)
    return is_result_key and not _is_only_a_move(change)


def _is_only_a_move(change: SettingChange) -> bool:
    return ignore_location(change.before) == ignore_location(change.after)


def ignore_location(value: object) -> object:
    """Returns a value in a form that stays the same when a file or some code is moved.

    An absolute path becomes its file name, and `models/resnet.py:Net` becomes `net`, the class's
    name in lower case. Other text goes to lower case, unless it refers to an environment variable.
    """
    if not isinstance(value, str) or "${oc.env:" in value:
        return value
    code_reference = re.fullmatch(r"<?.+:([\w.]+)>?", value)
    if code_reference:
        return code_reference[1].lower()
    path = PurePath(value)
    return path.name if path.is_absolute() else value.lower()


def resume_error(folder: object, problems: list[str], acceptable: list[str]) -> InputError:
    """Returns the error that refuses a resume, and lists the user's ways out.

    Args:
        folder: The run folder.
        problems: A line for each change that is refused.
        acceptable: The `resume.accept` that would allow the resume, or nothing if none would.
    """
    lines = "".join(f"\n  {problem}" for problem in problems)
    message = (
        f"The run in {folder} cannot resume with these changes:{lines}\n"
        f"To start a new run from its weights, give another --out and init_from={folder}.\n"
        "To delete it and start anew, add --overwrite."
    )
    if acceptable:
        message += f"\nTo resume all the same, add resume.accept=[{','.join(acceptable)}]."
    return InputError(message)
