"""Runs functions on a job's hosts, within a deadline, for `raytrain doctor` and `eval`."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytrain.cluster.placement import Pool
from raytrain.config.cluster import ClusterConfig
from raytrain.errors import ConfigError, RaytrainError
from raytrain.protocol.hosts import Host

PEER_SECONDS = 5.0
"""Seconds that the other hosts of a collective get to answer, once one has failed."""
LOST_PEER_SECONDS = 120.0
"""The same, once one has reported that it lost a peer."""


@dataclass(frozen=True)
class FailedCheck:
    """A check that raised, crashed or hung. It is returned in place of the result."""

    cause: str
    kind: str = "error"
    """The kind of incident that it would be in a run, or `hang`."""
    error_class: type[BaseException] = Exception
    detail: str = ""
    """Its traceback."""

    @classmethod
    def of(cls, error: BaseException) -> "FailedCheck":
        name = "" if isinstance(error, RaytrainError) else f"{type(error).__name__}: "
        return cls(f"{name}{error}", error_class=type(error))


def classified(check: Callable[..., Any]) -> Callable[..., Any]:
    """Make a check return a `FailedCheck` whose kind tells its own fault from a lost peer."""

    @functools.wraps(check)
    def guarded(*arguments: Any) -> Any:
        try:
            return check(*arguments)
        except Exception as error:
            from raytrain.engine.failures import describe_failure

            failure = describe_failure(error)
            # The class of a runtime's error may not survive pickling.
            error_class = type(error) if isinstance(error, RaytrainError) else Exception
            return FailedCheck(failure.cause, failure.kind, error_class, failure.detail)

    return guarded


def _inspector_class() -> Any:
    """The Ray actor. A local class is pickled by value, so a host needs no raytrain for it."""

    class Inspector:
        def run(self, pickled: bytes) -> Any:
            import pickle

            function, arguments = pickle.loads(pickled)
            return function(*arguments)

    return ray.remote(Inspector)


class Inspectors:
    """A group of Ray actors, one on each host, that run the functions sent to them."""

    def __init__(self, actors: Mapping[Host, Any]) -> None:
        self._actors = dict(actors)

    def call(
        self,
        function: Callable[..., Any],
        arguments: Mapping[Host, Sequence[Any]],
        seconds: float,
        groups: Sequence[Sequence[Host]] = (),
    ) -> dict[Host, Any]:
        """Each named host's result, or `FailedCheck`.

        The hosts of one of `groups` wait for each other. So once one has failed, the others get
        only a moment more, and are left out if they hang or merely report a lost peer.
        """
        pending = {
            self._actors[host].run.remote(ray.cloudpickle.dumps((function, each))): host
            for host, each in arguments.items()
        }
        peers = {host: group for group in groups for host in group}
        deadlines = dict.fromkeys(arguments, time.monotonic() + seconds)
        hang = FailedCheck(f"The check did not finish within {seconds:g} s.", "hang")
        results: dict[Host, Any] = dict.fromkeys(arguments, hang)
        blameless: set[Host] = set()
        while pending:
            left = max(deadlines[host] for host in pending.values()) - time.monotonic()
            if left <= 0:
                break
            for done in ray.wait(list(pending), timeout=min(left, 60))[0]:
                host = pending.pop(done)
                results[host] = _result(done)
                if isinstance(results[host], FailedCheck) and not _is_secondary(results[host]):
                    for peer in set(peers.get(host, ())) & deadlines.keys() - blameless:
                        deadlines[peer] = min(deadlines[peer], time.monotonic() + PEER_SECONDS)
                        blameless.add(peer)
                elif isinstance(results[host], FailedCheck):  # The peer that it lost may be frozen.
                    for peer in set(peers.get(host, ())) & deadlines.keys():
                        deadlines[peer] = min(deadlines[peer], time.monotonic() + LOST_PEER_SECONDS)
        return {
            h: each for h, each in results.items() if not (h in blameless and _is_secondary(each))
        }

    def close(self) -> None:
        for actor in self._actors.values():
            ray.kill(actor)


def _is_secondary(result: Any) -> bool:
    """Whether this failure may just be the effect of another host's."""
    return isinstance(result, FailedCheck) and result.kind in ("hang", "network")


def _result(answer: Any) -> Any:
    try:
        return ray.get(answer)
    except ray.exceptions.RayTaskError as error:
        return FailedCheck.of(error.cause)
    except ray.exceptions.RayActorError:
        return FailedCheck("The process that ran the check died, or its node did.", "crash")
    except ray.exceptions.RayError as error:
        return FailedCheck.of(error)


class Site:
    """The reserved hosts of a job, in rank order. It starts `Inspectors` on them."""

    def __init__(self, pool: Pool, hosts: Sequence[Host]) -> None:
        self.hosts = hosts
        self._pool, self._class = pool, _inspector_class()

    def with_devices(self, hosts: Sequence[Host]) -> contextlib.closing[Inspectors]:
        """Processes that hold the hosts' resources. A host can have one at a time."""
        actors = {h: self._class.options(**self._pool.keeper_options(h)).remote() for h in hosts}
        return contextlib.closing(Inspectors(actors))

    def without_devices(self, hosts: Sequence[Host] = ()) -> contextlib.closing[Inspectors]:
        """Processes that reserve no resources, by default on all hosts. Calls run in parallel."""
        actors = {}
        for host in hosts or self.hosts:
            node = NodeAffinitySchedulingStrategy(host.node_id, soft=False)
            placed = self._class.options(num_cpus=0, max_concurrency=8, scheduling_strategy=node)
            actors[host] = placed.remote()
        return contextlib.closing(Inspectors(actors))


@contextlib.contextmanager
def take_hosts(
    cluster: ClusterConfig, seconds: float, say: Callable[[str], None]
) -> Iterator[Site]:
    """Hold the hosts as a launch would. Raises `ConfigError` if they do not come in time."""
    with contextlib.closing(Pool(cluster)) as pool:
        deadline, said = time.monotonic() + seconds, None
        while not (supply := pool.poll()).ready:
            if supply.waiting and supply.waiting != said:
                say(said := supply.waiting)
            if time.monotonic() > deadline:
                raise ConfigError(f"No hosts came within {seconds:g} s. {said or ''}".strip())
            time.sleep(0.05)
        yield Site(pool, supply.ready)
