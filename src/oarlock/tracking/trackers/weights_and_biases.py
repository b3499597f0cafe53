"""Provides the `wandb` tracker."""

import contextlib
import html
import importlib
import logging
import os
import shlex
from pathlib import Path
from typing import Any, Literal

from oarlock.extras import import_extra
from oarlock.tracking.trackers.interface import TrackedRun, Tracker, Values

log = logging.getLogger(__name__)

_CREDENTIALS = ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE")
# wandb must not capture the process's output. Nor should it save the code, git's state or the
# packages: the run folder's `origin/` has those, with secrets taken out.
_WANDB_SETTINGS = {
    "console": "off",
    "silent": True,
    "save_code": False,
    "disable_code": True,
    "disable_git": True,
    "x_disable_meta": True,
    "x_save_requirements": False,
    "x_transaction_log_flush_interval": 1,
}


class WeightsAndBiases(Tracker):
    """Sends the run to Weights & Biases, or keeps it offline if no credentials are set.

    An argument that is not given comes from wandb's own variables, such as `WANDB_PROJECT`.
    """

    def __init__(
        self,
        project: str | None = None,
        entity: str | None = None,
        name: str | None = None,
        group: str | None = None,
        tags: list[str] | None = None,
        notes: str | None = None,
        mode: Literal["online", "offline"] | None = None,
        system_metrics: bool = False,
    ) -> None:
        # Pillow is imported now, in the main thread. Otherwise the tracker's thread might use it
        # while the training loop is still halfway through importing it.
        with contextlib.suppress(ImportError):
            importlib.import_module("PIL.Image")
        self._wandb = import_extra("wandb", "wandb", "This tracker")
        self._init_arguments = {
            "project": project or os.environ.get("WANDB_PROJECT") or "oarlock",
            "entity": entity,
            "group": group,
            "tags": tags,
            "notes": notes,
        }
        self._name = name or os.environ.get("WANDB_NAME")
        self._mode = mode or os.environ.get("WANDB_MODE")
        self._system_metrics = system_metrics
        self._run: Any = None  # The library is optional, so its types are not imported.

    def start(self, run: TrackedRun) -> int | None:
        """Creates or resumes the wandb run. Online, it returns the last step on the server."""
        if self._mode in (None, "online") and not any(map(os.environ.get, _CREDENTIALS)):
            self._mode = "offline"
            log.warning(
                "WANDB_API_KEY is not set, so the run is kept offline. To send it, run: "
                "wandb sync %s/offline-run-*",
                shlex.quote(str(run.folder / "wandb")),
            )
        self._run = self._wandb.init(
            **self._init_arguments,
            id=run.id,
            name=self._name or run.name,
            dir=run.folder,
            config=run.settings,
            mode=self._mode,
            resume="allow",
            reinit="create_new",  # The user's script may have a run of its own.
            settings=self._wandb.Settings(
                **_WANDB_SETTINGS,
                x_disable_stats=not self._system_metrics,
                x_disable_machine_info=not self._system_metrics,
            ),
        )
        if self._run.offline or self._run.disabled:
            return None
        log.info("Tracked at %s", self._run.url)
        return max(0, self._run.step - 1)

    def _to_wandb_value(self, value: float | str | Path) -> object:
        if isinstance(value, Path):
            return self._wandb.Image(str(value))
        if isinstance(value, str):
            text = html.escape(value.encode(errors="replace").decode())
            return self._wandb.Html(f'<pre style="white-space: pre-wrap">{text}</pre>')
        return value

    def log(self, step: int, values: Values) -> None:
        """Sends a step's numbers, its texts as HTML, and its images."""
        entries = {name: self._to_wandb_value(value) for name, value in values.items()}
        self._run.log(entries, step=step, commit=True)

    def close(self, failed: bool) -> None:
        """Finishes the wandb run, and marks it as failed if it has."""
        if self._run is not None:
            self._run.finish(exit_code=int(failed))
