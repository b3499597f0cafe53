"""Train from a settings file or a built-in recipe."""

import argparse
import functools
from pathlib import Path

from oarlock.cli import values
from oarlock.cli.arguments import add_nproc, add_training_target, split_target_and_overrides
from oarlock.cli.output import say
from oarlock.engine.garbage import pause_gc_for_imports
from oarlock.errors import InputError
from oarlock.launch.cluster import Cluster, parse_endpoint, parse_nnodes
from oarlock.settings import Settings, load_settings
from oarlock.settings.reading.sources import default_run_folder

# What each way to start a job does not go with.
_EXCLUDED = {"slurm": ("hosts", "nnodes", "rendezvous"), "hosts": ("rendezvous",)}


def configure(parser: argparse.ArgumentParser) -> None:
    add_training_target(parser, trains=True)
    add_nproc(parser)
    parser.add_argument(
        "--overwrite", action="store_true", help="delete the run in the folder, and start anew"
    )
    add = parser.add_argument_group("clusters and faults").add_argument
    add(
        "--restarts",
        type=values.between(0),
        metavar="N",
        help="restarts in a row with no new checkpoint (default: 3 on several hosts, else 0)",
    )
    add("--nnodes", metavar="MIN:MAX", help="how many hosts train, as a number or a range")
    add("--rendezvous", metavar="HOST:PORT", help="the host at which they meet")
    add(
        "--hosts",
        type=values.path,
        metavar="FILE",
        help="start it over ssh, on each host in the file",
    )
    add("--env", action="append", metavar="NAME", help="a variable that --hosts passes on")
    add("--ssh", metavar="COMMAND", help="how --hosts runs ssh (default: ssh)")
    add("--slurm", metavar="OPTIONS", help='submit it, as in --slurm "nodes=2 time=4:00:00"')


def run(arguments: argparse.Namespace) -> int | None:
    target, overrides = split_target_and_overrides(arguments)
    _check_flags(arguments)
    settings = load_settings(target, overrides)
    out = arguments.out or default_run_folder(target)
    if arguments.hosts or arguments.slurm is not None:
        return _start_elsewhere(arguments, settings, [target, *overrides], out)
    cluster = None
    if arguments.rendezvous is not None:
        cluster = Cluster(*parse_nnodes(arguments.nnodes), *parse_endpoint(arguments.rendezvous))

    with pause_gc_for_imports():
        from oarlock.launch.job import launch_training

    train = functools.partial(_train, out=out, overwrite=arguments.overwrite)
    launch_training(train, settings, out, arguments.nproc, arguments.restarts, cluster)
    return None


def _check_flags(arguments: argparse.Namespace) -> None:
    given = {name for name, value in vars(arguments).items() if value is not None}
    for flag, others in _EXCLUDED.items():
        if flag in given and (other := next((name for name in others if name in given), None)):
            raise InputError(f"--{flag} chooses the hosts, so it does not go with --{other}.")
    if "hosts" not in given:
        if idle := given & {"env", "ssh"}:
            raise InputError(f"--{min(idle)} has no effect without --hosts.")
        if ("nnodes" in given) != ("rendezvous" in given):
            raise InputError("Give both --nnodes and --rendezvous on each host, or else --hosts.")


def _start_elsewhere(
    arguments: argparse.Namespace, settings: Settings, words: list[str], out: Path
) -> int | None:
    from oarlock.launch import slurm, ssh

    words = ["train", *words, f"--out={out}", *["--overwrite"] * arguments.overwrite]
    counts = {"nproc": arguments.nproc, "restarts": arguments.restarts}
    words += [f"--{flag}={count}" for flag, count in counts.items() if count is not None]
    fleet = None
    if arguments.hosts:
        hosts = ssh.read_hosts(arguments.hosts)
        least, most = parse_nnodes(arguments.nnodes or str(len(hosts)))
        if least > len(hosts):
            raise InputError(
                f"--nnodes needs {least} hosts, but {arguments.hosts} has {len(hosts)}."
            )
        fleet = ssh.SshLauncher(
            words, hosts, least, most, arguments.env or [], arguments.ssh or "ssh"
        )

    from oarlock.launch.job import check_settings_in_subprocess

    check_settings_in_subprocess(settings)
    if fleet:
        return fleet.run()
    say(slurm.submit(words, arguments.slurm, out))
    return None


def _train(settings: Settings, out: Path, overwrite: bool) -> None:
    with pause_gc_for_imports():
        from oarlock.engine.run import Run

    Run(settings, out, overwrite).finish()
