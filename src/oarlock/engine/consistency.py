"""Confirms that all ranks have the same settings, code and data, or names those that do not."""

import functools
import hashlib
import json
import os
import socket
import sys
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from oarlock.checkpoint.settings_changes import environment_digests, ignore_location
from oarlock.data import fingerprint
from oarlock.data.loader import BatchLoader
from oarlock.data.sources import PositionsOnlySource
from oarlock.distributed import launchers
from oarlock.distributed.mesh import Mesh
from oarlock.errors import Disagreement
from oarlock.io.user_code import PACKAGE_ROOT, hash_source_files, is_user_file, module_file
from oarlock.settings import Settings, flatten, to_stored_data
from oarlock.watchdog.status import describe_ranks

_OF_THE_HOST = ("runtime.", "data.workers", "data.prefetch", "data.pin_memory", "data.readers.")
_MOST_SHOWN = 6

Differences = tuple[tuple[str, str, str], ...]
"""What differs, with the first rank's value and another's."""


def confirm_settings(settings: Settings, mesh: Mesh) -> None:
    """Files may be in other folders on other hosts."""
    if mesh.size > 1:
        given = (flatten(to_stored_data(settings)) | environment_digests(settings)).items()
        mine = {key: _shown(value) for key, value in given if not key.startswith(_OF_THE_HOST)}
        _confirm("settings", mine, lambda a, b: _differences(a, b, {**a, **b}), mesh)


def confirm_code(mesh: Mesh) -> None:
    """Ranks that one launcher has forked have it from the same files."""
    if mesh.size > 1 and launchers.STORE_FILE not in os.environ:
        mine = {name: version(name) for name in ("oarlock", "torch")} | _digests_of_sources()
        _confirm("code", mine, lambda a, b: _differences(a, b, a.keys() & b.keys()), mesh)


def confirmed_fingerprint(loader: BatchLoader, mesh: Mesh) -> dict[str, Any]:
    def differences(first: Any, mine: Any) -> Differences:
        if mine is None or not fingerprint.describe_difference(first, mine):
            return ()
        if first["size"] != mine["size"]:
            return (("the number of samples", str(first["size"]), str(mine["size"])),)
        return (
            ("the fingerprint", _digest(first | {"held": None}), _digest(mine | {"held": None})),
        )

    with mesh.sync_errors():
        # Only the first rank's is saved, and so only it reads all the files.
        read = functools.partial(fingerprint.compute_fingerprint, in_full=mesh.is_main)
        mine = (
            None if isinstance(loader.source, PositionsOnlySource) else loader.run_in_worker(read)
        )
    return _confirm("training data", mine, differences, mesh)


def _confirm(what: str, mine: Any, compare: Callable[[Any, Any], Differences], mesh: Mesh) -> Any:
    """Returns the first rank's. The ranks that are named are those that the most differ from."""
    first = mesh.broadcast_object(mine)
    alike = dict[Differences, list[int]]()
    for rank, differences in enumerate(mesh.all_gather_object(compare(first, mine))):
        alike.setdefault(differences, []).append(rank)
    if len(alike) == 1:
        return first
    hosts = mesh.all_gather_object(socket.gethostname())
    usual = max(alike, key=lambda differences: len(alike[differences]))
    found = usual or next(filter(None, alike))
    odd = alike[()] if usual else alike[found]
    lines = "".join(
        f"\n  {key}: {a if usual else b}, against {b if usual else a}"
        for key, a, b in found[:_MOST_SHOWN]
    )
    raise Disagreement(
        f"The ranks do not agree on their {what}: {describe_ranks(odd, hosts)} "
        f"differ{'s' * (len(odd) == 1)} from {describe_ranks(alike[usual], hosts)}.{lines}",
        tuple(rank for differences, ranks in alike.items() if differences for rank in ranks),
    )


def _differences(first: Mapping[str, str], mine: Mapping[str, str], keys: Any) -> Differences:
    values = ((key, first.get(key, "not set"), mine.get(key, "not set")) for key in sorted(keys))
    return tuple(entry for entry in values if entry[1] != entry[2])


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_shown, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{name}: {_shown(item)}' for name, item in value.items())}}}"
    return json.dumps(ignore_location(value), ensure_ascii=False)


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:10]


def _digests_of_sources() -> dict[str, str]:
    """Of Oarlock's imported files and the user's, which change while their versions do not."""
    digests = {}
    ours = f"{PACKAGE_ROOT}{os.sep}"
    for module in list(sys.modules.values()):
        if (file := module_file(module)) and (file.startswith(ours) or is_user_file(file)):
            package = vars(module).get("__package__") or ""
            name = "/".join([*filter(None, package.split(".")), Path(file).name])
            digests[name] = hash_source_files([Path(file)])
    return digests
