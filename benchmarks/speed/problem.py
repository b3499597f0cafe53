"""What all contenders of a workload compute, and how Oarlock is told to."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import oarlock
from benchmarks.speed import llama, rank


@dataclass(frozen=True)
class Problem:
    """Step `n` takes samples `n * batch` and on, in order. The rate is constant."""

    model: Callable
    """Makes the plain module, always with the same weights."""
    data: Callable
    """Makes a dataset of that many rows. A batch holds the model's input, and `labels`."""
    batch: int
    adamw: dict
    clip: float | None
    precision: str
    kind: str
    """Of device."""
    steps: int
    warmup: int = 2
    passes: int = 1
    """How many micro-batches a peer's rank accumulates."""
    collate: Callable | None = None
    """Pads samples of varying length. The model is then one of `transformers`."""

    def dataset(self):
        return self.data((self.warmup + self.steps) * self.batch)

    def meter(self, passes=1):
        return rank.Meter(self.kind, self.warmup, self.steps, passes)


def language_model(size, precision, kind, steps):
    model = functools.partial(llama.Llama, size)
    data = functools.partial(llama.Tokens, size)
    return Problem(model, data, size.batch, size.adamw, llama.CLIP, precision, kind, steps)


def _task(logits, batch):
    return llama.cross_entropy(logits, batch["labels"])


def under_oarlock(problem, overrides=(), settings=dict, after_step=lambda: None):
    """The plain module with default settings, but for what the function `settings` gives."""
    given = {
        "model": lambda: problem.model(),
        "task": _task,
        "data": {"train": problem.dataset(), "shuffle": False},
        "batch": {"size": problem.batch},
        "steps": problem.warmup + problem.steps,
        "optimizer": {"type": "adamw", **problem.adamw},
        "clip": problem.clip,
        "precision": problem.precision,
        "runtime": {"device": problem.kind},
    }
    if problem.collate:
        given["task"] = "own_loss"
        given["data"]["collate"] = problem.collate
    meter = problem.meter()
    for step in oarlock.train(None, *overrides, out=rank.scratch() / "run", **given | settings()):
        meter.tick(lambda step=step: step.loss)
        after_step()
    return meter.figures()
