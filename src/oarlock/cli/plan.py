"""Estimate a run's memory and time without a GPU, and rank the layouts that fit."""

import argparse
import json

from oarlock.cli import values
from oarlock.cli.arguments import (
    add_training_target,
    split_target_and_overrides,
    translate_ds_config,
)
from oarlock.cli.output import results_printer
from oarlock.errors import InputError
from oarlock.planner.hardware import USUAL_GPU, Hardware
from oarlock.settings import Settings, load_settings
from oarlock.tracking.gpu_specs import peak_flops

_MAX_DEVICES = 1 << 20
_HARDWARE_FLAGS = (
    "memory",
    "flops",
    "efficiency",
    "devices_per_host",
    "within_host",
    "between_hosts",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the arguments of `oarlock plan`."""
    add_training_target(parser)
    parser.add_argument(
        "--devices",
        type=values.int_between(1, _MAX_DEVICES),
        metavar="N",
        help="rank the layouts on this many (default: what the mesh needs)",
    )
    parser.add_argument(
        "--memory",
        type=values.amount_with_unit("B", "80GiB"),
        metavar="SIZE",
        help="rank the layouts that fit in this much on each device, as in 80GiB",
    )
    parser.add_argument("--json", action="store_true", help="print only the plan, as JSON")
    hardware = parser.add_argument_group("hardware")
    hardware.add_argument(
        "--hardware",
        metavar="NAME",
        help=f"a GPU's name, or cpu (default: {USUAL_GPU} for a ranking, else the device here)",
    )
    hardware.add_argument(
        "--flops",
        type=values.amount_with_unit("FLOP/s", "989T"),
        metavar="RATE",
        help="a device's peak in the run's precision, as in 989T (default: the maker's)",
    )
    hardware.add_argument(
        "--efficiency",
        type=values.fraction,
        metavar="SHARE",
        help="how much of that peak it reaches (default: 0.5)",
    )
    hardware.add_argument(
        "--devices-per-host",
        type=values.positive_int,
        metavar="N",
        help="how many share a host (default: 8)",
    )
    for flag, where, default in (
        ("--within-host", "the others of its host", "NVLink's, else 25GB/s"),
        ("--between-hosts", "other hosts", "50GB/s, which is 400Gb/s"),
    ):
        hardware.add_argument(
            flag,
            type=values.amount_with_unit("B/s", "50GB/s or 400Gb/s"),
            metavar="RATE",
            help=f"what one device can send to {where} (default: {default})",
        )


def run(arguments: argparse.Namespace) -> None:
    """Prints the given layout's plan, or with `--devices` or `--memory` a ranking of layouts."""
    target, overrides = split_target_and_overrides(arguments)
    settings = load_settings(target, overrides)
    compare_layouts = bool(arguments.devices or arguments.memory)
    name = _choose_hardware_name(arguments, settings, compare_layouts)
    precision_overrides = _resolve_auto_precision(name, settings)
    if precision_overrides:
        settings = load_settings(target, [*overrides, *precision_overrides])
    hardware = _build_hardware(name, arguments, settings, compare_layouts)

    from oarlock.distributed.layout import Layout
    from oarlock.planner.display import format_plan
    from oarlock.planner.plan import Planner
    from oarlock.tracking.terminal import replace_control_characters

    devices = arguments.devices or Layout.ranks_needed(settings.mesh)
    batch_overrides = translate_ds_config(settings, devices, arguments.json)
    with results_printer() as print_result:
        planner = Planner(target, [*overrides, *precision_overrides, *batch_overrides], hardware)
        plan = planner.plan(devices, compare_layouts)
        if arguments.json:
            print_result(json.dumps(plan))
        else:
            lines = format_plan(plan, planner.settings, [target, *overrides])
            print_result(replace_control_characters("\n".join(lines)))


def _choose_hardware_name(
    arguments: argparse.Namespace, settings: Settings, compare_layouts: bool
) -> str:
    """Returns the name of the device to plan for.

    `--hardware` decides if it is given. Otherwise it is the local device, unless `runtime.device`
    is set, layouts are being compared, or a flag such as `--flops` describes other hardware. In
    those cases it is `cpu` under `runtime.device=cpu`, and else `USUAL_GPU`.
    """
    if arguments.hardware:
        return arguments.hardware
    device = settings.runtime.device
    is_hypothetical = compare_layouts or any(getattr(arguments, flag) for flag in _HARDWARE_FLAGS)
    if device == "auto" and not is_hypothetical:
        return _local_device_name(_matmul_precision(settings))
    return "cpu" if device == "cpu" else USUAL_GPU


def _matmul_precision(settings: Settings) -> str:
    """Returns the precision of the matrix products, which decides a device's peak FLOP/s."""
    precision = "fp32" if settings.precision == "auto" else settings.precision
    return "tf32" if settings.tf32 and precision == "fp32" else precision


def _resolve_auto_precision(name: str, settings: Settings) -> list[str]:
    """Returns an override with the value that `precision: auto` would take on this device.

    A GPU that is not known is assumed to have bf16.
    """
    if settings.precision != "auto":
        return []
    lacks_bf16 = peak_flops(name, "fp32") and not peak_flops(name, "bf16")
    return ["precision=fp32" if name.lower() == "cpu" or lacks_bf16 else "precision=bf16"]


def _build_hardware(
    name: str, arguments: argparse.Namespace, settings: Settings, compare_layouts: bool
) -> Hardware:
    """Returns the named device's specifications, with any that the flags replace."""
    figures = {flag: getattr(arguments, flag) for flag in _HARDWARE_FLAGS}
    hardware = Hardware.of(name, _matmul_precision(settings), **figures)
    if compare_layouts and hardware.memory is None and not hardware.is_cpu:
        raise InputError(f"--memory: that of '{name}' is not known. Give it, as in --memory 24GiB.")
    return hardware


def _local_device_name(precision: str) -> str:
    """Returns `cpu` or the local GPU's name, or `USUAL_GPU` if that GPU's FLOP/s are unknown."""
    import torch

    if not torch.cuda.is_available():
        return "cpu"
    name = torch.cuda.get_device_name()
    return name if peak_flops(name, precision) else USUAL_GPU
