"""One run of a drill: its driver process, and the faults that can be injected."""

import dataclasses
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from raytrain.cluster.local_cluster import LocalCluster, LocalNode
from raytrain.drill import callback
from raytrain.drill.job import HOSTS, DrillJob
from raytrain.errors import ConfigError, RunFailed

NOTICE_SECONDS = 120


class DrillRun:
    """One run of the job. It signals only its own driver, and its own cluster's processes."""

    def __init__(self, job: DrillJob, cluster: LocalCluster) -> None:
        self.job, self._cluster = job, cluster
        self._flags = Path(job.flags)
        self._log = self._flags / "driver.log"
        self._driver: subprocess.Popen[bytes] | None = None

    def run(self, fault: "Callable[[DrillRun], None] | None", executables: Path) -> None:
        """Run the job to its end, through `fault`. `executables` saves compiling them again."""
        self._flags.mkdir(parents=True)
        if executables.is_dir():
            shutil.copytree(executables, Path(self.job.run_dir, executables.name))
        self._cluster.add_nodes([{}] * (HOSTS - len(self._cluster.nodes)))
        try:
            if fault:
                self._set_flag(callback.ARMED)
            self._launch()
            if fault:
                self._await(callback.TARGET)
                fault(self)
            self._finish()
        finally:
            self._kill_driver()

    def kill_worker(self) -> None:
        self._target()[0].kill()

    def freeze_worker(self) -> None:
        self._target()[0].suspend()

    def lose_node(self) -> None:
        self._cluster.kill_node(self._target()[1])
        self._cluster.add_node()

    def drain_node(self) -> None:
        node = self._target()[1]
        self._set_flag(callback.LINGER)
        self._cluster.drain_node(node, NOTICE_SECONDS)
        self._set_flag(callback.INJECTED)
        self._cluster.add_node()
        self._finish()
        self._cluster.kill_node(node)

    def shrink_and_regrow(self) -> None:
        self._set_flag(callback.LINGER)
        self._cluster.kill_node(self._target()[1])
        self._await(callback.SHRUNK)
        self._cluster.add_node()

    def kill_driver(self) -> None:
        self._kill_driver()
        self._launch()

    def _target(self) -> tuple[psutil.Process, LocalNode]:
        """The worker that has paused for the fault, and its node."""
        worker = psutil.Process(int((self._flags / callback.TARGET).read_text()))
        ancestors = {parent.pid for parent in worker.parents()}
        return worker, next(node for node in self._cluster.nodes if node.pid in ancestors)

    def _set_flag(self, name: str) -> None:
        (self._flags / name).touch()

    def _launch(self) -> None:
        spec = json.dumps(dataclasses.asdict(self.job))
        with self._log.open("ab") as log:
            self._driver = subprocess.Popen(
                [sys.executable, "-P", "-m", "raytrain.drill.job", spec],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _await(self, flag: str) -> None:
        """Wait until the job sets a flag. It is an error if the driver ends first."""
        assert self._driver is not None
        while not (self._flags / flag).exists():
            if self._driver.poll() is not None:
                self._finish()
                raise RunFailed("The job ended before the fault could be injected.")
            time.sleep(0.01)

    def _finish(self) -> None:
        """Wait for the driver to end. If it failed, raise with the end of its output."""
        assert self._driver is not None
        if status := self._driver.wait():
            output = self._log.read_text(errors="replace").strip().splitlines()
            raise (ConfigError if status == 2 else RunFailed)("\n".join(output[-40:]))

    def _kill_driver(self) -> None:
        if self._driver:
            self._driver.kill()
            self._driver.wait()


FAULTS: dict[str, Callable[[DrillRun], None]] = {
    "worker": DrillRun.kill_worker,
    "freeze": DrillRun.freeze_worker,
    "node": DrillRun.lose_node,
    "drain": DrillRun.drain_node,
    "resize": DrillRun.shrink_and_regrow,
    "driver": DrillRun.kill_driver,
}
