"""Runs the checks on a job's hosts, in an order in which one fault does not hide another."""

import contextlib
import functools
import os
import pickle
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from raytrain.cluster.connect import connect, prepare_environment
from raytrain.cluster.inspectors import Inspectors, Site, take_hosts
from raytrain.config.root import Config, data_sections
from raytrain.data.length import in_steps
from raytrain.doctor import device_checks, host_checks
from raytrain.doctor.examiner import Examiner
from raytrain.doctor.findings import Findings
from raytrain.errors import ConfigError
from raytrain.host import runtime, vitals
from raytrain.jobfile.bundle import CodeBundle, dump_config
from raytrain.protocol.hosts import Host, attempt_environments
from raytrain.run.checkpoint_search import absolute_path
from raytrain.run.checkpoints import checkpoints_location
from raytrain.run.resume import check_launch
from raytrain.storage.location import Location
from raytrain.storage.preflight import probe_folder

WAIT_SECONDS = 1800.0
"""Seconds to wait for the hosts, unless `cluster.wait_timeout` is set."""


def examine(
    config: Config,
    address: str | None,
    seconds: float,
    say: Callable[[str], None],
    *,
    resume: str | None = None,
    allow_changes: bool = False,
) -> dict[str, Any]:
    """The report as JSON data. Each check has `seconds`, and `say` is told of the progress."""
    resume = absolute_path(resume)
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
        checkup = _Checkup(config, site, Examiner(site, inspectors, seconds))
        return checkup.run(job, lambda: check_launch(in_steps(config), resume, allow_changes), say)


class _Checkup:
    """One run of all the checks, on hosts that are already reserved."""

    def __init__(self, config: Config, site: Site, examiner: Examiner) -> None:
        self._config, self._site, self._examiner = config, site, examiner
        self._findings, self._seconds = examiner.findings, examiner.seconds
        self._on_each, self._passed = examiner.on_each, examiner.passed
        self._on_cpu = {**config.cluster.env, "JAX_PLATFORMS": "cpu"}

    def run(
        self, job: Sequence[Any], check_start: Callable[[], object], say: Callable[[str], None]
    ) -> dict[str, Any]:
        say(f"Checking the versions and clocks of {len(self._site.hosts)} host(s).")
        hosts = self._check_versions()
        self._check_clocks(hosts)
        free = self._on_each(hosts, "memory", vitals.memory_limit)
        say("Checking the devices.")
        self._check_devices(hosts)
        say("Checking the storage.")
        if self._check_storage(hosts):
            self._examiner.on_driver("start", check_start)
        say("Checking the data and the job.")
        if (size := self._check_job(hosts, job)) is not None:
            for host, amount in free.items():
                self._findings.memory(host, amount, size, self._config.recovery)
        return self._findings.as_json()

    def _check_versions(self) -> list[Host]:
        """Check versions. Returns the hosts with the driver's raytrain, as later checks need it."""
        versions = host_checks.versions_check()
        ours = versions({})
        found = self._on_each(self._site.hosts, "versions", versions, self._on_cpu)
        for host, theirs in found.items():
            self._findings.versions(host, theirs, ours)
        alike = [host for host, theirs in found.items() if theirs["raytrain"] == ours["raytrain"]]
        self._examiner.keep_evidence(alike)
        return alike

    def _check_clocks(self, hosts: Sequence[Host]) -> None:
        for host in self._on_each(hosts, "clock", host_checks.clock):  # The first call imports.
            asked = time.time()
            for theirs in self._on_each([host], "clock", host_checks.clock).values():
                margin = (time.time() - asked) / 2
                self._findings.clock(host, theirs - asked - margin, margin)

    def _check_job(self, hosts: Sequence[Host], job: Sequence[Any]) -> int | None:
        """Check the data on every host and the step on one. Returns the state's bytes."""
        loaded = self._on_each(hosts, "job", host_checks.load_job, *job, self._on_cpu)
        for field in data_sections(self._config):
            results = self._examiner.ask(host_checks.data, dict.fromkeys(loaded, (field,)))
            self._findings.data(field, self._passed("data", results, about=field))
        if self._config.loop is not None:  # Only running it would show its state.
            return None
        # Tracing opens the data and starts JAX again, so it is for the host most likely to manage.
        rows, gone = self._findings.hosts, self._examiner.gone
        opened = (h for h in loaded if "dataloader_train" in rows[h]["data"] and h not in gone)
        best = sorted(opened, key=lambda host: not rows[host]["devices"])[:1]
        shape = self._site.hosts[0].devices, self._site.hosts[0].accelerator
        sizes = self._on_each(best, "job", host_checks.state_size, *shape)
        return next(iter(sizes.values()), None)

    def _check_storage(self, hosts: Sequence[Host]) -> bool:
        """Whether the driver can use the run folder and the checkpoints' folder."""
        run, checkpoints = Location(self._config.job.run_dir), checkpoints_location(self._config)
        driver_can, able = self._check_place("run_folder", run, hosts)
        if checkpoints.parent != run:
            return self._check_place("checkpoints", checkpoints, hosts)[0] and driver_can
        # Inside the run folder, a fault that has been found would only be found again.
        return driver_can and self._check_place("checkpoints", checkpoints, able)[0]

    def _check_place(
        self, name: str, location: Location, hosts: Sequence[Host]
    ) -> tuple[bool, list[Host]]:
        """Check one folder. Returns whether the driver can use it, and the hosts that can.

        The driver leaves a file for the hosts to find, and afterwards leaves the place as it was.
        """
        token = f"doctor-{uuid.uuid4().hex}"
        folder = probe_folder(location, token)
        above = Path(folder.url).parents if location.is_local else ()
        made = [path for path in above if not path.exists()]
        write = functools.partial((folder / "driver").write_bytes, token.encode())
        written, rows = False, self._findings.hosts
        try:
            written = self._examiner.on_driver("storage", write)
            calls = {h: (location, token if written else None, rows[h]["rank"]) for h in hosts}
            results = self._passed("storage", self._examiner.ask(host_checks.storage, calls))
        finally:
            if written:
                self._examiner.on_driver("storage", folder.delete)
            for path in made:
                with contextlib.suppress(OSError):
                    path.rmdir()
        for host, found in results.items():
            self._findings.storage(host, name, location, found)
        return written, [host for host, found in results.items() if found["shared"]]

    def _check_devices(self, hosts: Sequence[Host]) -> None:
        """Check each host's or slice's devices alone, to find one at fault. Then all together."""
        units = [list(unit) for _, unit in groupby(self._site.hosts, lambda host: host.unit)]
        units = [unit for unit in units if set(unit) <= set(hosts)]
        rows = self._findings.hosts
        with self._started(units, "devices") as (inspectors, found):
            for host, devices in found.items():
                self._findings.devices(host, devices)
            calls = dict.fromkeys(found, ())
            results = inspectors.call(device_checks.within_host, calls, self._seconds)
            for host, speed in self._passed("collective", results).items():
                rows[host]["bytes_per_second_within_host"] = speed
        faulty = {each["rank"] for each in self._findings.problems if each["check"] != "clock"}
        well = {host for host in found if rows[host]["rank"] not in faulty}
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
        """Start one JAX runtime for each group. Yields the processes and the devices they found."""
        cluster, hosts = self._config.cluster, [host for group in groups for host in group]
        # Several groups may share a node, and so cannot all have the one port.
        pinned = cluster.coordinator_port if len(groups) == 1 else None
        with self._site.with_devices(hosts) as inspectors:
            self._examiner.keep_evidence(hosts, inspectors)
            calls = {h: (h, dict(cluster.env), pinned if h is hosts[0] else None) for h in hosts}
            results = inspectors.call(runtime.prepare, calls, self._seconds)
            ready = self._passed(check, results)
            starts = {}
            for group in (each for each in groups if ready.keys() >= set(each)):
                coordinator = group[0].address, ready[group[0]][1]
                environments = attempt_environments(group, cluster.megascale_port)
                for rank, host in enumerate(group):
                    starts[host] = host, environments[rank], coordinator, len(group), rank
            results = inspectors.call(device_checks.start, starts, self._seconds, groups=groups)
            yield inspectors, self._passed(check, results)
        pids = {host: (pid,) for host, (pid, _) in ready.items()}
        self._examiner.ask(host_checks.await_exit, pids)
