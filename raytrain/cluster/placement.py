"""Keeps a run supplied with hosts, on a cluster whose nodes come and go."""

import itertools
import math
import secrets
import time
from collections import Counter
from typing import Any

import ray
from loguru import logger
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raytrain import ray_internals
from raytrain.cluster import needs, reservations
from raytrain.cluster.needs import SLICE_NAME, Node, Place
from raytrain.cluster.reservations import Reservation
from raytrain.config.cluster import ClusterConfig, requested_accelerator
from raytrain.errors import ConfigError
from raytrain.protocol.hosts import Host, Supply

POLL_SECONDS = 0.2
"""Seconds between polls of Ray's nodes. Longer if polling would take over a tenth of the time."""
IDLE_POLL_SECONDS = 1.0
"""Seconds between polls while the run has all its hosts. A keeper's death shows sooner."""
REVIEW_SECONDS = 1.0
"""Seconds between the slower checks, of the autoscaler and other runs, while hosts are missing."""
RACE_SECONDS = 3.0
"""Seconds after which a node that looked free, and was not granted, counts as taken."""
DOUBT_SECONDS = 0.3
"""Seconds that a node which lost a host gets to grant another, before it is presumed dead."""
JOIN_SECONDS = 5.0
"""Seconds to wait for more nodes to join a fixed cluster, before refusing it as too small."""
YIELD_SECONDS = 2.0
"""Seconds that a run which gave its hosts to an older one waits before it asks again."""
HOLD_SECONDS = 60.0
"""Seconds that a started run keeps too few hosts, for their snapshots, before it gives them up."""


class Pool:
    """Reserves a run's hosts and spares from Ray, and replaces lost ones. Not thread-safe.

    A *unit* is what is reserved and lost as one: a host, or a TPU slice. *Open demand* is a
    reservation that names no nodes, which makes an autoscaler start some.
    """

    def __init__(self, cluster: ClusterConfig, *, spare_hosts: int = 0) -> None:
        self._cluster = cluster
        self.wanted = cluster.hosts
        """Hosts to train on, spares not counted."""
        self._spare_hosts = spare_hosts
        self._run = f"{time.time_ns():020d}-{secrets.token_hex(2)}"
        self._serial = itertools.count()
        self._units: list[Reservation] = []  # Granted and located, oldest first.
        self._pending: list[Reservation] = []
        self._withdrawn: list[Reservation] = []  # Unwanted, but not yet safe to remove.
        self._by_host: dict[str, Reservation] = {}
        self._excluded: set[str] = set()  # Nodes that the run has given up for good.
        self._suspect: set[str] = set()  # Nodes that have lost a host, and may be dead.
        self._started = False  # Whether there have ever been enough hosts.
        self._nodes: dict[str, Node] = {}
        self._dead: list[Node] = []
        self._draining: dict[str, float] = {}
        self._next_look = self._next_review = self._paused_until = 0.0
        self._last_join = self._last_enough = time.monotonic()
        self._outlook = ""  # A sentence on whether more hosts can come.
        self._is_exhausted = False
        self._supply = Supply()
        self._read_nodes()
        self._need = needs.resolve(cluster, self._usable())

    @property
    def unit_size(self) -> int:
        """Hosts that come and go together. Final once a host is ready."""
        return self._need.unit_size

    @property
    def is_private(self) -> bool:
        """Whether raytrain has started the cluster on this machine, so it has no other node."""
        return needs.is_private(self._nodes.values())

    @property
    def least(self) -> int:
        """The fewest hosts to train on."""
        return self._in_units(self._cluster.min_hosts or self.wanted) * self.unit_size

    def _in_units(self, hosts: int) -> int:
        return math.ceil(hosts / self.unit_size)

    def poll(self) -> Supply:
        """What the run holds now. No host is ready until there have been enough to start."""
        began = time.monotonic()
        self._remove_withdrawn()
        granted = reservations.newly_granted(self._pending)
        if not granted and began < self._next_look:
            return self._supply
        for request in granted:
            request.locate()
        self._read_nodes()
        if not self._started:
            self._reconsider_need()
        self._resolve_pending()
        self._request_missing()
        have = len(self._healthy()) * self.unit_size
        if have >= self.least:
            self._last_enough = began
        if have < self.wanted and began >= self._next_review:
            self._review(have)
        if have >= self.least and not self._started:
            # Hosts that are a moment away are worth more than starting without them.
            self._started = have >= self.wanted or not any(r.place for r in self._pending)
        self._update_supply()
        now = time.monotonic()
        period = POLL_SECONDS if self._pending or have < self.wanted else IDLE_POLL_SECONDS
        self._next_look = now + min(max(period, 10 * (now - began)), 2.0)
        return self._supply

    def drop(self, host_id: str, exclude_node: bool = False) -> None:
        """Give back the host's unit, which ends its keepers, and ask for another."""
        if (unit := self._by_host.get(host_id)) is None:
            return
        node_id = next(host.node_id for host in unit.hosts if host.id == host_id)
        (self._excluded if exclude_node else self._suspect).add(node_id)
        if unit in self._units:
            self._release(unit)
        self._next_look = 0

    def keeper_options(self, host: Host) -> dict[str, Any]:
        """Options for the actor that holds the host's resources."""
        unit = self._by_host[host.id]
        bundle = dict(unit.bundles[host.index])
        return {
            "num_cpus": bundle.pop("CPU", 0),
            "num_gpus": bundle.pop("GPU", 0),
            "memory": bundle.pop("memory", None),
            "resources": bundle,
            "scheduling_strategy": PlacementGroupSchedulingStrategy(unit.group, host.index),
        }

    def close(self) -> None:
        self._release_all()
        while self._remove_withdrawn():
            time.sleep(0.02)

    def _read_nodes(self) -> None:
        known = self._nodes
        self._nodes, self._dead = {}, []
        for row in ray.nodes():
            node = known.get(row["NodeID"]) or Node.from_row(row)
            if row["Alive"]:
                self._nodes[node.id] = node
            else:
                self._dead.append(node)
        if self._nodes.keys() - known.keys():
            self._last_join = time.monotonic()
        self._draining = ray_internals.draining_nodes()

    def _usable(self) -> list[Node]:
        unusable = self._draining.keys() | self._excluded
        return [node for _, node in sorted(self._nodes.items()) if node.id not in unusable]

    def _healthy(self) -> list[Reservation]:
        return [unit for unit in self._units if self._draining.keys().isdisjoint(unit.node_ids)]

    def _reconsider_need(self) -> None:
        """Resolve the need again, since new nodes may change what `auto` and "all devices" mean."""
        need = needs.resolve(self._cluster, self._usable())
        if need != self._need:
            self._release_all()
            self._need = need

    def _avoids(self, usable: list[Node]) -> frozenset[str]:
        """Nodes that open demand must avoid, or the autoscaler would take them to satisfy it."""
        excluded = self._excluded & self._nodes.keys()
        if not self._need.tpu_slice:
            return frozenset(excluded | needs.wider_slices(self._need, usable))
        leaving = [self._nodes[i] for i in excluded | self._draining.keys() if i in self._nodes]
        claimed = {node.id for request in self._pending for node in request.place or ()}
        stranded = needs.stranded(usable, [*self._dead, *leaving])
        return frozenset(excluded | claimed | stranded | needs.other_slices(self._need, usable))

    def _resolve_pending(self) -> None:
        """Release lost units and reservations that cannot succeed. Turn granted ones into hosts."""
        for unit in list(self._units):
            if not all(node_id in self._nodes for node_id in unit.node_ids):
                self._release(unit)
        if not self._pending:
            return
        usable = self._usable()
        usable_ids, avoids = {node.id for node in usable}, self._avoids(usable)
        patience = RACE_SECONDS + 0.05 * len(self._pending)  # Ray places groups one at a time.
        for request in list(self._pending):
            tied = request.node_ids or [node.id for node in request.place or ()]
            overdue = request.place and time.monotonic() - request.made > patience
            if not usable_ids.issuperset(tied):
                self._release(request)
            elif request.node_ids and (request.place or not self._need.tpu_slice):
                self._admit(request)
            elif overdue or (not request.place and self._is_outdated(request, avoids)):
                self._release(request)

    def _is_outdated(self, request: Reservation, avoids: frozenset[str]) -> bool:
        """Whether open demand was granted, or could be granted, on a node to avoid."""
        if request.node_ids:
            return not avoids.isdisjoint(request.node_ids)
        return not avoids <= request.avoids

    def _admit(self, request: Reservation) -> None:
        """Turn a granted reservation into a unit of hosts."""
        self._pending.remove(request)
        need, first = self._need, self._nodes[request.node_ids[0]]
        if needs.wider_slices(need, [first]):  # Such a node joined after the request was made.
            request.try_release()
            return
        unit = f"{first.labels.get(SLICE_NAME) if need.tpu_slice else 'host'}-{next(self._serial)}"
        request.hosts = tuple(
            Host(
                id=f"{unit}.{index}" if need.tpu_slice else unit,
                node_id=node_id,
                address=self._nodes[node_id].address,
                unit=unit,
                index=index,
                accelerator=need.accelerator,
                devices=need.devices,
            )
            for index, node_id in enumerate(request.node_ids)
        )
        self._units.append(request)
        self._by_host |= dict.fromkeys((host.id for host in request.hosts), request)

    def _request_missing(self) -> None:
        """Reserve free nodes by name, to spread over them, and leave the rest as open demand."""
        need = self._need
        # Open demand for a slice never becomes hosts: it gives way when a whole slice is free.
        placeholders = [r for r in self._pending if need.tpu_slice and not r.place]
        open_units = self._unasked() + len(placeholders)
        if open_units <= 0 or time.monotonic() < self._paused_until:
            return
        usable, free = self._usable(), self._free(placeholders)
        places = needs.places(need, usable)
        held = Counter(node_id for unit in self._units for node_id in unit.node_ids)
        held.update(node.id for request in self._pending for node in request.place or ())
        chosen = needs.choose(need, places, free, open_units, held=held, suspect=self._suspect)
        if chosen:
            self._make_way(placeholders, chosen)
        chosen = chosen[: max(self._unasked(), 0)]
        self._pending += [reservations.reserve(self._name(), need, place) for place in chosen]
        if (missing := self._unasked()) > 0:
            avoids = self._avoids(usable) | needs.partly_used(need, places, free)
            by_pod = bool(need.tpu_slice) and ray_internals.autoscaler_counts_pods()
            for _ in range(missing):
                self._pending.append(reservations.demand(self._name(), need, avoids, by_pod=by_pod))

    def _unasked(self) -> int:
        """Units that the run lacks and has not asked for.

        Withdrawn demand for a slice counts until it is gone: an autoscaler that saw it beside its
        successor would start a slice too many.
        """
        target = self._in_units(self.wanted) + self._in_units(self._spare_hosts)
        lingering = sum(not r.place for r in self._withdrawn) if self._need.tpu_slice else 0
        return target - len(self._healthy()) - len(self._pending) - lingering

    def _free(self, placeholders: list[Reservation]) -> dict[str, dict[str, float]]:
        """What each node has free, or would have without these reservations."""
        free = ray_internals.free_resources()
        for placeholder in placeholders:
            for node_id, bundle in zip(placeholder.node_ids, placeholder.bundles, strict=False):
                amounts = free.setdefault(node_id, {})
                for name, amount in bundle.items():
                    amounts[name] = amounts.get(name, 0) + amount
        return free

    def _make_way(self, placeholders: list[Reservation], chosen: list[Place]) -> None:
        """Withdraw the placeholders that occupy the chosen slices, and at least one for each."""
        ids = {node.id for place in chosen for node in place}
        in_the_way = [r for r in placeholders if not ids.isdisjoint(r.node_ids)]
        others = sorted(set(placeholders) - set(in_the_way), key=lambda r: bool(r.node_ids))
        surplus = len(chosen) - len(in_the_way) - self._unasked()
        for placeholder in in_the_way + others[: max(surplus, 0)]:
            self._release(placeholder)

    def _name(self) -> str:
        return reservations.group_name(self._run, self._in_units(self.least), next(self._serial))

    def _review(self, have: int) -> None:
        """While hosts are missing, find out whether more can come, and yield to an older run."""
        now = time.monotonic()
        fits = needs.capacity(self._need, self._usable())
        if not self._started and fits >= self.wanted and all(r.place for r in self._pending):
            return  # The hosts are about to come, and calls to Ray would delay the first step.
        self._next_review = now + REVIEW_SECONDS + len(self._nodes) / 100
        private = self.is_private
        grows = False if private else ray_internals.has_autoscaler()
        settled = private or (not self._started and now - self._last_join > JOIN_SECONDS)
        self._is_exhausted = fits < self.least and grows is False
        if self._is_exhausted and settled:
            raise ConfigError(self._refusal(fits, private))
        if fits >= self.wanted:
            self._outlook = "The rest are in use."
        elif not grows:
            self._outlook = "No autoscaler was found, so nodes have to be added by hand."
        elif ray_internals.autoscaler_has_given_up([r.group.id.hex() for r in self._pending]):
            self._outlook = "The autoscaler has no such node type, or is at its limit."
        else:
            self._outlook = "The autoscaler has been asked for more."
        patient = self._started and now - self._last_enough < HOLD_SECONDS
        if 0 < have < self.least and not patient:
            held = [self._nodes[unit.node_ids[0]] for unit in self._units]
            if reservations.blocks_an_older_run(self._run, held):
                logger.info("Giving {} hosts to an older run that also has too few.", have)
                self._release_all()
                self._paused_until = now + YIELD_SECONDS

    def _refusal(self, fits: int, private: bool) -> str:
        """The error message for a cluster that has room for only `fits` hosts, and cannot grow."""
        need = self._need
        if fits:
            fix = f"Set cluster.{'min_hosts' if self._cluster.min_hosts else 'hosts'}={fits}"
            if need.tpu_slice:
                fix = f"Set cluster.slices={fits // need.unit_size}"
            elif need.accelerator != "cpu" and (need.devices or 2) > 1:
                fix += ", or share a node with a smaller cluster.devices_per_host"
        else:
            fix = "Change the `cluster` section to match"
        if need.accelerator != "cpu" and requested_accelerator(self._cluster) == "auto":
            fix += ", or set cluster.accelerator=cpu"
        where = "This machine" if private else "The cluster has no autoscaler, and"
        return (
            f"The run needs {self.least} host(s) with {need}. {where} has room for {fits}: "
            f"{needs.describe(need, self._usable())}. {fix}."
        )

    def _update_supply(self) -> None:
        have = len(self._healthy()) * self.unit_size
        waiting = None
        if have < self.wanted and not all(map(self._is_imminent, self._pending)):
            least = f" (at least {self.least})" if self.least < self.wanted else ""
            waiting = (
                f"Waiting for hosts: {have} of {self.wanted}{least}, with {self._need}. "
                f"The cluster has {needs.describe(self._need, self._usable())}. {self._outlook}"
            ).strip()
        units = self._units if self._started else []
        draining: dict[str, float] = {}
        for unit in units:
            if notices := [self._draining[n] for n in unit.node_ids if n in self._draining]:
                deadline = min(filter(None, notices), default=0)
                draining |= dict.fromkeys((host.id for host in unit.hosts), deadline)
        ready = tuple(host for unit in units for host in unit.hosts)
        self._supply = Supply(ready, draining, waiting, self._is_exhausted and have < self.least)

    def _is_imminent(self, request: Reservation) -> bool:
        """Whether a grant is expected soon. A suspect node that is slow to grant is likely dead."""
        if not request.place:
            return False
        doubtful = any(node.id in self._suspect for node in request.place)
        return not doubtful or time.monotonic() - request.made < DOUBT_SECONDS

    def _release(self, reservation: Reservation) -> None:
        (self._units if reservation.hosts else self._pending).remove(reservation)
        if not reservation.try_release():
            self._withdrawn.append(reservation)

    def _remove_withdrawn(self) -> int:
        """Remove the withdrawn reservations that can be, and return how many are left."""
        self._withdrawn = [each for each in self._withdrawn if not each.try_release()]
        return len(self._withdrawn)

    def _release_all(self) -> None:
        for reservation in [*self._pending, *self._units]:
            self._release(reservation)
