"""Trains `tinystories` alone and mixed, and fails unless it beats token counts on each source."""

import argparse
import sys

import torch

import oarlock
from oarlock.settings import load_settings
from oarlock.text import HeldOut


def counting_losses(overrides):
    """Each source's held-out loss under its own training tokens' frequencies."""
    corpus = load_settings("tinystories", overrides).data.train.build()
    size = corpus.facts["vocabulary"]
    losses = {}
    for name, *splits in zip(corpus.names, corpus.datasets, HeldOut(corpus).datasets, strict=True):
        seen, held = (
            torch.cat([torch.from_numpy(part[n]["labels"]) for n in range(min(len(part), 4096))])
            for part in splits
        )
        counts = seen.bincount(minlength=size) + 1
        losses[name] = -(counts / counts.sum()).log()[held].mean().item()
    return losses


def passes(title, overrides):
    run = oarlock.train("tinystories", *overrides, out=f"runs/acceptance/{title}", overwrite=True)
    record = run.finish()["validation"]
    targets = counting_losses(overrides)
    losses = {name: record[f"loss/{name}" if len(targets) > 1 else "loss"] for name in targets}
    for name, loss in losses.items():
        print(f"{title}: loss {loss:.3f} on {name}, where token counts give {targets[name]:.3f}")
    return all(losses[name] < targets[name] for name in targets)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stories", help="a copy of TinyStories, or of a part")
    parser.add_argument("other", help="text to mix in, such as a part of C4")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    given = parser.parse_args()
    alone = [f"data.train.path={given.stories}"]
    mixed = [f"data.train.path={[given.stories, given.other]}", "data.train.weights=[3, 1]"]
    runs = {"stories": alone, "stories-mixed": mixed}
    results = [passes(title, [*data, *given.overrides]) for title, data in runs.items()]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
