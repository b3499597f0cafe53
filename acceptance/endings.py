"""Trains `bst` on stories, and fails unless it learns, and a story's ending helps it near there."""

import argparse
import itertools
import math
import sys

import torch

import oarlock
from oarlock.engine.building.data_only import open_data
from oarlock.recipes.bst.generation import Gap, GapDecoder
from oarlock.settings import load_settings
from oarlock.text import IGNORED, HeldOut

SETTINGS = [
    "vars.tokenizer=bpe:1000",
    "vars.held_out=0.1",
    "steps=3000",
    "task.prompt=Once upon a time",
]
ENDING = 8
NEAR = 4
MOST_STORIES = 300
"""Tokens in an ending, and tokens before it that are scored."""


def scored_tokens(dataset, most):
    windows = (dataset[n]["labels"] for n in range(min(len(dataset), most)))
    labels = torch.cat(list(windows))
    return labels[labels != IGNORED]


def whole_stories(tokens, end):
    ends = (tokens == end).nonzero()[:, 0].tolist()
    stories = (tokens[first : last + 1].tolist() for first, last in itertools.pairwise(ends))
    return [story for story in stories if len(story) > ENDING + NEAR + 2][:MOST_STORIES]


def losses_near_endings(model, stories, suffixes):
    """`[stories, NEAR]`: the loss of each token before the ending, the nearest first."""
    losses = []
    for story, suffix in zip(stories, suffixes, strict=True):
        before = story[-model.shape.length - 1 : -ENDING - 1]
        reader = GapDecoder(model, Gap(before[:-NEAR], suffix, NEAR), False, model.shape.vocabulary)
        losses.append([-reader.read([token]) for token in before[-NEAR:]])
    return torch.tensor(losses).flip(1)


def meets_targets(model, record, overrides):
    train = open_data(load_settings("bst", overrides)).train_loader.source.dataset
    held_out = scored_tokens(HeldOut(train), 5000)
    counts = 1 + scored_tokens(train, 20000).bincount(minlength=model.shape.vocabulary)
    unigram = -(counts / counts.sum()).log()[held_out].mean().item()
    print(
        f"Next-token loss {record['next_loss']:.3f}, previous-token loss "
        f"{record['previous_loss']:.3f}. Token frequencies alone give {unigram:.3f}."
    )
    is_met = max(record["next_loss"], record["previous_loss"]) < unigram - 1

    stories = whole_stories(held_out, model.shape.end_of_text)
    endings = [story[-ENDING - 1 :] for story in stories]
    others = {"an empty suffix": [e[-1:] for e in endings], "another's": endings[1:] + endings[:1]}
    with torch.no_grad():
        true = losses_near_endings(model, stories, endings)
        print(f"Near the endings of {len(stories)} stories, with the true one: {true.mean():.3f}")
        for name, suffixes in others.items():
            gains = losses_near_endings(model, stories, suffixes) - true
            gain = gains.mean().item()
            error = gains.mean(1).std().item() / math.sqrt(len(gains))
            print(f"With {name}: {true.mean() + gain:.3f}, or {gain:+.3f} +- {error:.3f}")
            print("  from the nearest token back:", *(f"{each:+.3f}" for each in gains.mean(0)))
            is_met &= gain > 2 * error
    return is_met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stories", help="a file or folder of TinyStories")
    parser.add_argument("overrides", nargs="*")
    given = parser.parse_args()
    if not given.stories:
        parser.error("name the stories, as in: make endings TINYSTORIES=stories.txt")
    overrides = [f"data.path={given.stories}", *SETTINGS, *given.overrides]
    for step in oarlock.train("bst", *overrides, out="runs/acceptance/endings", overwrite=True):
        record = step.evaluate() if step.every(None) else None
    return 0 if meets_targets(step.model.cpu().eval(), record, overrides) else 1


if __name__ == "__main__":
    sys.exit(main())
