"""Trains on a Ray cluster that this process has joined."""

import contextlib
import os
import pickle
import secrets

from raytrain.cluster.fleet import RayFleet
from raytrain.cluster.prometheus import RayMetrics
from raytrain.jobfile.bundle import CodeBundle
from raytrain.protocol.commands import Job
from raytrain.protocol.messages import Outcome
from raytrain.run.checkpoints import checkpoints_location, run_name
from raytrain.session.session import Session
from raytrain.storage.preflight import remove_probe, write_probe
from raytrain.supervisor.supervisor import Supervisor


def train_on_ray(
    session: Session, code: CodeBundle, pickled_config: bytes, resume: str | None, sweep: str | None
) -> Outcome:
    config = session.config
    places = [session.run, checkpoints_location(config)]

    def clear_probe() -> None:
        if not session.reporter.storage_waits:  # Otherwise the next launch does it.
            remove_probe(places)

    with contextlib.ExitStack() as stack:
        stack.callback(clear_probe)
        job = Job(
            secret=secrets.token_bytes(32),
            code=pickle.dumps(code),
            config=pickled_config,
            directory=os.getcwd(),
            resume=resume,
            probe=write_probe(places),
            xla_flags=tuple(config.trainer.cudnn.xla_flags()),
            rescue=session.rescues.target(session.found.run_id),
            sweep=sweep,
        )
        fleet = stack.enter_context(contextlib.closing(RayFleet(config, job)))
        stack.enter_context(session.reporter.telling(RayMetrics(run_name(config))))
        stack.callback(session.signals.ignore)
        return Supervisor(session, fleet).run()
