"""Which changes of settings a resumed run can take."""

import json
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

from oarlock.errors import InputError
from oarlock.settings import flatten, patterns

_UNSET = "(not set)"
# Other arguments of these would read the saved state, or the position in the data, differently.
_OPTIMIZER_STATE = ("optimizer.type", "optimizer.amsgrad", "optimizer.centered")
_ORDER = ("seed", "data.shuffle")
_WEIGHTS = ("model.", "lora.alpha")


class Change(NamedTuple):
    key: str
    before: Any
    after: Any

    def __str__(self) -> str:
        before, after = (v if v is _UNSET else json.dumps(v, ensure_ascii=False) for v in self[1:])
        return f"{self.key}: {before} -> {after}"


def changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[Change]:
    old, new = flatten(before), flatten(after)
    found = [Change(k, old.get(k, _UNSET), new.get(k, _UNSET)) for k in {**old, **new}]
    empty: tuple[Any, ...] = (_UNSET, None, {})
    return [
        c for c in found if c.before != c.after and not (c.before in empty and c.after in empty)
    ]


def is_accepted(key: str, accepted: list[str]) -> bool:
    return any(patterns.matches(pattern, key, below=True) for pattern in accepted)


def corrupts(change: Change, data_is_fingerprinted: bool) -> bool:
    key = change.key
    if key.startswith(("data.train.", "data.path")) and key != "data.train.type":
        return not data_is_fingerprinted
    if unmoved(change.before) == unmoved(change.after):
        return False
    if key.startswith(_WEIGHTS):
        # The number of heads, for one, changes what the weights mean but not their shapes.
        return "drop" not in key.rpartition(".")[2]
    if key == "data.train.type":
        return not data_is_fingerprinted
    if key in _OPTIMIZER_STATE[1:]:
        return (change.before is True) != (change.after is True)
    return key in (*_OPTIMIZER_STATE, *_ORDER)


def unmoved(value: Any) -> Any:
    """A file that is now in another folder, or code that is now in another file, is no change."""
    if not isinstance(value, str):
        return value
    if code := re.fullmatch(r"<?.+:([\w.]+)>?", value):
        return code[1].lower()
    return PurePath(value).name if PurePath(value).is_absolute() else value.lower()


def refusal(folder: object, problems: list[str], acceptable: list[str]) -> InputError:
    lines = "".join(f"\n  {problem}" for problem in problems)
    anyway = f"\nTo resume all the same, add resume.accept=[{','.join(acceptable)}]."
    return InputError(
        f"The run in {folder} cannot resume with these changes:{lines}\n"
        f"To start a new run from its weights, give another --out and init_from={folder}.\n"
        f"To delete it and start anew, add --overwrite.{anyway if acceptable else ''}"
    )
