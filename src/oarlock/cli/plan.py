"""Estimate a run's memory and time without a GPU, and rank the layouts that fit."""

import argparse
import json

from oarlock.cli import values
from oarlock.cli.arguments import add_training_target, split_target_and_overrides, translated_batch
from oarlock.cli.output import results
from oarlock.errors import InputError
from oarlock.planner.hardware import USUAL_GPU, Hardware
from oarlock.settings import Settings, load_settings
from oarlock.tracking.gpu_specs import peak_flops

_MOST_DEVICES = 1 << 20
_FIGURES = ("memory", "flops", "efficiency", "devices_per_host", "within_host", "between_hosts")


def configure(parser: argparse.ArgumentParser) -> None:
    add_training_target(parser)
    parser.add_argument(
        "--devices",
        type=values.between(1, _MOST_DEVICES),
        metavar="N",
        help="rank the layouts on this many (default: what the mesh needs)",
    )
    parser.add_argument(
        "--memory",
        type=values.amount("B", "80GiB"),
        metavar="SIZE",
        help="rank the layouts that fit in this much on each device, as in 80GiB",
    )
    parser.add_argument("--json", action="store_true", help="print only the plan, as JSON")
    add = parser.add_argument_group("hardware").add_argument
    add(
        "--hardware",
        metavar="NAME",
        help=f"a GPU's name, or cpu (default: {USUAL_GPU} for a ranking, else the device here)",
    )
    add(
        "--flops",
        type=values.amount("FLOP/s", "989T"),
        metavar="RATE",
        help="a device's peak in the run's precision, as in 989T (default: the maker's)",
    )
    add(
        "--efficiency",
        type=values.share,
        metavar="SHARE",
        help="how much of that peak it reaches (default: 0.5)",
    )
    add(
        "--devices-per-host",
        type=values.positive,
        metavar="N",
        help="how many share a host (default: 8)",
    )
    for flag, where, default in (
        ("--within-host", "the others of its host", "NVLink's, else 25GB/s"),
        ("--between-hosts", "other hosts", "50GB/s, which is 400Gb/s"),
    ):
        add(
            flag,
            type=values.amount("B/s", "50GB/s or 400Gb/s"),
            metavar="RATE",
            help=f"what one device can send to {where} (default: {default})",
        )


def run(arguments: argparse.Namespace) -> None:
    target, overrides = split_target_and_overrides(arguments)
    settings = load_settings(target, overrides)
    ranks_layouts = bool(arguments.devices or arguments.memory)
    name = _hardware_name(arguments, settings, ranks_layouts)
    chosen = _precision_for(name, settings)
    settings = load_settings(target, [*overrides, *chosen]) if chosen else settings
    hardware = _hardware(name, arguments, settings, ranks_layouts)

    from oarlock.distributed.layout import Layout
    from oarlock.planner.display import format_plan
    from oarlock.planner.plan import Planner
    from oarlock.tracking.terminal import replace_control_characters

    devices = arguments.devices or Layout.ranks_needed(settings.mesh)
    batch = translated_batch(settings, devices, arguments.json)
    with results() as show:
        planner = Planner(target, [*overrides, *chosen, *batch], hardware)
        plan = planner.plan(devices, ranks_layouts)
        if arguments.json:
            show(json.dumps(plan))
        else:
            show(
                replace_control_characters(
                    "\n".join(format_plan(plan, planner.settings, [target, *overrides]))
                )
            )


def _hardware_name(arguments: argparse.Namespace, settings: Settings, ranks_layouts: bool) -> str:
    device = settings.runtime.device
    is_described = ranks_layouts or any(getattr(arguments, name) for name in _FIGURES)
    if not (arguments.hardware or is_described) and device == "auto":
        return _device_here(_products_in(settings))
    return arguments.hardware or ("cpu" if device == "cpu" else USUAL_GPU)


def _products_in(settings: Settings) -> str:
    precision = "fp32" if settings.precision == "auto" else settings.precision
    return "tf32" if settings.tf32 and precision == "fp32" else precision


def _precision_for(name: str, settings: Settings) -> list[str]:
    """Returns the override that says what `auto` is there. An unknown GPU is taken to have bf16."""
    if settings.precision != "auto":
        return []
    is_old = peak_flops(name, "fp32") and not peak_flops(name, "bf16")
    return ["precision=fp32" if name.lower() == "cpu" or is_old else "precision=bf16"]


def _hardware(
    name: str, arguments: argparse.Namespace, settings: Settings, ranks_layouts: bool
) -> Hardware:
    figures = {figure: getattr(arguments, figure) for figure in _FIGURES}
    hardware = Hardware.of(name, _products_in(settings), **figures)
    if ranks_layouts and hardware.memory is None and not hardware.is_cpu:
        raise InputError(f"--memory: that of '{name}' is not known. Give it, as in --memory 24GiB.")
    return hardware


def _device_here(precision: str) -> str:
    import torch

    if not torch.cuda.is_available():
        return "cpu"
    name = torch.cuda.get_device_name()
    return name if peak_flops(name, precision) else USUAL_GPU
