"""Train from a settings file or a built-in recipe."""

import argparse
import functools
from pathlib import Path

from oarlock.cli import values
from oarlock.cli.arguments import add_nproc, add_training_target, split_target_and_overrides
from oarlock.cli.output import echo
from oarlock.engine.garbage import pause_gc_for_imports
from oarlock.errors import InputError
from oarlock.launch.cluster import Cluster, parse_endpoint, parse_nnodes
from oarlock.settings import Settings, load_settings
from oarlock.settings.reading.sources import default_run_folder

# Each flag that chooses the hosts, with the flags that cannot be used together with it.
_CONFLICTING_FLAGS = {"slurm": ("hosts", "nnodes", "rendezvous"), "hosts": ("rendezvous",)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the arguments of `oarlock train`."""
    add_training_target(parser, trains=True)
    add_nproc(parser)
    parser.add_argument(
        "--overwrite", action="store_true", help="delete the run in the folder, and start anew"
    )
    group = parser.add_argument_group("clusters and faults")
    group.add_argument(
        "--restarts",
        type=values.int_between(0),
        metavar="N",
        help="restarts in a row with no new checkpoint (default: 3 on several hosts, else 0)",
    )
    group.add_argument(
        "--nnodes", metavar="MIN:MAX", help="how many hosts train, as a number or a range"
    )
    group.add_argument("--rendezvous", metavar="HOST:PORT", help="the host at which they meet")
    group.add_argument(
        "--hosts",
        type=values.local_path,
        metavar="FILE",
        help="start it over ssh, on each host in the file",
    )
    group.add_argument(
        "--env", action="append", metavar="NAME", help="a variable that --hosts passes on"
    )
    group.add_argument("--ssh", metavar="COMMAND", help="how --hosts runs ssh (default: ssh)")
    group.add_argument(
        "--slurm", metavar="OPTIONS", help='submit it, as in --slurm "nodes=2 time=4:00:00"'
    )


def run(arguments: argparse.Namespace) -> int | None:
    """Starts the training ranks on this host, or with `--hosts` or `--slurm` on others."""
    target, overrides = split_target_and_overrides(arguments)
    _check_flags(arguments)
    settings = load_settings(target, overrides)
    out = arguments.out or default_run_folder(target)
    if arguments.hosts or arguments.slurm is not None:
        return _start_remotely(arguments, settings, [target, *overrides], out)
    cluster = None
    if arguments.rendezvous is not None:
        cluster = Cluster(*parse_nnodes(arguments.nnodes), *parse_endpoint(arguments.rendezvous))

    with pause_gc_for_imports():
        from oarlock.launch.job import launch_training

    train = functools.partial(_train, out=out, overwrite=arguments.overwrite)
    launch_training(train, settings, out, arguments.nproc, arguments.restarts, cluster)
    return None


def _check_flags(arguments: argparse.Namespace) -> None:
    """Refuses cluster flags that contradict each other, or that would have no effect."""
    given = {name for name, value in vars(arguments).items() if value is not None}
    for flag, conflicting in _CONFLICTING_FLAGS.items():
        for other in conflicting:
            if flag in given and other in given:
                raise InputError(f"--{flag} chooses the hosts, so it does not go with --{other}.")
    if "hosts" in given:
        return
    for flag in ("env", "ssh"):
        if flag in given:
            raise InputError(f"--{flag} has no effect without --hosts.")
    if ("nnodes" in given) != ("rendezvous" in given):
        raise InputError("Give both --nnodes and --rendezvous on each host, or else --hosts.")


def _start_remotely(
    arguments: argparse.Namespace, settings: Settings, target_and_overrides: list[str], out: Path
) -> int | None:
    """Runs this `train` command on other hosts over ssh, or submits it to SLURM."""
    from oarlock.launch import slurm, ssh

    command = ["train", *target_and_overrides, f"--out={out}"]
    if arguments.overwrite:
        command.append("--overwrite")
    if arguments.nproc is not None:
        command.append(f"--nproc={arguments.nproc}")
    if arguments.restarts is not None:
        command.append(f"--restarts={arguments.restarts}")
    ssh_launcher = None
    if arguments.hosts:
        hosts = ssh.read_hosts(arguments.hosts)
        min_hosts, max_hosts = parse_nnodes(arguments.nnodes or str(len(hosts)))
        if min_hosts > len(hosts):
            raise InputError(
                f"--nnodes needs {min_hosts} hosts, but {arguments.hosts} has {len(hosts)}."
            )
        ssh_launcher = ssh.SshLauncher(
            command, hosts, min_hosts, max_hosts, arguments.env or [], arguments.ssh or "ssh"
        )

    from oarlock.launch.job import check_settings_in_subprocess

    # A mistake in the settings should show here, before any host is started or a job is queued.
    check_settings_in_subprocess(settings)
    if ssh_launcher is not None:
        return ssh_launcher.run()
    echo(slurm.submit(command, arguments.slurm, out))
    return None


def _train(settings: Settings, out: Path, overwrite: bool) -> None:
    """Runs on every rank, and trains to the end."""
    with pause_gc_for_imports():
        from oarlock.engine.run import Run

    Run(settings, out, overwrite).finish()
