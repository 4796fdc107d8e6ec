"""Runs a sweep's trials, each in a driver process of its own, as many at once as fit."""

import contextlib
import multiprocessing
import os
import secrets
import signal
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import NamedTuple

from raytrain.cluster.connect import connect_to, cpus_needed, private_cluster
from raytrain.cluster.local_cluster import usable_cpus
from raytrain.driver.launch import InSweep
from raytrain.sweep.checks import Trial
from raytrain.sweep.driver_process import drive_trial

_PROCESSES = multiprocessing.get_context("forkserver")
_IMPORTED_ONCE = ["raytrain.sweep.driver_process", "raytrain.driver.on_ray", "flax.nnx", "optax"]
"""By the server that the drivers are forked from. A job's own imports take most of a launch's."""
_REVIEW_SECONDS = 2.0


class _Running(NamedTuple):
    trial: Trial
    process: BaseProcess
    errors: Connection


class SweepRunner:
    """One that fails leaves the others running. A signal stops them all, and starts no more."""

    def __init__(
        self, allow_changes: bool, parallel: int | None, say: Callable[[str], None]
    ) -> None:
        self.errors: dict[str, str] = {}
        """Why each run that failed did, by name."""
        self.signal: int | None = None
        self._allow_changes, self._parallel, self._say = allow_changes, parallel, say
        self._id = secrets.token_hex(8)
        self._running: list[_Running] = []

    def run_here(self, trials: Sequence[Trial], environment: Mapping[str, str]) -> None:
        """Without Ray, and so by default one after another."""
        _start_server([])  # JAX reads its settings as it is imported, and each run has its own.
        self._run(trials, None, environment, lambda queued: self._parallel or 1)

    def run_on_ray(self, trials: Sequence[Trial], address: str | None) -> None:
        _start_server(_IMPORTED_ONCE)  # It imports while the cluster starts.
        configs = [trial.config for trial in trials]
        cpus = self._parallel * max(map(cpus_needed, configs)) if self._parallel else usable_cpus()
        with connect_to(address, lambda: private_cluster(configs, cpus)):
            from raytrain.cluster.room import how_many_fit, joined_address

            def room(queued: Sequence[Trial]) -> int:
                return how_many_fit([trial.config for trial in queued[: self._parallel]])

            self._run(trials, joined_address(), os.environ, room)

    def _run(
        self,
        trials: Sequence[Trial],
        address: str | None,
        environment: Mapping[str, str],
        room: Callable[[Sequence[Trial]], int],
    ) -> None:
        waiting = deque(trials)
        with self._passing_on_signals():
            while self._running or (waiting and not self.signal):
                fit = room([*(each.trial for each in self._running), *waiting]) if waiting else 0
                while waiting and len(self._running) < fit and not self.signal:
                    trial = waiting.popleft()
                    self._say(f"Starting {trial.name}, with {len(waiting)} more to come")
                    self._start(trial, address, dict(environment))
                wait([each.process.sentinel for each in self._running], _REVIEW_SECONDS)
                for each in [each for each in self._running if not each.process.is_alive()]:
                    self._collect(each)

    def _start(self, trial: Trial, address: str | None, environment: dict[str, str]) -> None:
        ours, theirs = _PROCESSES.Pipe(duplex=False)
        job = trial.pickled_code, trial.pickled_config
        arguments = (
            InSweep(self._id, trial.code_digest),
            trial.name,
            job,
            address,
            self._allow_changes,
            environment,
            theirs,
        )
        process = _PROCESSES.Process(target=drive_trial, args=arguments)
        process.start()
        theirs.close()
        self._running.append(_Running(trial, process, ours))
        if self.signal:  # It came while the process was starting.
            process.terminate()

    def _collect(self, ended: _Running) -> None:
        self._running.remove(ended)
        with ended.errors, contextlib.suppress(EOFError):
            if ended.errors.poll():
                self.errors[ended.trial.name] = ended.errors.recv()
        if (status := ended.process.exitcode) and not self.signal:
            how = (
                f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            )
            self.errors.setdefault(ended.trial.name, f"Its driver {how}.")
        ended.process.close()

    @contextlib.contextmanager
    def _passing_on_signals(self) -> Iterator[None]:
        def pass_on(number: int, frame: object) -> None:
            self.signal = number
            for pid in filter(None, (each.process.pid for each in self._running)):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)

        before = {n: signal.signal(n, pass_on) for n in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
            for each in self._running:  # After an error here. They save, and then the cluster ends.
                each.process.terminate()
            for each in self._running:
                each.process.join()


def _start_server(modules: list[str]) -> None:
    """Start the server that forks the drivers, deaf to SIGTERM.

    `ray job stop` sends that to every process, and only the server can tell when a driver ends.
    """
    _PROCESSES.set_forkserver_preload(modules)
    resource_tracker.ensure_running()  # Or it would unblock the signal as the server starts.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
