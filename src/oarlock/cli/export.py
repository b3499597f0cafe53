"""Write a run's weights as safetensors."""

import argparse
from pathlib import Path

from oarlock.cli import values
from oarlock.cli.arguments import add_run_folder, add_step, split_target_and_overrides
from oarlock.cli.output import echo, show_logs
from oarlock.errors import InputError
from oarlock.settings.reading.formats import read_settings_file
from oarlock.settings.schema.weight_rules import WeightRule, parse_weight_rules

_DTYPES = {"fp64": "float64", "fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the arguments of `oarlock export`."""
    add_run_folder(parser, "a run folder, or the folder or URL of its checkpoints")
    parser.add_argument(
        "--to", type=values.local_path, required=True, metavar="DIR", help="the folder to write"
    )
    add_step(parser)
    parser.add_argument(
        "--dtype", choices=_DTYPES, help="cast floating tensors (default: as saved)"
    )
    parser.add_argument(
        "--weights",
        choices=["trained", "ema"],
        help="which weights to write (default: those that the run evaluates)",
    )
    parser.add_argument(
        "--shard-size",
        type=values.amount_with_unit("B", "5GB or 512MiB"),
        default="5GB",
        metavar="SIZE",
        help="the most in one file (default: 5GB)",
    )
    parser.add_argument(
        "--plain", action="store_true", help="write only the weights, under their state_dict names"
    )
    parser.add_argument(
        "--adapter", action="store_true", help="write LoRA alone, for peft (default: merge it)"
    )
    parser.add_argument(
        "--map",
        type=values.local_path,
        metavar="FILE",
        help="apply the weight_map of a settings file in reverse, such as RUN/config.yaml",
    )


def _read_weight_map(file: Path) -> list[WeightRule]:
    """Returns the rules in the `weight_map` of a settings file."""
    rules = read_settings_file(file).get("weight_map")
    if not rules:
        raise InputError(f"{file} has no weight_map.")
    return parse_weight_rules(rules)


def run(arguments: argparse.Namespace) -> None:
    """Exports one checkpoint, in this process."""
    folder, overrides = split_target_and_overrides(arguments)
    rules = _read_weight_map(arguments.map) if arguments.map else []

    import torch

    from oarlock.inference.export import export

    with show_logs(stderr=True):
        step = export(
            folder,
            arguments.to,
            step=arguments.step,
            dtype=getattr(torch, _DTYPES[arguments.dtype]) if arguments.dtype else None,
            weights=arguments.weights,
            plain=arguments.plain,
            adapter=arguments.adapter,
            shard_bytes=int(arguments.shard_size),
            weight_map=rules,
            overrides=overrides,
        )
    echo(f"Exported step {step} to {arguments.to}")
