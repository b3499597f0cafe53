"""Estimate a run's memory and time without a GPU, and rank the layouts that fit."""

import argparse
import json
from collections.abc import Callable

from oarlock.cli.arguments import add_target, positive, subject_and_overrides, translated_batch
from oarlock.errors import InputError
from oarlock.planner.hardware import USUAL_GPU, Hardware, parse_amount
from oarlock.settings import Settings, load_settings

_FIGURES = ("memory", "flops", "efficiency", "devices_per_host", "within_host", "between_hosts")


def _amount(unit: str, example: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            return parse_amount(text, unit)
        except ValueError:
            message = f"'{text}' is not an amount with a unit, such as {example}"
            raise argparse.ArgumentTypeError(message) from None

    return parse


def _share(text: str) -> float:
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = 0
    if not 0 < share <= 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a share, such as 0.4 or 40%")
    return share


def configure(parser: argparse.ArgumentParser) -> None:
    add_target(parser)
    parser.add_argument(
        "--devices",
        type=positive,
        metavar="N",
        help="rank the layouts on this many (default: what the mesh needs)",
    )
    parser.add_argument(
        "--memory",
        type=_amount("B", "80GiB"),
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
        type=_amount("FLOP/s", "989T"),
        metavar="RATE",
        help="a device's peak in the run's precision, as in 989T (default: the maker's)",
    )
    add("--efficiency", type=_share, metavar="SHARE", help="of that peak (default: 0.5)")
    add("--devices-per-host", type=positive, metavar="N", help="(default: 8)")
    for flag, where, default in (
        ("--within-host", "the others of its host", "NVLink's, else 25GB/s"),
        ("--between-hosts", "other hosts", "50GB/s, which is 400Gb/s"),
    ):
        add(
            flag,
            type=_amount("B/s", "50GB/s or 400Gb/s"),
            metavar="RATE",
            help=f"what one device can send to {where} (default: {default})",
        )


def run(arguments: argparse.Namespace) -> None:
    target, overrides = subject_and_overrides(arguments)
    settings = load_settings(target, overrides)
    ranks_layouts = bool(arguments.devices or arguments.memory)
    hardware = _hardware(arguments, settings, ranks_layouts)

    from oarlock.mesh import Layout
    from oarlock.planner.display import lines
    from oarlock.planner.outline import Planner
    from oarlock.tracking.terminal import printable, results_only

    devices, pinned = arguments.devices or Layout.ranks_needed(settings.mesh), []
    if settings.ds_config is not None:
        pinned = translated_batch(
            settings, Layout.fit(settings.mesh, devices).data_ranks, arguments.json
        )
    with results_only() as show:
        planner = Planner(target, [*overrides, *pinned], hardware)
        plan = planner.plan(devices, ranks_layouts)
        if arguments.json:
            show(json.dumps(plan))
        else:
            show(printable("\n".join(lines(plan, planner.settings, [target, *overrides]))))


def _hardware(arguments: argparse.Namespace, settings: Settings, ranks_layouts: bool) -> Hardware:
    figures, device = {n: getattr(arguments, n) for n in _FIGURES}, settings.runtime.device
    name = arguments.hardware or ("cpu" if device == "cpu" else USUAL_GPU)
    precision = "tf32" if settings.tf32 and settings.precision == "fp32" else settings.precision
    if not (arguments.hardware or ranks_layouts or any(figures.values())) and device == "auto":
        name = _device_here(precision)
    hardware = Hardware.of(name, precision, **figures)
    if ranks_layouts and hardware.memory is None and not hardware.is_cpu:
        raise InputError(f"--memory: that of '{name}' is not known. Give it, as in --memory 24GiB.")
    return hardware


def _device_here(precision: str) -> str:
    import torch

    from oarlock.tracking.speed.peaks import peak_flops

    if not torch.cuda.is_available():
        return "cpu"
    name = torch.cuda.get_device_name()
    return name if peak_flops(name, precision) else USUAL_GPU
