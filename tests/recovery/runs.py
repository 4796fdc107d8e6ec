"""Launches `job.py` through the command line, and reads what it left."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from raytrain.records.history import read_events, read_metrics
from raytrain.run.checkpoint_paths import find_checkpoint
from raytrain.run.checkpoints import read_manifest
from raytrain.run.status import read_status
from tests.clusters import eventually

END = "on_training_step_end"


class Run:
    def __init__(self, folder, *cues, address=None, like=None, job="job.py"):
        """`like` is a finished run, whose stored programs save this one from compiling."""
        self.folder, self.address, self.job = Path(folder), address, job
        self.dir = self.folder / "runs/p/g/run"
        self.env = {"SCRIPT": json.dumps(cues), "CUES": str(folder)}
        self.env["RAYTRAIN_ROOT"] = str(self.folder / "runs")
        self.process = None
        self.folder.mkdir(exist_ok=True)
        for name in {"job.py", "toy.py", job}:
            shutil.copy(Path(__file__).with_name(name), self.folder)
        if like:
            shutil.copytree(like.dir / "executables", self.dir / "executables")

    def start(self, *arguments):
        where = ["--address", self.address] if self.address else []
        command = [sys.executable, "-m", "raytrain", "launch", self.folder / self.job]
        with (self.folder / "output").open("w") as output:
            self.process = subprocess.Popen(
                [*command, *where, *arguments],
                env={**os.environ, **self.env},
                cwd=self.folder.parent,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        return self

    def finish(self, status=0):
        assert self.process.wait() == status, self.output
        return self

    def close(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    @property
    def output(self):
        return (self.folder / "output").read_text()

    def fired(self, number):
        """Wait for a cue, and return the worker that it fired in."""
        cue = self.folder / f"fired-{number}"
        eventually(lambda: cue.exists() or self.process.poll() is not None, every=0.01)
        assert cue.exists(), self.output
        return psutil.Process(int(cue.read_text()))

    def release(self, number):
        (self.folder / f"go-{number}").touch()

    @property
    def status(self):
        return read_status(str(self.dir))

    def incidents(self, *fields):
        return [tuple(each[name] for name in fields) for each in self.status["incidents"]]

    def events(self, kind):
        return [event for event in read_events(str(self.dir)) if event["event"] == kind]

    @property
    def history(self):
        records = read_metrics(str(self.dir))
        return [{k: v for k, v in r.items() if not k.startswith("perf/")} for r in records]

    def assert_identical(
        self,
        other,
        items=("model", "optim", "ema"),
        parts=("data", "callbacks", "skipped"),
        step=None,
    ):
        """Every array of the state, the data position, and every logged number."""
        below = f"/checkpoints/{step}" if step else ""
        ours, theirs = (read_manifest(find_checkpoint(f"{r.dir}{below}")) for r in (self, other))
        assert ours["step"] == theirs["step"]
        assert set(items) <= ours["arrays"].keys()
        assert ours["arrays"] == theirs["arrays"]
        for part in parts:
            assert ours["meta"][part] == theirs["meta"][part]
        assert [json.dumps(r, sort_keys=True) for r in self.history] == [
            json.dumps(r, sort_keys=True) for r in other.history
        ]


def node_of(cluster, process):
    ancestors = {parent.pid for parent in process.parents()}
    return next(node for node in cluster.nodes if node.pid in ancestors)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
