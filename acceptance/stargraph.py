"""Trains `stargraph` in full for several seeds, and the forward-only baseline alike."""

import argparse
import logging
import sys
import time

import oarlock
from oarlock.settings import load_settings

TARGET = 0.98
MOST_SECONDS = 5 * 60
NEAR_CHANCE = 0.1


def trained(kind, seed, overrides):
    """The final `path_accuracy`, and whether the run kept to its time."""
    name = f"{kind}, seed {seed}"
    start = (time.process_time(), time.monotonic())

    def spent():
        return time.process_time() - start[0], time.monotonic() - start[1]

    def report(what, step):
        cpu, wall = spent()
        print(f"{name}: {what} at step {step}, {cpu:.0f} CPU s, {wall:.0f} s", flush=True)

    settings = ["stargraph", *overrides, f"model.kind={kind}", f"seed={seed}"]
    period = load_settings(settings[0], settings[1:]).evaluate.every
    has_passed = False
    out = f"runs/acceptance/stargraph-{kind}-{seed}"
    for step in oarlock.train(*settings, out=out, overwrite=True):
        if step.every(period):
            accuracy = step.evaluate()["path_accuracy"]
            if accuracy >= TARGET and not has_passed:
                has_passed = True
                report("first passed", step.number)
    report(f"ended with path_accuracy {accuracy:.4f}", step.number)
    # On a busy machine, the CPU time bounds what the run would take alone.
    return accuracy, min(spent()) <= MOST_SECONDS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="such as vars.path_length=5")
    parser.add_argument("--seeds", type=int, nargs="*", default=list(range(8)))
    parser.add_argument("--baseline-seeds", type=int, nargs="*", default=[0])
    given = parser.parse_args()
    logging.getLogger("oarlock").setLevel(logging.WARNING)
    chance = 1 / load_settings("stargraph", given.overrides).vars["arms"]
    missed = []
    accuracies = []
    for seed in given.seeds:
        accuracy, is_in_time = trained("belief", seed, given.overrides)
        accuracies.append(accuracy)
        missed += [f"Seed {seed} is below {TARGET}."] * (accuracy < TARGET)
        missed += [f"Seed {seed} took over {MOST_SECONDS} s."] * (not is_in_time)
    if accuracies:
        print(f"{len(accuracies)} seeds ended from {min(accuracies):.4f} to {max(accuracies):.4f}.")
    for seed in given.baseline_seeds:
        accuracy, _ = trained("forward", seed, given.overrides)
        missed += [f"The baseline is not near {chance:.2f}."] * (
            abs(accuracy - chance) > NEAR_CHANCE
        )
    print("\n".join(missed) or "All targets are met.")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
