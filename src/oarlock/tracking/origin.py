"""Where each start of a run came from: its command, code and packages.

Records where each start of a run came from. A thread does it, beside the first steps.
"""

import functools
import importlib.util
import json
import logging
import os
import platform
import re
import shlex
import shutil
import sys
import threading
import time
import zipfile
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any

from oarlock.secrets import DISTINCT_LENGTH, placeholders, redact
from oarlock.settings import Settings, to_yaml
from oarlock.settings.registry import format_error
from oarlock.tracking import source_files
from oarlock.tracking.run_folder import RunFolder
from oarlock.tracking.source_files import SourceFinder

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
        status, output = source_files.run_command(command)
        return status, output.decode(errors="replace").strip(), ""

    module.run = run
    module.get_conda_packages = lambda *_: None
    return module.get_pretty_env_info()


class OriginRecorder:
    def __init__(self, folder: RunFolder, settings: Settings, step: int, ranks: int) -> None:
        earlier = [int(path.name) for path in folder.origin.glob("[0-9]*") if path.name.isdecimal()]
        self._folder = folder.origin / f"{max(earlier, default=0) + 1:04d}"
        self._written = folder.written_files
        self._settings = settings
        self._sources = SourceFinder(settings)
        self._most_bytes = int(settings.log.source_megabytes * 1e6)
        self._keys = placeholders(DISTINCT_LENGTH)  # Shorter ones would spoil the code.
        words = sys.argv if "--multiprocessing-fork" in sys.orig_argv else sys.orig_argv[1:]
        self._facts: dict[str, Any] = {
            "time": datetime.now().astimezone().isoformat(timespec="seconds"),
            "step": step,
            "command": shlex.join(redact([sys.executable, *words])),
            "directory": str(Path.cwd()),
            "host": platform.node(),
            "ranks": ranks,
            "python": platform.python_version(),
        }
        self._began = time.time()
        self._has_ended = threading.Event()
        self._files: list[Path] = []
        self._thread = threading.Thread(target=self._record, name="oarlock-origin", daemon=True)
        self._thread.start()

    def wait(self, deadline: float) -> None:
        """At the end of the run, which may have imported more of the user's modules."""
        self._has_ended.set()
        self._thread.join(max(0, deadline - time.monotonic()))

    def _record(self) -> None:
        self._attempt(self._start, self._commit, self._archive, self._environment)
        self._has_ended.wait()
        self._attempt(self._add_late_imports)

    def _add_late_imports(self) -> None:
        late = [file for file in self._sources.files() if file not in self._files]
        if late := [file for file in late if file.stat().st_mtime < self._began]:
            self._archive(late)

    def _attempt(self, *parts: Callable[[], None]) -> None:
        for part in parts:
            try:
                part()
            except Exception as error:
                log.warning("The record in %s lacks a part. %s", self._folder, format_error(error))

    def _write(self, name: str, content: str | bytes) -> None:
        raw = content.encode(errors="replace") if isinstance(content, str) else content
        partial = self._folder / f".{name}.partial"
        self._written.add(partial, self._folder / name)
        partial.write_bytes(redact(raw, self._keys))
        partial.replace(self._folder / name)

    def _note(self, **facts: Any) -> None:
        self._facts |= facts
        self._write("origin.json", json.dumps(self._facts, indent=2) + "\n")

    def _start(self) -> None:
        self._folder.mkdir(parents=True)
        self._files = self._sources.files()
        self._note()
        self._write("settings.yaml", to_yaml(self._settings))
        self._write("packages.txt", "".join(f"{line}\n" for line in _packages()))

    def _commit(self) -> None:
        above = (top for folder in self._sources.folders for top in (folder, *folder.parents))
        top = next((folder for folder in above if os.path.lexists(folder / ".git")), None)
        head = top and source_files.run_git(top, "rev-parse", "HEAD", "--abbrev-ref", "HEAD")
        if not top or not head:
            self._note(git=None)
            return
        used = [f":(literal){file}" for file in self._files if file.is_relative_to(top)]
        # Unlike `git diff`, this runs none of the user's drivers, which may decrypt files.
        diff = (
            source_files.run_git(top, "diff-index", "--patch", "HEAD", "--", *used) if used else b""
        )
        patch = source_files.run_git(top, "diff-index", "--numstat", "HEAD")
        commit, branch = os.fsdecode(head).split()
        changed = None if patch is None else bool(patch)
        # An entry for a binary file would make `git apply` refuse them all.
        entries = re.split(rb"(?m)^(?=diff --git )", diff or b"")
        diff = b"".join(entry for entry in entries if not re.search(rb"(?m)^Binary files ", entry))
        found = {"folder": str(top), "commit": commit, "branch": branch, "changed": changed}
        if diff:
            self._write("changes.diff", redact(diff, self._keys)[: self._most_bytes])
        self._note(git=found | {"diff_is_cut": len(diff or b"") > self._most_bytes})

    def _archive(self, late: list[Path] | None = None) -> None:
        """Late files are added to a copy, because the others may have been edited since."""
        whole = self._folder / "source.zip"
        partial = self._folder / ".source.zip.partial"
        self._written.add(partial, whole)
        if late:
            shutil.copyfile(whole, partial)
        left_out = list(self._facts.get("source", {}).get("left_out", ()))
        with zipfile.ZipFile(partial, "a" if late else "w") as archive:
            room = self._most_bytes - sum(entry.file_size for entry in archive.filelist)
            for path in late or self._files:
                name = self._sources.name_of(path)
                if not os.access(path, os.R_OK) or (size := path.stat().st_size) > room:
                    left_out.append(name)
                    continue
                room -= size
                entry = zipfile.ZipInfo.from_file(path, name, strict_timestamps=False)
                content = redact(path.read_bytes(), self._keys)
                archive.writestr(entry, content, zipfile.ZIP_DEFLATED, compresslevel=1)
        partial.replace(whole)
        counts = {"files": len(archive.filelist), "left_out": left_out[:_MOST_NAMED]}
        self._note(source={"folder": str(self._sources.root), **counts})
        if left_out:
            log.warning(
                "%d source files are not in %s. log.source_megabytes is the limit.",
                *(len(left_out), self._folder / "source.zip"),
            )

    def _environment(self) -> None:
        self._write("environment.txt", _environment_report() + "\n")
