"""Whole launches whose training is a stand-in: real leases, records and checkpoints, no model."""

import dataclasses
import time

import numpy as np
import pytest

import raytrain as rt
from raytrain.checkpoint.manager import Checkpointer
from raytrain.driver import launch as driver
from raytrain.engine.saves import as_message
from raytrain.protocol.messages import Metrics, Outcome, StepsDone
from raytrain.records.history import read_metrics
from raytrain.run import lease
from raytrain.run.checkpoint_paths import find_folder
from raytrain.run.checkpoints import committed_steps
from raytrain.run.lease import Lease
from raytrain.run.status import read_status
from raytrain.storage.location import Location
from tests.checkpoint.helpers import abstract, make_config, place


def job(root, steps, *overrides):
    return make_config(root).override(f"trainer.max_iter={steps}", "loss=numpy.sum", *overrides)


def in_bucket(bucket):
    store = "checkpoint.save_to_object_store"
    return f"{store}.enabled=true", f"{store}.bucket={bucket}"


@dataclasses.dataclass
class Training:
    """Takes the place of `train_here`. Its weights are the step plus `signature`, and it saves
    every second step. `at(step)` is called before each step."""

    signature: float = 0.0
    at: object = lambda step: None

    def __call__(self, session, resume):
        config = session.config

        def send(message):
            session.progress.take(message, 0, time.time())

        def report(kind, /, **fields):
            send(as_message(kind, fields))

        def state(step):
            return {"model": {"weights": np.full(512, step + self.signature, np.float32)}}

        saver = Checkpointer(config, rank=0, report=report, before_commit=session.flush)
        start = saver.start(abstract(state(0), 1), lambda: place(state(0), 1), resume)
        step = start.meta.get("step", 0)
        session.progress.restored(step, "checkpoint" if start.source else "fresh", 1)
        while step < config.trainer.max_iter:
            self.at(step := step + 1)
            session.check_lease()
            metrics = {"loss": step + self.signature}
            send(StepsDone([(step, metrics["loss"], 0)]))
            send(Metrics(step, metrics))
            if step % 2 == 0:
                meta = {"step": step, "config": config.to_dict(), "metrics": metrics}
                saver.save(step, place(state(step), 1), meta)
                saver.wait()
        saver.close()
        return Outcome("finished", step, {"loss": step + self.signature})


@pytest.fixture
def run_job(monkeypatch):
    """Launches with a stand-in for training. No heartbeat runs, so a test decides when one does."""
    monkeypatch.setattr(Lease, "_beat", lambda self: None)
    monkeypatch.setattr(lease, "runs_here", lambda holder: None)
    monkeypatch.setattr(lease, "_next_change", lambda *arguments: None)

    def launch(config, signature=0.0, at=lambda step: None, **options):
        monkeypatch.setattr(driver, "train_here", Training(signature, at))
        return rt.launch(config, local=True, **options)

    return launch


def seen_by_a_reader(run):
    """What the commands and `load_params` give."""
    run = Location(run)
    status, folder = read_status(run), find_folder(run)
    return {
        "status": {key: status[key] for key in ("state", "step", "max_iter", "checkpoints")},
        "config": (run / "config.json").read_bytes(),
        "history": list(read_metrics(run)),
        "weights": {step: weight(folder / step) for step in committed_steps(folder)},
    }


def weight(path):
    (value,) = set(rt.load_params(path)["weights"].tolist())
    return value
