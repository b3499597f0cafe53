"""The same from Python, stopping early. Arguments are overrides, such as mesh.shard=2."""

import sys

from net import Net, Ripples, fit

import oarlock

for step in oarlock.train(
    None,
    *sys.argv[1:],
    model=Net,
    task=fit,
    data={"train": lambda: Ripples(10000), "validation": lambda: Ripples(500)},
    batch={"size": 64},
    steps=2000,
    optimizer={"type": "adamw", "lr": 3e-3},
    log={"every": 100},
):
    if step.every(100) and step.evaluate()["loss"] < 0.05:
        break
