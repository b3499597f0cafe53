"""Trains `mnist` and `shakespeare` in full, and fails if either misses its target."""

import argparse
import sys

import oarlock


def validation(recipe, path):
    overrides = [f"data.path={path}"] if path else []
    run = oarlock.train(recipe, *overrides, out=f"runs/acceptance/{recipe}", overwrite=True)
    return run.finish()["validation"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", help="a folder of IDX files")
    parser.add_argument("--shakespeare", help="the text file")
    given = parser.parse_args()
    accuracy = validation("mnist", given.mnist)["accuracy"]
    loss = validation("shakespeare", given.shakespeare)["loss"]
    print(f"mnist: test accuracy {accuracy:.2%}, for a target of at least 98.0%")
    print(f"shakespeare: validation loss {loss:.3f}, for a target of at most 1.88")
    return 0 if accuracy >= 0.98 and loss <= 1.88 else 1


if __name__ == "__main__":
    sys.exit(main())
