"""Train any PyTorch model with one loop, from a laptop to a cluster."""

import importlib
from typing import TYPE_CHECKING, Any

from oarlock.errors import InputError, OarlockError

if TYPE_CHECKING:
    from oarlock import nn
    from oarlock.checkpoint.saved_run import SavedWeights
    from oarlock.checkpoint.weights.hub import hub_revision, model_folder
    from oarlock.checkpoint.weights.row_ids import Ids
    from oarlock.data.sampling import Mixture
    from oarlock.engine.preparation import DataRanks
    from oarlock.engine.run import Run, train
    from oarlock.engine.step import Step
    from oarlock.host_copies import on_host
    from oarlock.inference.export import export
    from oarlock.io.cache import cached
    from oarlock.io.decoding import decode_blocks, decode_text
    from oarlock.io.download import download
    from oarlock.io.pins import pinned
    from oarlock.launch.spawn import spawn
    from oarlock.metrics.own_loss import OwnLoss
    from oarlock.metrics.values import Mean, Sum
    from oarlock.optim.schedule import Schedule
    from oarlock.random.context import Context
    from oarlock.report.plots import plot_runs, plot_schedule
    from oarlock.settings.registry import register
    from oarlock.tracking.trackers.interface import TrackedRun, Tracker

    __version__: str

__all__ = [
    "Context",
    "DataRanks",
    "Ids",
    "InputError",
    "Mean",
    "Mixture",
    "OarlockError",
    "OwnLoss",
    "Run",
    "SavedWeights",
    "Schedule",
    "Step",
    "Sum",
    "TrackedRun",
    "Tracker",
    "cached",
    "decode_blocks",
    "decode_text",
    "download",
    "export",
    "hub_revision",
    "model_folder",
    "nn",
    "on_host",
    "pinned",
    "plot_runs",
    "plot_schedule",
    "register",
    "spawn",
    "train",
]

# The module that defines each public name. It is imported on the name's first use, so that
# `oarlock --help` and an error in the settings appear without waiting for PyTorch's import.
_HOMES = {
    "Context": "random.context",
    "DataRanks": "engine.preparation",
    "Ids": "checkpoint.weights.row_ids",
    "Mean": "metrics.values",
    "Mixture": "data.sampling",
    "OwnLoss": "metrics.own_loss",
    "Run": "engine.run",
    "SavedWeights": "checkpoint.saved_run",
    "Schedule": "optim.schedule",
    "Step": "engine.step",
    "Sum": "metrics.values",
    "TrackedRun": "tracking.trackers.interface",
    "Tracker": "tracking.trackers.interface",
    "cached": "io.cache",
    "decode_blocks": "io.decoding",
    "decode_text": "io.decoding",
    "download": "io.download",
    "export": "inference.export",
    "hub_revision": "checkpoint.weights.hub",
    "pinned": "io.pins",
    "model_folder": "checkpoint.weights.hub",
    "on_host": "host_copies",
    "plot_runs": "report.plots",
    "plot_schedule": "report.plots",
    "register": "settings.registry",
    "spawn": "launch.spawn",
    "train": "engine.run",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "nn":
            return importlib.import_module("oarlock.nn")
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("oarlock")
        if name not in _HOMES:
            raise AttributeError(f"module 'oarlock' has no attribute '{name}'")
        globals()[name] = getattr(importlib.import_module(f"oarlock.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
