"""Records the command, code and packages of each start of a run, so that it can be reproduced.

Each start gets a numbered folder under `origin/` in the run folder, with these files. A thread
writes them during the first steps, and takes secrets out of each.

    origin.json        the time, command, host, number of ranks and git commit
    settings.yaml      the resolved settings
    packages.txt       the installed packages and their versions
    changes.diff       uncommitted changes to the source files that the run uses
    source.zip         those source files
    environment.txt    the report of `torch.utils.collect_env`
"""

import contextlib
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
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path

from oarlock.io.atomic import atomic_write
from oarlock.secrets import DISTINCT_LENGTH, placeholders, redact
from oarlock.settings import Settings, to_yaml
from oarlock.settings.registry import format_error
from oarlock.tracking.run_folder import RunFolder
from oarlock.tracking.source_files import SourceFinder, run_command, run_git

log = logging.getLogger(__name__)

_MAX_LEFT_OUT_NAMES = 100


class OriginRecorder:
    """Writes the `origin/NNNN` folder of one start, from a thread that the constructor starts.

    A file that cannot be written gives a warning, and never stops the run.
    """

    def __init__(self, folder: RunFolder, settings: Settings, step: int, ranks: int) -> None:
        earlier = [int(path.name) for path in folder.origin.glob("[0-9]*") if path.name.isdecimal()]
        self._folder = folder.origin / f"{max(earlier, default=0) + 1:04d}"
        self._written_files = folder.written_files
        self._settings = settings
        self._sources = SourceFinder(settings)
        self._max_bytes = int(settings.log.source_megabytes * 1e6)
        # Only long secrets are replaced, because a short one would match ordinary code too.
        self._secrets = placeholders(DISTINCT_LENGTH)
        is_spawned = "--multiprocessing-fork" in sys.orig_argv
        arguments = sys.argv if is_spawned else sys.orig_argv[1:]
        self._summary: dict[str, object] = {
            "time": datetime.now().astimezone().isoformat(timespec="seconds"),
            "step": step,
            "command": shlex.join(redact([sys.executable, *arguments])),
            "directory": str(Path.cwd()),
            "host": platform.node(),
            "ranks": ranks,
            "python": platform.python_version(),
        }
        self._start_time = time.time()
        self._has_run_ended = threading.Event()
        self._source_files: list[Path] = []
        self._left_out: list[str] = []
        self._thread = threading.Thread(target=self._record, name="oarlock-origin", daemon=True)
        self._thread.start()

    def finish(self, deadline: float) -> None:
        """Has the thread add the modules that were imported during the run, and waits for it.

        `deadline` is a time on the clock of `time.monotonic`.
        """
        self._has_run_ended.set()
        self._thread.join(max(0, deadline - time.monotonic()))

    def _record(self) -> None:
        self._attempt(self._record_start)
        self._attempt(self._record_git_state)
        self._attempt(self._archive_sources)
        self._attempt(self._record_environment)
        self._has_run_ended.wait()
        self._attempt(self._archive_late_imports)

    def _attempt(self, record_part: Callable[[], None]) -> None:
        try:
            record_part()
        except Exception as error:
            log.warning("The record in %s lacks a part. %s", self._folder, format_error(error))

    def _record_start(self) -> None:
        self._folder.mkdir(parents=True)
        self._source_files = self._sources.files()
        self._update_summary()
        self._write("settings.yaml", to_yaml(self._settings))
        self._write("packages.txt", "".join(f"{line}\n" for line in _installed_packages()))

    def _record_git_state(self) -> None:
        """Records the commit and the branch, and the uncommitted changes to the source files."""
        above = (top for folder in self._sources.folders for top in (folder, *folder.parents))
        repository = next((folder for folder in above if os.path.lexists(folder / ".git")), None)
        head = None
        if repository is not None:
            head = run_git(repository, "rev-parse", "HEAD", "--abbrev-ref", "HEAD")
        if repository is None or not head:
            self._update_summary(git=None)
            return
        diff = _uncommitted_changes(repository, self._source_files)
        changed_files = run_git(repository, "diff-index", "--numstat", "HEAD")
        commit, branch = os.fsdecode(head).split()
        if diff:
            self._write("changes.diff", redact(diff, self._secrets)[: self._max_bytes])
        git = {
            "folder": str(repository),
            "commit": commit,
            "branch": branch,
            "changed": None if changed_files is None else bool(changed_files),
            "diff_is_cut": len(diff) > self._max_bytes,
        }
        self._update_summary(git=git)

    def _archive_sources(self, late: list[Path] | None = None) -> None:
        """Writes `source.zip`, with as many of the source files as `log.source_megabytes` allows.

        `late` lists modules that were imported after the start. They are appended to a copy of the
        existing archive. The archive is not rebuilt, because its files may have been edited since.
        """
        archive_path = self._folder / "source.zip"
        left_out = list(self._left_out)
        with self._new_file(archive_path) as partial:
            if late:
                shutil.copyfile(archive_path, partial)
            with zipfile.ZipFile(partial, "a" if late else "w") as archive:
                left_out += self._add_to_archive(archive, late or self._source_files)
        self._left_out = left_out[:_MAX_LEFT_OUT_NAMES]
        source = {
            "folder": str(self._sources.root),
            "files": len(archive.filelist),
            "left_out": self._left_out,
        }
        self._update_summary(source=source)
        if left_out:
            log.warning(
                "%d source files are not in %s. log.source_megabytes is the limit.",
                len(left_out),
                archive_path,
            )

    def _add_to_archive(self, archive: zipfile.ZipFile, files: list[Path]) -> list[str]:
        """Adds the files that are readable and fit, and returns the names of the others."""
        left_out = []
        room = self._max_bytes - sum(entry.file_size for entry in archive.filelist)
        for path in files:
            name = self._sources.archive_name(path)
            size = path.stat().st_size if os.access(path, os.R_OK) else None
            if size is None or size > room:
                left_out.append(name)
                continue
            room -= size
            entry = zipfile.ZipInfo.from_file(path, name, strict_timestamps=False)
            content = redact(path.read_bytes(), self._secrets)
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED, compresslevel=1)
        return left_out

    def _archive_late_imports(self) -> None:
        """Archives modules that were imported during the run, unless edited since the run began."""
        new = [file for file in self._sources.files() if file not in self._source_files]
        unedited = [file for file in new if file.stat().st_mtime < self._start_time]
        if unedited:
            self._archive_sources(unedited)

    def _record_environment(self) -> None:
        self._write("environment.txt", _environment_report() + "\n")

    def _update_summary(self, **entries: object) -> None:
        self._summary |= entries
        self._write("origin.json", json.dumps(self._summary, indent=2) + "\n")

    def _write(self, name: str, content: str | bytes) -> None:
        raw = content.encode(errors="replace") if isinstance(content, str) else content
        with self._new_file(self._folder / name) as partial:
            partial.write_bytes(redact(raw, self._secrets))

    @contextlib.contextmanager
    def _new_file(self, path: Path) -> Iterator[Path]:
        """Yields a temporary path, which becomes `path` when the block ends.

        Both paths are added to the run's `WrittenFiles`, since a kill may leave the temporary one.
        """
        with atomic_write(path) as partial:
            self._written_files.add(partial, path)
            yield partial


def _uncommitted_changes(repository: Path, files: list[Path]) -> bytes:
    """Returns a patch from the repository's HEAD to the present text of these files."""
    pathspecs = [f":(literal){file}" for file in files if file.is_relative_to(repository)]
    if not pathspecs:
        return b""
    # Unlike `git diff`, this runs none of the user's diff drivers, which may decrypt files.
    diff = run_git(repository, "diff-index", "--patch", "HEAD", "--", *pathspecs) or b""
    # An entry for a binary file would make `git apply` refuse the whole patch.
    entries = re.split(rb"(?m)^(?=diff --git )", diff)
    return b"".join(entry for entry in entries if not re.search(rb"(?m)^Binary files ", entry))


def _installed_packages() -> list[str]:
    """Returns `name==version` for each installed package.

    It parses the names of the `.dist-info` folders, because `importlib.metadata` is slow.
    """
    versions: dict[str, str] = {}
    for folder in list(sys.path):
        if not os.path.isdir(folder) or not os.access(folder, os.R_OK):  # noqa: PTH112
            continue
        for entry in os.listdir(folder):
            stem, _, suffix = entry.rpartition(".")
            if suffix in ("dist-info", "egg-info") and "-" in stem:
                name, version, *_ = stem.split("-")
                versions.setdefault(name.lower().replace("_", "-"), version)
    return [f"{name}=={version}" for name, version in sorted(versions.items())]


@functools.cache
def _environment_report() -> str:
    """Returns the report of `torch.utils.collect_env`, without its slow calls of pip and conda.

    It changes a private copy of that module, so the module that others import stays as it is.
    """
    spec = importlib.util.find_spec("torch.utils.collect_env")
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)

    def run(command: str | list[str]) -> tuple[int, str, str]:
        if "-mpip" in command:
            return 0, "\n".join(_installed_packages()), ""
        status, output = run_command(command)
        return status, output.decode(errors="replace").strip(), ""

    vars(module).update(run=run, get_conda_packages=lambda *_: None)
    return module.get_pretty_env_info()
