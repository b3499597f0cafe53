"""Checks that all ranks have the same settings, code and data, and names those that do not."""

import functools
import hashlib
import json
import os
import socket
import sys
from collections.abc import Callable, Iterable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

from oarlock import secrets
from oarlock.checkpoint.settings_changes import environment_digests, ignore_location
from oarlock.data import fingerprint
from oarlock.data.loader import BatchLoader
from oarlock.data.sources import PositionsOnlySource
from oarlock.distributed import launchers
from oarlock.distributed.mesh import Mesh
from oarlock.errors import Disagreement, InputError
from oarlock.io import pins
from oarlock.io.user_code import PACKAGE_ROOT, hash_source_files, is_user_file, module_file
from oarlock.settings import Settings, flatten, to_stored_data
from oarlock.watchdog.status import describe_ranks

_PER_HOST_SETTINGS = (
    "runtime.",
    "data.workers",
    "data.prefetch",
    "data.pin_memory",
    "data.readers.",
)
_MAX_DIFFERENCES_SHOWN = 6

Value = TypeVar("Value")

Differences = tuple[tuple[str, str, str], ...]
"""For each thing that differs: its name, the first rank's value, and another rank's value."""


def check_same_settings(settings: Settings, mesh: Mesh) -> None:
    """Raises an error if the ranks' settings differ.

    A path may name another folder on each host, and `_PER_HOST_SETTINGS` may differ freely.
    """
    if mesh.size == 1:
        return
    flat_settings = flatten(to_stored_data(settings)) | environment_digests(settings)
    values = {
        key: _format_setting(value)
        for key, value in flat_settings.items()
        if not key.startswith(_PER_HOST_SETTINGS)
    }
    _check_same("settings", values, lambda a, b: _diff(a, b, a.keys() | b.keys()), mesh)


def check_same_code(mesh: Mesh) -> None:
    """Refuses ranks whose libraries' versions or imported source files differ."""
    is_forked_by_one_launcher = launchers.STORE_FILE in os.environ
    if mesh.size == 1 or is_forked_by_one_launcher:
        return
    values = {name: version(name) for name in ("oarlock", "torch")} | _hash_imported_files()
    _check_same("code", values, lambda a, b: _diff(a, b, a.keys() & b.keys()), mesh)


def check_same_data(loader: BatchLoader, mesh: Mesh) -> dict[str, Any]:
    """Refuses ranks whose training data differs, and returns the first rank's fingerprint of it."""
    own_fingerprint = None
    with mesh.sync_errors():
        if not isinstance(loader.source, PositionsOnlySource):
            # Only the first rank's fingerprint is saved in checkpoints, so only that rank computes
            # the slow, full version, which digests everything that the dataset holds.
            compute = functools.partial(fingerprint.compute_fingerprint, in_full=mesh.is_main)
            own_fingerprint = loader.run_without_trace(compute)
    first_fingerprint = _check_same("training data", own_fingerprint, _diff_fingerprints, mesh)
    assert first_fingerprint is not None  # The first rank always reads data.
    return first_fingerprint


def agree_on_pins(mesh: Mesh) -> dict[str, str]:
    """Shares the values of `oarlock.pinned` among all ranks, and returns them for a checkpoint."""
    for rank_pins in mesh.all_gather_object(dict(pins.values)):
        for name, value in rank_pins.items():
            own_value = pins.values.setdefault(name, value)
            if own_value != value:
                raise InputError(
                    f"The hosts do not agree on {name}: {own_value} against {value}. Start again, "
                    "with one time zone, and with one cache of the hub or a way to it for each."
                )
    return {secrets.with_references(name): value for name, value in pins.values.items()}


def _check_same(
    what: str, value: Value, compare: Callable[[Value, Value], Differences], mesh: Mesh
) -> Value:
    """Returns the first rank's `value` if `compare` finds all ranks' values to be the same.

    Otherwise it raises `Disagreement`, which names ranks that differ from the majority.
    """
    first_value = mesh.broadcast_object(value)
    # The ranks are sorted by how they differ from the first rank. The key `()` has the first rank
    # itself, and the ranks that agree with it.
    groups: dict[Differences, list[int]] = {}
    for rank, differences in enumerate(mesh.all_gather_object(compare(first_value, value))):
        groups.setdefault(differences, []).append(rank)
    if len(groups) == 1:
        return first_value

    hosts = mesh.all_gather_object(socket.gethostname())
    majority = max(groups, key=lambda differences: len(groups[differences]))
    if majority:  # The first rank is the odd one out.
        odd_ranks = groups[()]
        shown = majority
    else:
        minority = next(filter(None, groups))
        odd_ranks = groups[minority]
        shown = tuple((key, other, first) for key, first, other in minority)
    lines = "".join(
        f"\n  {key}: {odd}, against {usual}" for key, odd, usual in shown[:_MAX_DIFFERENCES_SHOWN]
    )
    verb = "differs" if len(odd_ranks) == 1 else "differ"
    raise Disagreement(
        f"The ranks do not agree on their {what}: {describe_ranks(odd_ranks, hosts)} {verb} from "
        f"{describe_ranks(groups[majority], hosts)}.{lines}",
        tuple(rank for differences, ranks in groups.items() if differences for rank in ranks),
    )


def _diff(first: Mapping[str, str], own: Mapping[str, str], keys: Iterable[str]) -> Differences:
    entries = ((key, first.get(key, "not set"), own.get(key, "not set")) for key in sorted(keys))
    return tuple(entry for entry in entries if entry[1] != entry[2])


def _diff_fingerprints(first: dict[str, Any] | None, own: dict[str, Any] | None) -> Differences:
    """Compares two fingerprints of the data. A rank that reads no data has none."""
    if first is None or own is None or not fingerprint.describe_difference(first, own):
        return ()
    if first["size"] != own["size"]:
        return (("the number of samples", str(first["size"]), str(own["size"])),)
    return (("the fingerprint", _short_hash(first), _short_hash(own)),)


def _short_hash(data_fingerprint: dict[str, Any]) -> str:
    """Returns a hash for a message. It omits `held`, which only the first rank computes."""
    common_part = data_fingerprint | {"held": None}
    return hashlib.sha256(repr(common_part).encode()).hexdigest()[:10]


def _format_setting(value: object) -> str:
    if isinstance(value, list):
        return "[" + ", ".join(map(_format_setting, value)) + "]"
    if isinstance(value, dict):
        items = (f"{name}: {_format_setting(item)}" for name, item in value.items())
        return "{" + ", ".join(items) + "}"
    return json.dumps(ignore_location(value), ensure_ascii=False)


def _hash_imported_files() -> dict[str, str]:
    """Hashes Oarlock's and the user's imported files, whose edits no version number shows."""
    hashes = {}
    oarlock_prefix = f"{PACKAGE_ROOT}{os.sep}"
    for module in list(sys.modules.values()):
        file = module_file(module)
        if file and (file.startswith(oarlock_prefix) or is_user_file(file)):
            package = vars(module).get("__package__") or ""
            name = "/".join([*filter(None, package.split(".")), Path(file).name])
            hashes[name] = hash_source_files([Path(file)])
    return hashes
