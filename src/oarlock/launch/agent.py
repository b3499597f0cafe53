"""Keeps a run going on this host: restarts its ranks, and regroups them as hosts come and go.

The agent works in rounds. A round is one attempt at the run: the agent meets the other hosts'
agents, starts this host's ranks, and waits until the ranks of all hosts have ended. The agent then
ends too, or begins another round, in which the ranks resume from the last checkpoint.
"""

import contextlib
import functools
import os
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from oarlock.distributed import launchers
from oarlock.distributed.layout import Layout
from oarlock.engine.building.batching import make_batch_split
from oarlock.errors import InputError, join_names
from oarlock.launch.cluster import Cluster
from oarlock.launch.failures import Failure, first_cause, raise_if_failed
from oarlock.launch.local import RankProcesses, supervise_ranks
from oarlock.launch.peers import SECONDS_UNTIL_LOST, HostStatus, Peers
from oarlock.launch.signals import LauncherSignals
from oarlock.settings import Settings
from oarlock.tracking.error_logger import record_failure
from oarlock.tracking.run_folder import RunFolder
from oarlock.tracking.terminal import print_to_stderr
from oarlock.watchdog.memory import suggest_memory_settings

if TYPE_CHECKING:
    from oarlock.launch.rendezvous import Rendezvous


class _RoundPlan(NamedTuple):
    """What this host runs in one round: the settings, its global ranks, and their environment."""

    settings: Settings
    ranks: range
    variables: dict[str, str]


class Agent:
    """Runs one host's part of a training job.

    Args:
        train: What each rank runs.
        ranks: How many ranks this host can run.
        restarts: How many failures in a row may be followed by a restart. The count begins again
            whenever a new checkpoint has been saved.
        cluster: The other hosts, or None if this is the only one.
    """

    def __init__(
        self,
        train: Callable[[Settings], None],
        settings: Settings,
        folder: RunFolder,
        ranks: int,
        restarts: int,
        cluster: Cluster | None,
    ) -> None:
        self._train = train
        self._settings = settings
        self._folder = folder
        self._ranks = ranks
        self._max_restarts = restarts
        self._cluster = cluster
        self._variables = {
            launchers.JOB: os.environ.get(launchers.JOB) or uuid.uuid4().hex,
            launchers.STARTED: str(launchers.start_time()),
        }
        self._signals = LauncherSignals()
        self._restarts_in_a_row = 0
        self._saved_step = self._read_saved_step()

    def run(self) -> None:
        """Runs the job to its end, and raises `RankFailed` or `Stopped` if it ends early."""
        with self._signals:
            if self._cluster is None:
                raise_if_failed(self._run_rounds(None))
            else:
                self._run_on_cluster(self._cluster)

    def _run_on_cluster(self, cluster: Cluster) -> None:
        from oarlock.launch.rendezvous import JobEnded, Rendezvous

        rendezvous = Rendezvous(cluster, self._folder.path.name, self._settings.timeout.start)
        try:
            failure = self._run_rounds(rendezvous)
        except JobEnded as ended:
            print_to_stderr("The job has ended while this host was waiting to join it.")
            raise SystemExit(ended.status) from None
        rendezvous.close(failure.status if failure else 0)
        raise_if_failed(failure)

    def _run_rounds(self, rendezvous: "Rendezvous | None") -> Failure | None:
        """Runs rounds until the job ends for this host, and returns the failure that ends it."""
        while True:
            if rendezvous:
                peers = rendezvous.next_round(self._ranks, self._signals)
            else:
                peers = Peers(HostStatus(self._ranks))
            try:
                failure = self._run_round(peers)
            finally:
                peers.close()
            is_cut_off = peers.index in peers.lost_hosts()
            if rendezvous and is_cut_off:
                rendezvous.disconnect()
            if failure is None:
                return None
            continues = self._should_continue(failure, peers, is_cut_off)
            if peers.index == 0 and not is_cut_off:
                self._record_failure(failure, continues)
            if not continues:
                return failure

    def _record_failure(self, failure: Failure, continues: bool) -> None:
        """Adds a failure to the run folder's events and log.

        A stop by a signal is not recorded. Nor is an `InputError`, unless the job `continues`.
        """
        is_refused = failure.status == InputError.exit_status and not continues
        if failure.kind != "stop" and not is_refused:
            is_logged = failure.status == 1 and failure.kind in ("error", "permanent")
            record_failure(self._folder, failure.step, failure.message, is_logged)

    def _run_round(self, peers: Peers) -> Failure | None:
        """Runs this host's ranks once, and returns the failure of the whole job, if it had one."""
        try:
            plan = self._plan_round(peers)
        except InputError as error:
            own_failure: Failure | None = Failure.from_exception(error, 0)
        else:
            own_failure = self._run_ranks(plan, peers) if plan.ranks else self._stand_by(peers)
        saved_step = self._read_saved_step()
        if saved_step != self._saved_step:
            self._saved_step = saved_step
            self._restarts_in_a_row = 0
        may_restart = self._restarts_in_a_row < self._max_restarts
        peers.report_end(own_failure, may_restart, is_leaving=bool(self._signals.received))
        lost = _wait_for_all_hosts(peers)
        cause = first_cause([own_failure, *(status.failure for status in peers.statuses)])
        missing = [index for index in lost if not peers.statuses[index].has_ended]
        if missing:
            step = cause.step if cause else 0
            return Failure(_describe_lost_hosts(peers, missing), kind="unlogged", step=step)
        return cause

    def _read_saved_step(self) -> int | None:
        with contextlib.suppress(OSError):  # The ranks will say what is wrong with the folder.
            return self._folder.read_progress().saved
        return None

    def _plan_round(self, peers: Peers) -> _RoundPlan:
        """Fits the mesh to the hosts that have met, and picks this host's ranks.

        An elastic job uses as many of the hosts as the mesh and the batch size allow. The hosts
        that come last in `peers` may get no ranks.
        """
        if self._cluster is None:
            return _RoundPlan(self._settings, range(self._ranks), self._variables)
        is_elastic = self._cluster.min_hosts < self._cluster.max_hosts
        rank_ranges = peers.rank_ranges()
        world_sizes = [ranks.stop for ranks in reversed(rank_ranges)]
        if not is_elastic:
            world_sizes = world_sizes[:1]
        errors = []
        for world_size in world_sizes:
            mesh = self._settings.mesh
            if is_elastic:
                mesh = Layout.shrink_config(mesh, world_size)
            settings = self._settings.model_copy(update={"mesh": mesh})
            try:
                layout = Layout.fit(mesh, world_size)
                if settings.ds_config is None:  # With one, the batch size may be the checkpoint's.
                    make_batch_split(settings, layout)
            except InputError as error:
                errors.append(error)
                continue
            own = rank_ranges[peers.index]
            variables = self._variables | peers.variables | {"WORLD_SIZE": str(world_size)}
            return _RoundPlan(settings, range(own.start, min(own.stop, world_size)), variables)
        raise errors[0]

    def _run_ranks(self, plan: _RoundPlan, peers: Peers) -> Failure | None:
        """Runs this host's ranks until they end, and returns their failure, if any."""
        work = functools.partial(self._train, plan.settings)
        with RankProcesses(work, plan.ranks, plan.variables) as processes:
            failure = supervise_ranks(
                processes,
                self._signals,
                should_stop=lambda: peers.statuses[0].has_newcomers,
                should_abort=lambda: _is_round_broken(peers),
            )
        if processes.unkillable_ranks:
            rank = processes.unkillable_ranks[0]
            print_to_stderr(failure.message if failure else "")
            print_to_stderr(f"Error: rank {rank} cannot be killed, so this host leaves the job.")
            os._exit(1)  # At an ordinary exit, Python would wait for that process.
        if failure and processes.has_run_out_of_memory:
            world_size = int(plan.variables.get("WORLD_SIZE", len(plan.ranks)))
            is_starting = failure.step == 0
            advice = suggest_memory_settings(plan.settings, world_size, is_starting)
            return replace(failure, message=f"{failure.message}\n{advice}")
        return failure

    def _stand_by(self, peers: Peers) -> Failure | None:
        """Waits for the end of a round in which this host has no ranks."""
        print_to_stderr("The layout has no use for this host's ranks now, so it stands by.")
        while not (peers.statuses[0].has_ended or _is_round_broken(peers)):
            if self._signals.received:
                return Failure("", 128 + self._signals.received, "stop")
            time.sleep(0.1)
        if peers.statuses[0].has_ended:
            return None
        return Failure("The hosts lost touch for a while.", kind="secondary")

    def _should_continue(self, failure: Failure, peers: Peers, is_cut_off: bool) -> bool:
        """Decides whether this host takes part in another round, and if so tells the user why.

        Whether restarts are left is read from the first host's status, so that all hosts decide
        alike. A host that `is_cut_off` from the rendezvous has to go by its own limit.
        """
        if self._signals.received:
            return False
        if failure.mismatched_ranks:
            return self._should_continue_after_mismatch(failure, peers)
        if failure.kind == "stop":
            return self._should_continue_after_stop(peers)
        may_restart = self._max_restarts > 0 if is_cut_off else peers.statuses[0].may_restart
        if not failure.is_retryable or not may_restart:
            return False
        self._restarts_in_a_row += 1
        count = f"{self._restarts_in_a_row} of {self._max_restarts}"
        print_to_stderr(f"{failure.message}\nRestarting, {count} times in a row.")
        return True

    def _should_continue_after_mismatch(self, failure: Failure, peers: Peers) -> bool:
        """Returns whether to go on without the hosts that have `failure.mismatched_ranks`.

        This host goes on if neither it nor the first host is among them, and enough hosts remain.
        """
        mismatched = set(failure.mismatched_ranks)
        hosts = [
            index for index, ranks in enumerate(peers.rank_ranges()) if mismatched & set(ranks)
        ]
        if 0 in hosts or peers.index in hosts or not self._can_spare(peers, len(hosts)):
            return False
        names = join_names(peers.statuses[index].name for index in hosts)
        print_to_stderr(f"{failure.message}\nGoing on without {names}.")
        return True

    def _should_continue_after_stop(self, peers: Peers) -> bool:
        """Returns True if the ranks stopped only so that some hosts could leave or join."""
        first = peers.statuses[0]
        leaving = [status.name for status in peers.statuses if status.is_leaving]
        if first.is_leaving or not self._can_spare(peers, len(leaving)):
            return False
        if leaving:
            print_to_stderr(f"Going on without {join_names(leaving)}.")
        elif first.has_newcomers:
            print_to_stderr("Going on with a new host.")
        return bool(leaving) or first.has_newcomers

    def _can_spare(self, peers: Peers, hosts: int) -> bool:
        """Returns whether enough hosts remain if that many leave."""
        min_hosts = self._cluster.min_hosts if self._cluster else 1
        return len(peers.statuses) - hosts >= min_hosts


def _is_round_broken(peers: Peers) -> bool:
    """Returns whether a host is lost or has failed, so that the other ranks would wait in vain.

    A stop signal during training does not count, because all ranks then stop and save together. A
    stop signal before the first step does count.
    """
    failures = (status.failure for status in peers.statuses if status.failure)
    has_failed = any(failure.kind != "stop" or failure.step == 0 for failure in failures)
    return bool(peers.lost_hosts()) or has_failed


def _wait_for_all_hosts(peers: Peers) -> list[int]:
    """Waits until each host has either ended its ranks or been lost, and returns the lost ones."""
    while True:
        lost = peers.lost_hosts()
        if all(status.has_ended or index in lost for index, status in enumerate(peers.statuses)):
            return lost
        time.sleep(0.05)


def _describe_lost_hosts(peers: Peers, missing: list[int]) -> str:
    if peers.index in missing:
        return f"This host has not heard from the rendezvous for {SECONDS_UNTIL_LOST} s."
    names = join_names(peers.statuses[index].name for index in missing)
    ranks = [rank for index in missing for rank in peers.rank_ranges()[index]]
    noun = "ranks" if len(ranks) > 1 else "rank"
    return (
        f"Lost {names}, with {noun} {join_names(ranks)}: "
        f"no sign of life for {SECONDS_UNTIL_LOST} s."
    )
