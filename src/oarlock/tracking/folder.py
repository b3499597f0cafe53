"""The run folder: who may write in it, and what in it belongs to a run."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from oarlock.errors import InputError, listing

_MARK = "# The resolved settings of an Oarlock run.\n"
# The data workers of a killed job hold its lock until they notice, which takes up to 5 seconds.
_LOCK_PATIENCE = 6


def write_whole(path: Path, content: bytes) -> None:
    """Readers see the old content or the new, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.settings = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.log = self.path / "train.log"
        self.outputs = self.path / "outputs"
        self._lock = self.path / ".lock"

    def _written(self) -> list[Path]:
        """The settings come last: a folder is a run's for as long as they are in it."""
        return [p for p in (self.outputs, self.metrics, self.log, self.settings) if p.exists()]

    def holds_a_run(self) -> bool:
        if not self.settings.is_file():
            return False
        with self.settings.open("rb") as file:
            return file.readline(200).strip() == _MARK.strip().encode()

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Locks the folder. If no run begins in it, it is left as it was found."""
        created = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        lock = FileLock(self._lock)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=_LOCK_PATIENCE)
        except Timeout:
            raise InputError(
                f"{self.path} is in use by another job. Wait for it, or choose another --out."
            ) from None
        except OSError as error:
            raise InputError(
                f"Cannot write the run folder {self.path}: {error.strerror}."
            ) from None
        try:
            if not self.holds_a_run() and (taken := self._written()):
                raise InputError(
                    f"{self.path} is not a run folder, and a run would write over its "
                    f"{listing(path.name for path in taken)}. Choose another --out."
                )
            yield
        finally:
            if not self.holds_a_run():
                self._lock.unlink(missing_ok=True)
            lock.release()
            with contextlib.suppress(OSError):
                for folder in created:
                    folder.rmdir()

    def clear(self) -> None:
        for path in self._written():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()

    def write_settings(self, text: str) -> None:
        write_whole(self.settings, (_MARK + text).encode())
