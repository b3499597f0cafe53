"""Records where each start of a run came from. A thread does it, beside the first steps."""

import functools
import importlib.util
import json
import logging
import os
import platform
import re
import shlex
import sys
import threading
import time
import zipfile
from datetime import datetime
from pathlib import Path
from typing import Any

from oarlock.settings import Settings, to_yaml
from oarlock.settings.blocks.registry import explain
from oarlock.tracking.folder import RunFolder
from oarlock.tracking.origin import commands
from oarlock.tracking.origin.sources import PRIVATE, Sources
from oarlock.tracking.secrets import keys_in_environment, redacted

log = logging.getLogger(__name__)

_MOST_NAMED = 100


def _packages() -> list[str]:
    """From the names of their folders: reading each one's metadata is slow."""
    versions: dict[str, str] = {}
    for folder in filter(os.path.isdir, list(sys.path)):
        for entry in os.listdir(folder) if os.access(folder, os.R_OK) else ():
            stem, _, suffix = entry.rpartition(".")
            if suffix in ("dist-info", "egg-info") and "-" in stem:
                name, version, *_ = stem.split("-")
                versions.setdefault(name.lower().replace("_", "-"), version)
    return [f"{name}=={version}" for name, version in sorted(versions.items())]


@functools.cache
def _environment_report() -> str:
    """PyTorch's, from a copy of its module that asks neither pip nor conda: they take seconds."""
    spec = importlib.util.find_spec("torch.utils.collect_env")
    assert spec is not None and spec.loader is not None
    module: Any = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)

    def run(command: str | list[str]) -> tuple[int, str, str]:
        if "-mpip" in command:
            return 0, "\n".join(_packages()), ""
        status, output = commands.run(command)
        return status, output.decode(errors="replace").strip(), ""

    module.run, module.get_conda_packages = run, lambda *_: None
    return module.get_pretty_env_info()


class Origin:
    def __init__(self, folder: RunFolder, settings: Settings, step: int, ranks: int) -> None:
        earlier = [int(path.name) for path in folder.origin.glob("[0-9]*") if path.name.isdecimal()]
        self._folder = folder.origin / f"{max(earlier, default=0) + 1:04d}"
        self._settings, self._sources = settings, Sources(settings)
        self._most_bytes = int(settings.log.source_megabytes * 1e6)
        self._keys = keys_in_environment()
        words = sys.argv if "--multiprocessing-fork" in sys.orig_argv else sys.orig_argv[1:]
        self._facts: dict[str, Any] = {
            "time": datetime.now().astimezone().isoformat(timespec="seconds"),
            "step": step,
            "command": shlex.join(redacted([sys.executable, *words], self._keys)),
            "directory": str(Path.cwd()),
            "host": platform.node(),
            "ranks": ranks,
            "python": platform.python_version(),
        }
        self._thread = threading.Thread(target=self._record, name="oarlock-origin", daemon=True)
        self._thread.start()

    def wait(self, deadline: float) -> None:
        self._thread.join(max(0, deadline - time.monotonic()))

    def _record(self) -> None:
        for part in (self._start, self._commit, self._archive, self._environment):
            try:
                part()
            except Exception as error:
                log.warning("The record in %s lacks a part. %s", self._folder, explain(error))

    def _write(self, name: str, content: str | bytes) -> None:
        raw = content.encode(errors="replace") if isinstance(content, str) else content
        partial = self._folder / f".{name}.partial"
        partial.write_bytes(redacted(raw, self._keys))
        partial.replace(self._folder / name)

    def _note(self, **facts: Any) -> None:
        self._facts |= facts
        self._write("origin.json", json.dumps(self._facts, indent=2) + "\n")

    def _start(self) -> None:
        self._folder.mkdir(parents=True)
        self._note()
        self._write("settings.yaml", to_yaml(self._settings))
        self._write("packages.txt", "".join(f"{line}\n" for line in _packages()))

    def _commit(self) -> None:
        above = (top for folder in self._sources.folders for top in (folder, *folder.parents))
        top = next((folder for folder in above if os.path.lexists(folder / ".git")), None)
        head = top and commands.git(top, "rev-parse", "HEAD", "--abbrev-ref", "HEAD")
        if not top or not head:
            self._note(git=None)
            return
        left_out = [f":(exclude,glob,icase)**/{p}{below}" for p in PRIVATE for below in ("", "/**")]
        # Unlike `git diff`, this runs none of the user's drivers, which may decrypt files.
        diff = commands.git(top, "diff-index", "--patch", "HEAD", "--", ".", *left_out)
        commit, branch = os.fsdecode(head).split()
        changed = None if diff is None else bool(diff)
        # An entry for a binary file would make `git apply` refuse them all.
        entries = re.split(rb"(?m)^(?=diff --git )", diff or b"")
        diff = b"".join(entry for entry in entries if not re.search(rb"(?m)^Binary files ", entry))
        found = {"folder": str(top), "commit": commit, "branch": branch, "changed": changed}
        if diff:
            self._write("changes.diff", redacted(diff, self._keys)[: self._most_bytes])
        self._note(git=found | {"diff_is_cut": len(diff or b"") > self._most_bytes})

    def _archive(self) -> None:
        files, room, left_out = self._sources.files(), self._most_bytes, []
        partial = self._folder / ".source.zip.partial"
        with zipfile.ZipFile(partial, "w") as archive:
            for path in files:
                name = self._sources.name_of(path)
                if not os.access(path, os.R_OK) or (size := path.stat().st_size) > room:
                    left_out.append(name)
                    continue
                room -= size
                entry = zipfile.ZipInfo.from_file(path, name, strict_timestamps=False)
                content = redacted(path.read_bytes(), self._keys)
                archive.writestr(entry, content, zipfile.ZIP_DEFLATED, compresslevel=1)
        partial.replace(self._folder / "source.zip")
        counts = {"files": len(files) - len(left_out), "left_out": left_out[:_MOST_NAMED]}
        self._note(source={"folder": str(self._sources.root), **counts})
        if left_out:
            log.warning(
                "%d source files are not in %s. log.source_megabytes is the limit.",
                *(len(left_out), self._folder / "source.zip"),
            )

    def _environment(self) -> None:
        self._write("environment.txt", _environment_report() + "\n")
