"""Prove on the CPU that a layout gives the result of one process."""

import argparse
import json
import math
from typing import TYPE_CHECKING

from oarlock.cli.arguments import (
    add_nproc,
    add_training_target,
    split_target_and_overrides,
    translate_ds_config,
)
from oarlock.cli.output import echo
from oarlock.settings import load_settings

if TYPE_CHECKING:
    from oarlock.check.verdict import Verdict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the arguments of `oarlock check`."""
    add_training_target(parser)
    add_nproc(parser, default="what the mesh needs")
    parser.add_argument("--json", action="store_true", help="print only the verdict, as JSON")


def run(arguments: argparse.Namespace) -> int:
    """Compares the layout with one process. Returns 0 if they agree, and 1 if not."""
    target, overrides = split_target_and_overrides(arguments)
    settings = load_settings(target, overrides)  # Mistakes show before PyTorch is imported.

    from oarlock.check.verdict import check
    from oarlock.distributed.layout import Layout

    default_ranks = Layout.ranks_needed(settings.mesh)
    if settings.mesh.shard == "all":  # Sharding over all ranks shows nothing unless there are two.
        default_ranks *= 2
    ranks = arguments.nproc or default_ranks
    batch_overrides = translate_ds_config(settings, ranks, arguments.json)
    verdict = check(target, [*overrides, *batch_overrides], ranks)
    echo(json.dumps(verdict.as_data()) if arguments.json else _format_verdict(verdict))
    return 0 if verdict.diagnosis is None else 1


def _format_verdict(verdict: "Verdict") -> str:
    """Returns a table of the compared quantities, followed by any warnings and the conclusion."""
    lines = [f"Layout   {verdict.layout}", f"Against  1 process: {verdict.reference}", ""]
    for finding in verdict.findings:
        outcome = "same" if finding.is_same else "DIFFERENT"
        difference = f"{finding.difference:.0e}" if 0 < finding.difference < math.inf else ""
        step = f"step {finding.step}" if finding.step else ""
        location = ", ".join(part for part in (finding.where, step) if part)
        lines.append(f"{finding.name:23}{outcome:11}{difference:7}{location}".rstrip())
    if verdict.findings:
        lines.append("")
    lines += [f"Warning: {warning}" for warning in verdict.warnings]
    if verdict.diagnosis is None:
        lines.append("The layout gives the result of one process, in fp64 and without compile.")
    else:
        lines.append(f"The results first part in {verdict.diagnosis.module}.")
        lines.append(verdict.diagnosis.cause)
    return "\n".join(lines)
