"""Write a run's weights as safetensors."""

import argparse
import re
from pathlib import Path

from oarlock.cli.arguments import add_step, add_subject, subject_and_overrides
from oarlock.errors import InputError
from oarlock.settings.syntax import read_settings_file
from oarlock.settings.weight_rules import WeightRule, checked_rules

_DTYPES = {"fp64": "float64", "fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    if match is None:
        raise argparse.ArgumentTypeError(f"'{text}' is not a size, such as 5GB or 512MiB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def configure(parser: argparse.ArgumentParser) -> None:
    add_subject(parser, "RUN", "a run folder, or the folder or URL of its checkpoints")
    parser.add_argument("--to", type=Path, required=True, metavar="DIR", help="the folder to write")
    add_step(parser)
    parser.add_argument(
        "--dtype", choices=_DTYPES, help="cast floating tensors (default: as saved)"
    )
    parser.add_argument(
        "--weights", choices=["trained", "ema"], help="default: those that the run evaluates"
    )
    parser.add_argument(
        "--shard-size", type=size, default="5GB", metavar="SIZE", help="the most in one file (5GB)"
    )
    parser.add_argument(
        "--plain", action="store_true", help="write only the weights, under their state_dict names"
    )
    parser.add_argument(
        "--adapter", action="store_true", help="write LoRA alone, for peft (default: merge it)"
    )
    parser.add_argument(
        "--map",
        type=Path,
        metavar="FILE",
        help="apply the weight_map of a settings file in reverse, such as RUN/config.yaml",
    )


def _rules(file: Path) -> list[WeightRule]:
    rules = read_settings_file(file).get("weight_map")
    if not rules:
        raise InputError(f"{file} has no weight_map.")
    return checked_rules(rules)


def run(arguments: argparse.Namespace) -> None:
    folder, overrides = subject_and_overrides(arguments)
    rules = _rules(arguments.map) if arguments.map else []

    import torch

    from oarlock.engine.inference.exporting import export
    from oarlock.tracking.recorder import messages_to
    from oarlock.tracking.terminal import Terminal

    dtype = getattr(torch, _DTYPES[arguments.dtype]) if arguments.dtype else None
    with messages_to(Terminal(stderr=True)):
        step = export(
            folder,
            arguments.to,
            arguments.step,
            dtype,
            arguments.shard_size,
            rules,
            overrides,
            arguments.weights,
            arguments.plain,
            arguments.adapter,
        )
    print(f"Exported step {step} to {arguments.to}")
