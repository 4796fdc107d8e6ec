"""One rank of `raytrain eval` on Ray."""

import contextlib
import os
import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

from raytrain.host import runtime
from raytrain.host.devices import with_xla_flags
from raytrain.host.output import forward_output
from raytrain.protocol.hosts import Host
from raytrain.protocol.link import Link
from raytrain.protocol.messages import Printed


class ScoreTask(NamedTuple):
    """What every rank is given."""

    code: bytes
    config: bytes
    directory: str
    xla_flags: tuple[str, ...]
    checkpoint: str | None
    ema: bool | str | None
    coordinator: tuple[str, int]
    hosts: int


class Scores(NamedTuple):
    metrics: dict[str, float]
    output: list[Printed]


def score_on_host(
    task: ScoreTask, host: Host, rank: int, environment: Mapping[str, str | None]
) -> Scores:
    import jax

    from raytrain.trainer.scoring import score

    output: list[Printed] = []

    def send(message: Any) -> None:
        if isinstance(message, Printed):
            output.append(message)

    environment = with_xla_flags(environment, task.xla_flags)
    runtime.join_peers(host, environment, task.coordinator, task.hosts, rank)
    forward_output(send, rank)
    with contextlib.suppress(OSError):
        os.chdir(task.directory)
    pickle.loads(task.code).install()
    link = Link(send, lambda: None, rank, task.hosts, node=host.address)
    metrics = score(pickle.loads(task.config), task.checkpoint, task.ema, link, jax.devices())
    return Scores(metrics, output)
