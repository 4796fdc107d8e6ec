"""Runs the checks on a job's hosts, in an order in which one fault does not hide another."""

import contextlib
import os
import pickle
import queue
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from raytrain.config.code import CodeBundle, dump_config
from raytrain.config.root import Config
from raytrain.doctor import device_checks, host_checks
from raytrain.doctor.findings import CURES, Findings
from raytrain.driver.connect import connect, prepare_environment
from raytrain.driver.hosts import Host, attempt_environments
from raytrain.driver.inspectors import Failure, Inspectors, Site, take_hosts
from raytrain.errors import ConfigError, RaytrainError
from raytrain.run.checkpoints import checkpoints_location
from raytrain.run.probe import probe_folder
from raytrain.run.storage import Location

WAIT_SECONDS = 1800.0
"""For the hosts to come, unless `cluster.wait_timeout` is set."""


def examine(
    config: Config, address: str | None, seconds: float, say: Callable[[str], None]
) -> dict[str, Any]:
    """The report as JSON data. Each check has `seconds`, and `say` is told of the progress."""
    prepare_environment(address)
    job = pickle.dumps(CodeBundle.collect(config)), dump_config(config), os.getcwd()
    with connect(config, address), contextlib.ExitStack() as stack:
        try:
            wait = config.cluster.wait_timeout or WAIT_SECONDS
            site = stack.enter_context(take_hosts(config.cluster, wait, say))
        except ConfigError as error:
            findings = Findings()
            findings.problem(None, "hosts", str(error))
            return findings.as_json()
        inspectors = stack.enter_context(site.without_devices())
        return _Checkup(config, site, inspectors, seconds).run(job, say)


class _Checkup:
    def __init__(self, config: Config, site: Site, inspectors: Inspectors, seconds: float) -> None:
        self._config, self._site, self._seconds = config, site, seconds
        self._inspectors = inspectors
        self._findings = Findings(site.hosts)
        self._on_cpu = {**config.cluster.env, "JAX_PLATFORMS": "cpu"}

    def run(self, job: Sequence[Any], say: Callable[[str], None]) -> dict[str, Any]:
        say(f"Checking the versions and clocks of {len(self._site.hosts)} host(s).")
        hosts = self._check_versions()
        self._check_clocks(hosts)
        say("Checking the devices.")
        self._check_devices(hosts)
        say("Checking the storage.")
        self._check_storage("run_folder", Location(self._config.job.run_dir), hosts)
        self._check_storage("checkpoints", checkpoints_location(self._config), hosts)
        say("Checking the data and the memory.")
        loaded = list(self._on_each(hosts, "job", host_checks.load_job, *job, self._on_cpu))
        for field in ("dataloader_train", "dataloader_val"):
            if getattr(self._config, field) is not None:
                self._findings.data(field, self._on_each(loaded, "data", host_checks.data, field))
        self._check_memory(loaded)
        return self._findings.as_json()

    def _passed(self, check: str, results: Mapping[Host, Any]) -> dict[Host, Any]:
        """The results that are no failures. Those become problems."""
        for host, result in results.items():
            if isinstance(result, Failure):
                slow = " If it is only slow, raise --timeout." * (result.kind == "hang")
                self._findings.problem(host, check, result.cause, CURES[check] + slow)
        return {host: each for host, each in results.items() if not isinstance(each, Failure)}

    def _on_each(
        self, hosts: Sequence[Host], check: str, function: Callable[..., Any], *arguments: Any
    ) -> dict[Host, Any]:
        calls = dict.fromkeys(hosts, arguments)
        return self._passed(check, self._inspectors.call(function, calls, self._seconds))

    def _check_versions(self) -> list[Host]:
        """Returns the hosts with this very raytrain, which the other checks are part of."""
        versions = host_checks.versions_check()
        ours = versions({})
        found = self._on_each(self._site.hosts, "versions", versions, self._on_cpu)
        for host, theirs in found.items():
            self._findings.versions(host, theirs, ours)
        return [host for host, theirs in found.items() if theirs["raytrain"] == ours["raytrain"]]

    def _check_clocks(self, hosts: Sequence[Host]) -> None:
        for host in self._on_each(hosts, "clock", host_checks.clock):  # The first call imports.
            asked = time.time()
            for theirs in self._on_each([host], "clock", host_checks.clock).values():
                doubt = (time.time() - asked) / 2
                self._findings.clock(host, theirs - asked - doubt, doubt)

    def _check_memory(self, hosts: Sequence[Host]) -> None:
        devices = self._site.hosts[0].devices
        free = self._on_each(hosts, "memory", host_checks.free_memory)
        # Planning opens the data and starts JAX again, so it is for the host most likely to manage.
        rows = self._findings.hosts
        opened = (host for host in free if rows[host]["data"])
        planners = sorted(opened, key=lambda host: not rows[host]["devices"])[:1]
        for size in self._on_each(planners, "job", host_checks.state_size, devices).values():
            for host, amount in free.items():
                self._findings.memory(host, amount, size, self._config.recovery)

    def _check_storage(self, name: str, location: Location, hosts: Sequence[Host]) -> None:
        with self._token(location) as token:
            calls = {h: (location, token, self._findings.hosts[h]["rank"]) for h in hosts}
            results = self._inspectors.call(host_checks.storage, calls, self._seconds)
        for host, found in self._passed("storage", results).items():
            self._findings.storage(host, name, str(location), location.is_local, found)

    @contextlib.contextmanager
    def _token(self, location: Location) -> Iterator[str | None]:
        """Leave a file for the hosts to find, and afterwards leave the place as it was."""
        token = f"doctor-{uuid.uuid4().hex}"
        folder = probe_folder(location, token)
        above = Path(folder.url).parents if location.is_local else ()
        made = [path for path in above if not path.exists()]
        try:
            is_written = self._on_driver(lambda: (folder / "driver").write_bytes(token.encode()))
            try:
                yield token if is_written else None
            finally:
                if is_written:
                    self._on_driver(folder.delete)
        finally:
            for path in made:
                with contextlib.suppress(OSError):
                    path.rmdir()

    def _on_driver(self, use_storage: Callable[[], None]) -> bool:
        """Whether it worked within the deadline. If not, that is a problem."""
        errors: queue.SimpleQueue[str | None] = queue.SimpleQueue()

        def attempt() -> None:
            try:
                use_storage()
                errors.put(None)
            except (RaytrainError, OSError) as error:
                errors.put(str(error))

        threading.Thread(target=attempt, daemon=True).start()
        try:
            cause = errors.get(timeout=self._seconds)
        except queue.Empty:
            cause = f"The storage did not answer within {self._seconds:g} s."
        if cause:
            self._findings.problem(None, "storage", cause)
        return not cause

    def _check_devices(self, hosts: Sequence[Host]) -> None:
        """First each host or slice by itself, so that the one at fault is known. Then together."""
        units = [list(unit) for _, unit in groupby(self._site.hosts, lambda host: host.unit)]
        units = [unit for unit in units if set(unit) <= set(hosts)]
        rows = self._findings.hosts
        with self._started(units, "devices") as (inspectors, found):
            for host, devices in found.items():
                self._findings.devices(host, devices)
            results = inspectors.call(
                device_checks.within_host, dict.fromkeys(found, ()), self._seconds
            )
            for host, speed in self._passed("collective", results).items():
                rows[host]["bytes_per_second_within_host"] = speed
        unwell = {each["rank"] for each in self._findings.problems if each["check"] != "clock"}
        well = {host for host in found if rows[host]["rank"] not in unwell}
        everyone = [host for unit in units if set(unit) <= well for host in unit]
        if len(everyone) < 2:
            return
        with self._started([everyone], "collective") as (inspectors, found):
            calls = dict.fromkeys(everyone if len(found) == len(everyone) else (), ())
            results = inspectors.call(device_checks.between_hosts, calls, self._seconds, [everyone])
            for host, speed in self._passed("collective", results).items():
                rows[host]["bytes_per_second_between_hosts"] = speed

    @contextlib.contextmanager
    def _started(
        self, groups: Sequence[Sequence[Host]], check: str
    ) -> Iterator[tuple[Inspectors, dict[Host, Any]]]:
        """Fresh processes, each group's in one JAX runtime, and the devices that they found."""
        cluster, hosts = self._config.cluster, [host for group in groups for host in group]
        # Several groups may share a node, and so cannot all have the one port.
        pinned = cluster.coordinator_port if len(groups) == 1 else None
        with self._site.with_devices(hosts) as inspectors:
            calls = {h: (h, dict(cluster.env), pinned if h is hosts[0] else None) for h in hosts}
            ready = self._passed(
                check, inspectors.call(device_checks.prepare, calls, self._seconds)
            )
            starts = {}
            for group in (each for each in groups if ready.keys() >= set(each)):
                coordinator = group[0].address, ready[group[0]][1]
                environments = attempt_environments(group, cluster.megascale_port)
                for rank, host in enumerate(group):
                    starts[host] = host, environments[rank], coordinator, len(group), rank
            results = inspectors.call(device_checks.start, starts, self._seconds, groups=groups)
            yield inspectors, self._passed(check, results)
        pids = {host: (pid,) for host, (pid, _) in ready.items()}
        self._inspectors.call(host_checks.await_exit, pids, self._seconds)
