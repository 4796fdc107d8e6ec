"""Runs one check, on hosts or on the driver, and records each failure as a problem."""

import re
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from raytrain.cluster.inspectors import FailedCheck, Inspectors, Site
from raytrain.distributed.deadline import Deadline
from raytrain.doctor import host_checks
from raytrain.doctor.findings import Findings, cure_for
from raytrain.errors import StorageUnavailable
from raytrain.protocol.hosts import Host

STACK_SECONDS = 10.0
"""Seconds that a host gets to report the stack of a hung check."""


class Examiner:
    """Runs checks through `inspectors`, each within `seconds`, and collects the `findings`."""

    def __init__(self, site: Site, inspectors: Inspectors, seconds: float) -> None:
        self.findings, self.seconds = Findings(site.hosts), seconds
        self.gone: set[Host] = set()
        """The hosts whose inspector has died. They are asked nothing more."""
        self._site, self._inspectors = site, inspectors
        self._name = f"doctor-{uuid.uuid4().hex}"
        self._with_evidence: set[Host] = set()

    def keep_evidence(self, hosts: Iterable[Host], with_devices: Inspectors | None = None) -> None:
        """Capture these hosts' output, to explain hangs and crashes. They need our raytrain."""
        logs = {host: (self._log(host, bool(with_devices)),) for host in hosts}
        (with_devices or self._inspectors).call(host_checks.keep_output, logs, self.seconds)
        self._with_evidence.update(logs)

    def on_each(
        self, hosts: Iterable[Host], check: str, function: Callable[..., Any], *arguments: Any
    ) -> dict[Host, Any]:
        """The results of the hosts on which the function worked."""
        return self.passed(check, self.ask(function, dict.fromkeys(hosts, arguments)))

    def ask(self, function: Callable[..., Any], calls: Mapping[Host, Any]) -> dict[Host, Any]:
        """Each host's result or failure, for its own arguments. A hang comes with its stack."""
        calls = {host: arguments for host, arguments in calls.items() if host not in self.gone}
        results = self._inspectors.call(function, calls, self.seconds)
        kinds = {host: each.kind for host, each in results.items() if isinstance(each, FailedCheck)}
        self.gone |= {host for host, kind in kinds.items() if kind == "crash"}
        place = function.__module__, function.__name__
        hung = {host: place for host in self._with_evidence if kinds.get(host) == "hang"}
        for host, stack in self._inspectors.call(host_checks.stack_of, hung, STACK_SECONDS).items():
            if isinstance(stack, str):
                results[host] = FailedCheck(f"{results[host].cause} {stack}".strip(), "hang")
        return results

    def passed(self, check: str, results: Mapping[Host, Any], about: str = "") -> dict[Host, Any]:
        """Record each failure as a problem with `about`, and return the other results."""
        passed = {host: each for host, each in results.items() if not isinstance(each, FailedCheck)}
        for host, failure in results.items():
            if host not in passed:
                cause = self._cause(host, check, failure)
                cure = cure_for(check, failure, on_every_host=not passed)
                cause = cause if about in cause else f"{about}: {cause}"
                self.findings.problem(host, check, cause, cure)
        return passed

    def on_driver(self, check: str, use_storage: Callable[[], object]) -> bool:
        """Run a storage check on the driver. Returns whether it passed, or records a problem."""
        deadline = Deadline(self.seconds, check)
        try:
            deadline.run(use_storage)
        except Exception as error:
            silence = f"The storage did not answer within {self.seconds:g} s."
            hang = FailedCheck(silence, "hang", StorageUnavailable)
            failure = FailedCheck.of(error) if deadline.left else hang
            cure = cure_for(check, failure, on_every_host=False)
            self.findings.problem(None, check, self._cause(None, check, failure), cure)
            return False
        return True

    def _cause(self, host: Host | None, check: str, failure: FailedCheck) -> str:
        """The text that explains a failure. After a crash, it comes from the process's output."""
        if host and failure.kind == "crash" and host in self._with_evidence:
            log = self._log(host, with_devices=check in ("devices", "collective"))
            with self._site.without_devices([host]) as fresh:
                words = fresh.call(host_checks.cause_of_death, {host: (log,)}, self.seconds)[host]
            if not isinstance(words, FailedCheck):
                return words
        # Without the names of each host's own test files, one fault reads the same on all hosts.
        return re.sub(r"/\.probe\b[\w./-]*\w", "", failure.cause)

    def _log(self, host: Host, with_devices: bool) -> str:
        """The name under which the output of one of a host's two inspectors is kept."""
        return f"{self._name}-{self.findings.hosts[host]['rank']}{'-devices' * with_devices}"
