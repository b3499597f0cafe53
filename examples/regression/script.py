"""Trains the model of `net.py` from Python, and stops as soon as its validation loss is low.

The script's arguments override settings, as in `python script.py mesh.shard=2`.
"""

import sys

from net import Net, Ripples, fit

import oarlock

for step in oarlock.train(
    None,  # There is no settings file. The keyword arguments are the settings.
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
