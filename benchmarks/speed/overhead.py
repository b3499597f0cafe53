"""An MLP so small that a step shows what the loop itself costs."""

from functools import partial

import torch
from torch import nn

from benchmarks.speed import peers
from benchmarks.speed.problem import Problem, under_oarlock
from benchmarks.speed.report import TOLERANCE
from benchmarks.speed.runner import Contender

IMPORTS = peers.imports

_PIXELS = 784
_CLASSES = 10
_BATCH = 64
_IMAGES = 8192
# A run records its origin in a thread, during its first few hundred such steps.
_WARMUP = 300
_STEPS_COMPARED = 20
_ADAMW = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(_PIXELS, 128), nn.ReLU(), nn.Linear(128, _CLASSES))


class Images:
    """Noise in memory, read round and round. A label is the brightest of the first pixels."""

    def __init__(self, rows):
        self._rows = rows
        self._pixels = torch.randn(_IMAGES, _PIXELS, generator=torch.Generator().manual_seed(1))
        self._labels = self._pixels[:, :_CLASSES].argmax(1)

    def __len__(self):
        return self._rows

    def __getitems__(self, indices):
        chosen = torch.tensor(indices) % _IMAGES
        return {"input": self._pixels[chosen], "labels": self._labels[chosen]}


def classifier(kind, steps):
    return Problem(mlp, Images, _BATCH, _ADAMW, None, "fp32", kind, steps, _WARMUP)


def _race(options, section, ranks, steps, goal):
    problem = classifier(options.device, options.steps or steps)
    named = peers.replicated(ranks)
    others = [c for tuned in (False, True) for c in peers.contenders(named, problem, ranks, tuned)]
    ours = Contender("Oarlock", partial(under_oarlock, problem, options.overrides), ranks)
    if not (results := section.run([*others, ours])):
        return
    section.say(
        f"An MLP of {_PIXELS}, 128 and {_CLASSES} units, with batches of {_BATCH}, in fp32. Ranks: "
        f"{ranks}. A run times {problem.steps} steps after {_WARMUP}. Oarlock, Lightning and the "
        "Trainer log every 10 steps. Tuned peers have fused AdamW, but are not compiled, which "
        "slows so small a model."
    )
    columns = {
        "Microseconds a step": ("{:,.0f}", lambda figures: 1e6 * figures["seconds"]),
        "MiB": ("{:,.0f}", lambda figures: figures["MiB"]),
    }
    section.figures(results, columns)
    section.check_losses(results, TOLERANCE["fp32"], _STEPS_COMPARED)
    by_hand = others[0].name
    section.speedup(f"Against {by_hand}", "Oarlock", [by_hand], goal)
    section.speedup(f"Against tuned {by_hand}", "Oarlock", [f"tuned {by_hand}"])
    section.speedup("Against the fastest peer", "Oarlock", [each.name for each in others])


def on_one_rank(options, section):
    _race(options, section, ranks=1, steps=1000, goal=1.0)


def on_two_ranks(options, section):
    if options.device != "cpu" and options.devices < 2:
        section.say("It needs 2 devices.")
    else:
        _race(options, section, ranks=2, steps=400, goal=2.0)
