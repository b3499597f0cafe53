"""The matrix of models and layouts. `make matrix` runs it all, and the docs' table lists it."""

import functools
import itertools
from typing import NamedTuple

import torch

from oarlock.recipes.mnist import Perceptron, classify
from oarlock.text import Decoder, NextToken
from support import models

AXES = ("replicate", "shard", "tensor", "pipeline", "context", "expert")
SCHEDULES = (
    "gpipe",
    "1f1b",
    "interleaved_1f1b",
    "looped_bfs",
    "interleaved_zero_bubble",
    "zbv",
    "dualpipev",
)
SEQUENCE_PARALLEL = "plan.sequence_parallel=true"


class Packed(models.Sequences):
    """Sequences of 16 tokens. The first has documents of 3, 7 and 6."""

    def __init__(self, size=40, seed=0):
        generator = torch.Generator().manual_seed(seed)
        self.tokens, self.labels = torch.randint(13, (2, size, 16), generator=generator)
        self.labels[torch.rand(size, 16, generator=generator) < 0.3] = models.UNSCORED
        self.documents = (torch.rand(size, 16, generator=generator) < 0.2).cumsum(1)
        self.documents[0] = torch.tensor([0] * 3 + [1] * 7 + [2] * 6)

    def __getitem__(self, index):
        return super().__getitem__(index) | {"documents": self.documents[index]}


class Images:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        pixels = torch.rand(3, 3, generator=torch.Generator().manual_seed(index))
        return {"images": pixels, "labels": index % 10}


def decoder(**changes):
    """A vocabulary of 13 divides among no number of ranks."""
    shape = {"length": 16, "width": 32, "depth": 3, "heads": 8, "kv_heads": 4, "hidden": 24}
    shape |= {"tied": True, "qk_norm": True, "init_std": 0.2}
    return Decoder(**{"vocabulary": 13, **shape, **changes})


def mixture(**changes):
    return decoder(
        **{"experts": 4, "shared_expert": True, "balance_rate": 0.05, "hidden": 8, **changes}
    )


class Subject(NamedTuple):
    model: object
    data: object
    task: object
    plain_task: object
    axes: tuple

    def settings(self, **changes):
        data = {"train": self.data, "shuffle": False}
        own = {"model": self.model, "task": self.task, "data": data, "batch": {"size": 16}}
        return models.transformer_settings(**{**own, "clip": 0.5, **changes})


SUBJECTS = {
    "transformer": Subject(
        functools.partial(models.Transformer, depth=3),
        models.Sequences,
        models.token_loss,
        models.token_loss,
        AXES[:4],
    ),
    "mnist": Subject(
        functools.partial(Perceptron, 9, 10, (8, 6, 4, 4), 0), Images, classify, classify, AXES[:4]
    ),
    "lm": Subject(decoder, Packed, NextToken, models.token_loss, AXES[:5]),
    "lm-moe": Subject(mixture, Packed, NextToken, models.token_loss, AXES),
}


class Case(NamedTuple):
    subject: str
    axes: tuple
    extra: str = ""
    precision: str = "fp64"

    @property
    def overrides(self):
        return [
            *(f"mesh.{axis}=2" for axis in self.axes),
            *self.extra.split(),
            f"precision={self.precision}",
        ]

    @property
    def ranks(self):
        in_stage = max(
            2 ** len(set(self.axes) - {"pipeline", "expert"}), 1 + ("expert" in self.axes)
        )
        return in_stage * (2 if "pipeline" in self.axes else 1)

    def __str__(self):
        return " ".join(
            filter(None, [self.subject, "+".join(self.axes), self.extra, self.precision])
        )


def _cases():
    for name, subject in SUBJECTS.items():
        for count in (1, 2, 3):
            for axes in itertools.combinations(subject.axes, count):
                yield Case(name, axes)
                if "tensor" in axes and name != "mnist" and count < 3:
                    yield Case(name, axes, SEQUENCE_PARALLEL)
        others = [(axis,) for axis in subject.axes if axis != "pipeline" and name == "lm-moe"]
        for schedule, other in itertools.product(SCHEDULES, [(), *others]):
            if schedule != "1f1b":  # The default.
                yield Case(name, ("pipeline", *other), f"pipeline.schedule={schedule}")
    yield Case("lm-moe", ("shard", "tensor", "pipeline", "expert"), SEQUENCE_PARALLEL)


CASES = [case._replace(precision=precision) for case in _cases() for precision in ("fp64", "fp32")]


def is_in_quick_part(case):
    """Each axis and schedule, some pairs and the widest mix, on the model with all the axes."""
    if case.subject != "lm-moe" or case.precision == "fp32":
        return False
    if len(case.axes) == 2:
        pairs = [("replicate", "shard"), ("shard", "context"), ("pipeline", "context")]
        return not case.extra and case.axes in pairs
    return len(case.axes) != 3
