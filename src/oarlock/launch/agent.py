"""Keeps a run going on this host: restarts its ranks, and regroups them as hosts come and go."""

import contextlib
import functools
import os
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from oarlock.distributed import launchers
from oarlock.distributed.layout import Layout
from oarlock.engine.building.datasets import make_batch_split
from oarlock.errors import InputError, join_names
from oarlock.launch.cluster import Cluster
from oarlock.launch.failures import Failure, first_cause, raise_if_failed
from oarlock.launch.local import RankProcesses, supervise_ranks
from oarlock.launch.peers import SECONDS_UNTIL_LOST, HostStatus, Peers
from oarlock.launch.signals import LauncherSignals
from oarlock.settings import Settings
from oarlock.tracking.run_folder import RunFolder
from oarlock.tracking.terminal import print_to_stderr
from oarlock.watchdog.memory import suggest_memory_settings
from oarlock.watchdog.watchdog import record_failure

if TYPE_CHECKING:
    from oarlock.launch.rendezvous import Rendezvous


class Agent:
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
        self._restarts = restarts
        self._cluster = cluster
        self._variables = {
            launchers.JOB: os.environ.get(launchers.JOB) or uuid.uuid4().hex,
            launchers.STARTED: str(launchers.start_time()),
        }
        self._failures, self._saved = 0, self._saved_step()

    def _saved_step(self) -> int | None:
        with contextlib.suppress(OSError):  # The ranks will say what is wrong with the folder.
            return self._folder.read_progress().saved
        return None

    def run(self) -> None:
        with LauncherSignals() as self._signals:
            if self._cluster is None:
                raise_if_failed(self._rounds(None))
            else:
                self._run_with_others(self._cluster)

    def _run_with_others(self, cluster: Cluster) -> None:
        from oarlock.launch.rendezvous import JobOver, Rendezvous

        rendezvous = Rendezvous(cluster, self._folder.path.name, self._settings.timeout.start)
        try:
            failure = self._rounds(rendezvous)
        except JobOver as over:
            print_to_stderr("The job has ended while this host was waiting to join it.")
            raise SystemExit(over.status) from None
        rendezvous.close(failure.status if failure else 0)
        raise_if_failed(failure)

    def _rounds(self, rendezvous: "Rendezvous | None") -> Failure | None:
        while True:
            signals = self._signals
            ranks = self._ranks
            peers = (
                rendezvous.next_round(ranks, signals) if rendezvous else Peers(HostStatus(ranks))
            )
            try:
                failure = self._round(peers)
            finally:
                peers.close()
            is_cut_off = peers.index in peers.lost()
            if rendezvous and is_cut_off:
                rendezvous.forget()
            if failure is None:
                return None
            goes_on = not signals.first and self._goes_on(failure, peers, is_cut_off)
            is_fault = failure.kind != "stop" and (failure.status != 2 or goes_on)
            if is_fault and peers.index == 0 and not is_cut_off:
                is_logged = failure.status == 1 and failure.kind in ("error", "permanent")
                record_failure(self._folder, failure.step, failure.message, is_logged)
            if not goes_on:
                return failure

    def _round(self, peers: Peers) -> Failure | None:
        """How it ended for the whole job."""
        try:
            settings, mine, variables = self._share(peers)
        except InputError as error:
            own: Failure | None = Failure.from_exception(error, 0)
        else:
            own = self._run_ranks(settings, mine, variables, peers)
        saved = self._saved_step()
        self._failures = self._failures if saved == self._saved else 0
        self._saved = saved
        may_restart = self._failures < self._restarts
        is_leaving = bool(self._signals.first)
        peers.tell(has_ended=True, failure=own, may_restart=may_restart, is_leaving=is_leaving)
        while True:
            lost = peers.lost()
            if all(note.has_ended or n in lost for n, note in enumerate(peers.notes)):
                break
            time.sleep(0.05)
        cause = first_cause([own, *(note.failure for note in peers.notes)])
        if missing := [n for n in lost if not peers.notes[n].has_ended]:
            return Failure(_loss(peers, missing), kind="unlogged", step=cause.step if cause else 0)
        return cause

    def _share(self, peers: Peers) -> tuple[Settings, range, dict[str, str]]:
        """Of as many hosts as the layout can use. The others stand by."""
        if self._cluster is None:
            return self._settings, range(self._ranks), self._variables
        shares = peers.ranks()
        errors = []
        for size in (share.stop for share in reversed(shares)):
            is_elastic = self._cluster.least < self._cluster.most
            mesh = (
                Layout.shrink_config(self._settings.mesh, size)
                if is_elastic
                else self._settings.mesh
            )
            settings = self._settings.model_copy(update={"mesh": mesh})
            try:
                layout = Layout.fit(mesh, size)
                if settings.ds_config is None:  # Or the batch may be the checkpoint's.
                    make_batch_split(settings, layout)
            except InputError as error:
                errors.append(error)
                if is_elastic:
                    continue
                break
            mine = range(shares[peers.index].start, min(shares[peers.index].stop, size))
            return settings, mine, self._variables | peers.variables | {"WORLD_SIZE": str(size)}
        raise errors[0]

    def _run_ranks(
        self, settings: Settings, mine: range, variables: dict[str, str], peers: Peers
    ) -> Failure | None:
        def should_stop() -> bool:
            return peers.notes[0].has_newcomers

        def should_end() -> bool:
            failures = (note.failure for note in peers.notes)
            has_failed = any(f and (f.kind != "stop" or not f.step) for f in failures)
            return bool(peers.lost()) or has_failed

        if not mine:
            print_to_stderr("The layout has no use for this host's ranks now, so it stands by.")
            while not (peers.notes[0].has_ended or should_end()):
                if self._signals.first:
                    return Failure("", 128 + self._signals.first, "stop")
                time.sleep(0.1)
            is_lost = not peers.notes[0].has_ended
            return (
                Failure("The hosts lost touch for a while.", kind="secondary") if is_lost else None
            )
        with RankProcesses(functools.partial(self._train, settings), mine, variables) as ranks:
            failure = supervise_ranks(ranks, self._signals, should_stop, should_end)
        if ranks.stuck:
            print_to_stderr(failure.message if failure else "")
            print_to_stderr(
                f"Error: rank {ranks.stuck[0]} cannot be killed, so this host leaves the job."
            )
            os._exit(1)  # Python would wait for it.
        if failure and ranks.has_run_out_of_memory:
            size = int(variables.get("WORLD_SIZE", len(mine)))
            advice = suggest_memory_settings(settings, size, is_starting=not failure.step)
            return replace(failure, message=f"{failure.message}\n{advice}")
        return failure

    def _goes_on(self, failure: Failure, peers: Peers, is_cut_off: bool) -> bool:
        """The first host decides, so that all do alike."""
        first = peers.notes[0]
        least = self._cluster.least if self._cluster else 1
        if failure.mismatched_ranks:
            odd = [
                n for n, own in enumerate(peers.ranks()) if set(own) & set(failure.mismatched_ranks)
            ]
            if 0 in odd or peers.index in odd or len(peers.notes) - len(odd) < least:
                return False
            print_to_stderr(
                f"{failure.message}\nGoing on without {join_names(peers.notes[n].name for n in odd)}."
            )
            return True
        if failure.kind == "stop":
            leaving = [note.name for note in peers.notes if note.is_leaving]
            if first.is_leaving or len(peers.notes) - len(leaving) < least:
                return False
            if leaving or first.has_newcomers:
                print_to_stderr(
                    f"Going on without {join_names(leaving)}."
                    if leaving
                    else "Going on with a new host."
                )
            return bool(leaving) or first.has_newcomers
        if not failure.is_retryable or not (self._restarts if is_cut_off else first.may_restart):
            return False
        self._failures += 1
        print_to_stderr(
            f"{failure.message}\nRestarting, {self._failures} of {self._restarts} times in a row."
        )
        return True


def _loss(peers: Peers, missing: list[int]) -> str:
    if peers.index in missing:
        return f"This host has not heard from the rendezvous for {SECONDS_UNTIL_LOST} s."
    ranks = [rank for n in missing for rank in peers.ranks()[n]]
    return (
        f"Lost {join_names(peers.notes[n].name for n in missing)}, with rank{'s' * (len(ranks) > 1)} "
        f"{join_names(ranks)}: no sign of life for {SECONDS_UNTIL_LOST} s."
    )
