"""Prove on the CPU that a layout gives the result of one process."""

import argparse
import json
import math
from typing import TYPE_CHECKING

from oarlock.cli.arguments import (
    add_nproc,
    add_training_target,
    split_target_and_overrides,
    translated_batch,
)
from oarlock.cli.output import say
from oarlock.settings import load_settings

if TYPE_CHECKING:
    from oarlock.check.verdict import Verdict


def configure(parser: argparse.ArgumentParser) -> None:
    add_training_target(parser)
    add_nproc(parser, default="what the mesh needs")
    parser.add_argument("--json", action="store_true", help="print only the verdict, as JSON")


def run(arguments: argparse.Namespace) -> int:
    target, overrides = split_target_and_overrides(arguments)
    settings = load_settings(target, overrides)  # A mistake in them waits for no PyTorch.

    from oarlock.check.verdict import check
    from oarlock.distributed.layout import Layout

    # Sharding over all ranks needs two to show anything.
    least = Layout.ranks_needed(settings.mesh) * (2 if settings.mesh.shard == "all" else 1)
    ranks = arguments.nproc or least
    batch = translated_batch(settings, ranks, arguments.json)
    verdict = check(target, [*overrides, *batch], ranks)
    say(json.dumps(verdict.as_data()) if arguments.json else "\n".join(_lines(verdict)))
    return 0 if verdict.diagnosis is None else 1


def _lines(verdict: "Verdict") -> list[str]:
    lines = [f"Layout   {verdict.layout}", f"Against  1 process: {verdict.reference}", ""]
    for finding in verdict.findings:
        size = f"{finding.difference:.0e}" if 0 < finding.difference < math.inf else ""
        place = [finding.where, f"step {finding.step}" if finding.step else ""]
        outcome = "same" if finding.is_same else "DIFFERENT"
        lines.append(
            f"{finding.name:23}{outcome:11}{size:7}{', '.join(filter(None, place))}".rstrip()
        )
    lines += [""] * bool(verdict.findings) + [f"Warning: {warning}" for warning in verdict.warnings]
    if verdict.diagnosis is None:
        return [*lines, "The layout gives the result of one process, in fp64 and without compile."]
    return [
        *lines,
        f"The results first part in {verdict.diagnosis.module}.",
        verdict.diagnosis.cause,
    ]
