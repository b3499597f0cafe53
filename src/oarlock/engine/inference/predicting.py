"""Runs a checkpoint over a dataset, and writes each sample's prediction once and in order."""

import contextlib
import logging
import time
from pathlib import Path
from typing import Any

from oarlock.checkpoint.reader import Checkpoint
from oarlock.data import fingerprint
from oarlock.engine.building.checks import check_settings
from oarlock.engine.inference.loading import chosen, trainer_at
from oarlock.engine.inference.prediction_file import Predictions
from oarlock.engine.inference.predictor import Predictor
from oarlock.engine.stored import changes
from oarlock.engine.stored.saved_run import Choice, SavedRun
from oarlock.engine.training.trainer import Trainer
from oarlock.errors import InputError
from oarlock.mesh import Mesh
from oarlock.random.seeds import derive
from oarlock.settings import Settings, to_stored_data

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10
# What predictions depend on, beside the weights and the samples.
_DECISIVE = ("model", "lora", "task", "companions", "seed", "precision", "evaluate")


def predict(run: SavedRun, settings: Settings, choice: Choice, to: Path, overwrite: bool) -> None:
    """`data.validation` is the dataset."""
    mesh = Mesh(settings)
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(mesh.tuned())
        with mesh.together():
            check_settings(settings, mesh.size)
            if predictions := Predictions(to, overwrite) if mesh.is_main else None:
                predictions.claim(cleanup)
        earlier = mesh.on_main(lambda: predictions.earlier_origin() if predictions else None)
        # A run that is still training may have a newer checkpoint by now.
        choice = earlier["step"] if earlier and choice is None else choice
        checkpoint = chosen(run, mesh, choice)
        trainer = trainer_at(checkpoint, settings, mesh)
        trainer.data.open_where_needed(needs_batches=True)
        with mesh.together():
            if predictions:
                origin = _origin(trainer, checkpoint)
                _refuse_mixing(earlier, origin, to)
                predictions.begin(origin)
                cleanup.callback(predictions.flush)
        _write_all(trainer, predictions)


def _origin(trainer: Trainer, checkpoint: Checkpoint) -> dict[str, Any]:
    settings = changes.as_json(to_stored_data(trainer.resolved))
    weights = {key: [c.crc32 for c in stored.chunks] for key, stored in checkpoint.tensors.items()}
    return {
        "step": checkpoint.step,
        "weights": derive(sorted(weights.items()), trainer.companions.checksums),
        "settings": {key: settings[key] for key in _DECISIVE}
        | {"data.collate": settings["data"]["collate"]},
        "data": trainer.data.held_out.aside(fingerprint.fingerprint),
    }


def _refuse_mixing(earlier: dict[str, Any] | None, now: dict[str, Any], to: Path) -> None:
    if earlier is None:
        return
    problems = [str(change) for change in changes.changes(earlier["settings"], now["settings"])]
    if earlier["weights"] != now["weights"]:
        problems.append(f"The weights are not those that step {earlier['step']} had.")
    if problem := fingerprint.difference(earlier["data"], now["data"]):
        problems.append(f"The data is not the same: {problem}.")
    if problems:
        lines = "".join(f"\n  {problem}" for problem in problems)
        raise InputError(
            f"{to} is partly written, and cannot go on with these changes:{lines}\n"
            "Choose another --to, or add --overwrite."
        )


def _write_all(trainer: Trainer, predictions: Predictions | None) -> None:
    mesh, loader, predictor = trainer.mesh, trainer.data.held_out, Predictor(trainer)
    start = mesh.from_main(predictions.count if predictions else 0)
    speaks = not any(mesh.place[axis] for axis in ("pipeline", "context", "tensor"))
    of_all = f" of {loader.source.size:,}" if loader.source.size else ""
    if start:
        log.info("Resuming after %s%s samples", f"{start:,}", of_all)
    shown = time.monotonic()
    with trainer.evaluating():
        for micro_batches in loader.rest_of_epoch(start, trainer.settings.evaluate.samples):
            trainer.seed("predict", micro_batches[0].start)
            mine = [(micro.start, micro.size, predictor(micro)) for micro in micro_batches]
            for theirs in mesh.gather_on_main(mine if speaks else []):
                for part in theirs:
                    if predictions:
                        predictions.add(*part)
            if predictions and time.monotonic() > shown + _SECONDS_BETWEEN_LINES:
                shown = time.monotonic()
                log.info("%s%s samples", f"{predictions.count:,}", of_all)
    with mesh.together():
        if predictions:
            predictions.finish()
            weights = f", with its '{trainer.measured}' weights" if trainer.measured else ""
            log.info(
                "Wrote %s predictions of step %d%s to %s",
                *(f"{predictions.count:,}", trainer.finished_steps, weights, predictions.path),
            )
