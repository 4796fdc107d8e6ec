"""What a run needs of each node, and which nodes have it. Pure functions, without Ray."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from raytrain import accelerators
from raytrain.accelerators import TpuSlice
from raytrain.cluster.local_cluster import PRIVATE_LABEL
from raytrain.config.cluster import ClusterConfig, requested_accelerator
from raytrain.errors import ConfigError

SLICE_NAME = "ray.io/tpu-slice-name"
WORKER_ID = "ray.io/tpu-worker-id"
POD_TYPE = "ray.io/tpu-pod-type"
TOPOLOGY = "ray.io/tpu-topology"
_TYPE = "accelerator_type:"
_HEAD = "node:__internal_head__"
_LABEL_AMOUNT = 0.001
"""The amount to ask of a resource that is only a label, as Ray itself does."""
_OWN_FIELDS = {"CPU": "cpus_per_host", "GPU": "devices_per_host", "TPU": "devices_per_host"}


@dataclass(frozen=True)
class Node:
    """A Ray node, as `ray.nodes()` reports it."""

    id: str
    address: str
    resources: Mapping[str, float]
    labels: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> "Node":
        return cls(row["NodeID"], row["NodeManagerAddress"], row["Resources"], row["Labels"])

    @property
    def accelerator_type(self) -> str | None:
        types = (name.removeprefix(_TYPE) for name in self.resources if name.startswith(_TYPE))
        return min(types, default=None)

    @property
    def tpu_slice(self) -> TpuSlice | None:
        """The shape of the slice that the node is a host of, if its labels tell."""
        version, _, _ = self.labels.get(POD_TYPE, "").partition("-")
        try:
            return accelerators.tpu_slice(version, self.labels[TOPOLOGY])
        except (KeyError, ConfigError):
            return None


Place = tuple[Node, ...]
"""Where one unit (a host, or a TPU slice) can go: a node, or a slice's nodes in worker order."""


@dataclass(frozen=True)
class Need:
    """The resources that each host needs of its node, and how hosts are grouped into units."""

    accelerator: str
    devices: int | None
    bundle: Mapping[str, float]
    tpu_slice: TpuSlice | None = None
    """Set where a unit is a slice of several hosts."""

    @property
    def unit_size(self) -> int:
        return self.tpu_slice.hosts if self.tpu_slice else 1

    def __str__(self) -> str:
        each = _amounts(self.bundle)
        if shape := self.tpu_slice:
            return f"{each} each, in {shape.version} {shape.topology} slices of {shape.hosts}"
        return f"{each} each"


def is_private(nodes: Iterable[Node]) -> bool:
    """Whether raytrain has started their cluster on this machine, so that it gets no more."""
    return any(PRIVATE_LABEL in node.labels for node in nodes)


def room(resources: Mapping[str, float], bundle: Mapping[str, float]) -> int:
    """How many such bundles fit."""
    return min(math.floor(resources.get(name, 0) / each + 1e-6) for name, each in bundle.items())


def resolve(cluster: ClusterConfig, nodes: Sequence[Node]) -> Need:
    """Fill in what the config leaves to the cluster, as far as these nodes tell."""
    for name in cluster.resources.keys() & _OWN_FIELDS.keys():
        raise ConfigError(f"cluster.resources cannot hold {name}; set cluster.{_OWN_FIELDS[name]}.")
    bundle = {"CPU": cluster.cpus_per_host} if cluster.cpus_per_host else {}
    bundle |= cluster.resources
    if cluster.accelerator_type:
        bundle[_TYPE + accelerators.ray_accelerator_type(cluster.accelerator_type)] = _LABEL_AMOUNT
    marks = {name: amount for name, amount in bundle.items() if name != "CPU"}
    nodes = [node for node in nodes if not marks or room(node.resources, marks)]
    kind = requested_accelerator(cluster)
    if kind == "auto":
        present = (k for k in ("tpu", "gpu") if any(k.upper() in n.resources for n in nodes))
        kind = next(present, "cpu")
    if kind == "cpu":
        return Need("cpu", cluster.devices_per_host or 1, bundle or {"memory": 1})
    nodes = _nodes_of_best_model(cluster, kind.upper(), nodes, bundle)
    found = int(nodes[0].resources[kind.upper()]) if nodes else None
    if kind == "gpu":
        count = cluster.devices_per_host or found or 1
        return Need("gpu", count, {**bundle, "GPU": count})
    return _tpu_need(cluster, nodes, bundle, found)


def _nodes_of_best_model(
    cluster: ClusterConfig, resource: str, nodes: Sequence[Node], bundle: dict[str, float]
) -> list[Node]:
    """The nodes of the accelerator model that fits the job best. Adds that model to `bundle`."""
    kinds = defaultdict(list)
    for node in nodes:
        if count := node.resources.get(resource):
            kinds[node.accelerator_type or "", count, node.labels.get(TOPOLOGY, "")].append(node)

    def merit(kind: tuple[str, float, str]) -> tuple[float, ...]:
        each = cluster.devices_per_host or kind[1]
        hosts = min(len(kinds[kind]) * (kind[1] // each), cluster.hosts)
        shape = kinds[kind][0].tpu_slice
        whole = shape is None or cluster.hosts % shape.hosts == 0
        return whole, hosts >= (cluster.min_hosts or cluster.hosts), hosts * each

    if not kinds:
        return []
    best = max(sorted(kinds), key=merit)
    if best[0] and len({kind[0] for kind in kinds}) > 1:  # One program cannot span two models.
        bundle[_TYPE + best[0]] = _LABEL_AMOUNT
    return kinds[best]


def _tpu_need(
    cluster: ClusterConfig, nodes: Sequence[Node], bundle: dict[str, float], found: int | None
) -> Need:
    shape = cluster.tpu_slice or (nodes[0].tpu_slice if nodes else None)
    if shape and shape.hosts > 1:
        takes_all_devices = cluster.devices_per_host in (None, shape.devices_per_host)
        if cluster.hosts % shape.hosts or not takes_all_devices:
            raise ConfigError(
                f"The cluster's TPUs come in slices of {shape.hosts} hosts with "
                f"{shape.devices_per_host} devices each, which cannot be split. Set "
                f"cluster.accelerator_type={shape.version} and cluster.topology={shape.topology} "
                "in place of cluster.hosts, or cluster.accelerator=cpu."
            )
        # The labels say which slice it is, and an autoscaler may not know the type's resource.
        bundle = {name: amount for name, amount in bundle.items() if not name.startswith(_TYPE)}
        return Need("tpu", shape.devices_per_host, {**bundle, "TPU": shape.chips_per_host}, shape)
    version = shape.version if shape else cluster.accelerator_type
    per_chip = accelerators.devices_per_chip(accelerators.tpu_version(version)) if version else 1
    if cluster.tpu_slice:
        chips = cluster.tpu_slice.chips_per_host
    else:
        chips = math.ceil((cluster.devices_per_host or 0) / per_chip) or found or 1
    if chips not in (1, 2, 4, 8):
        choices = ", ".join(str(count * per_chip) for count in (1, 2, 4, 8))
        raise ConfigError(f"On TPUs, cluster.devices_per_host must be one of: {choices}.")
    return Need("tpu", chips * per_chip if version else None, {**bundle, "TPU": chips})


def wider_slices(need: Need, nodes: Iterable[Node]) -> set[str]:
    """Nodes that a unit of one TPU host must avoid: their chips work only with their peers'."""
    if need.accelerator != "tpu" or need.tpu_slice:
        return set()
    return {node.id for node in nodes if (shape := node.tpu_slice) and shape.hosts > 1}


def places(need: Need, nodes: Iterable[Node]) -> list[Place]:
    """The nodes, or whole slices, that could hold a unit if nothing else used them."""
    nodes = [node for node in nodes if room(node.resources, need.bundle)]
    if (shape := need.tpu_slice) is None:
        avoid = wider_slices(need, nodes)
        return [(node,) for node in nodes if node.id not in avoid]
    slices: dict[str, dict[str, Node]] = defaultdict(dict)
    for node in nodes:
        labels = node.labels
        alike = labels.get(TOPOLOGY, shape.topology) == shape.topology
        if alike and labels.get(POD_TYPE) == shape.pod_type and SLICE_NAME in labels:
            slices[labels[SLICE_NAME]][labels.get(WORKER_ID, "")] = node
    workers = [str(index) for index in range(shape.hosts)]
    return [
        tuple(members[worker] for worker in workers)
        for _, members in sorted(slices.items())
        if all(worker in members for worker in workers)
    ]


def capacity(need: Need, nodes: Iterable[Node]) -> int:
    """The hosts that these nodes could hold if nothing else used them."""
    found = places(need, nodes)
    if need.tpu_slice:
        return len(found) * need.unit_size
    return sum(room(node.resources, need.bundle) for (node,) in found)


def choose(
    need: Need,
    candidates: Sequence[Place],
    free: Mapping[str, Mapping[str, float]],
    count: int,
    *,
    held: Mapping[str, int],
    suspect: Collection[str] = (),
) -> list[Place]:
    """Up to `count` places with free room, spread over as many nodes as possible.

    `held` counts the run's hosts on each node. A `suspect` node has lost one, and may be dead.
    """

    def room_on(node: Node) -> int:
        unheld = room(node.resources, need.bundle) - held.get(node.id, 0)
        return min(room(free.get(node.id, {}), need.bundle), unheld)

    queue = []
    for number, place in enumerate(candidates):
        if (slots := min(map(room_on, place))) > 0:
            hosts, is_head = held.get(place[0].id, 0), _HEAD in place[0].resources
            is_suspect = any(node.id in suspect for node in place)
            queue.append((hosts, is_suspect, is_head, number, 1 if need.tpu_slice else slots))
    heapq.heapify(queue)
    chosen: list[Place] = []
    while queue and len(chosen) < count:
        hosts, is_suspect, is_head, number, slots = heapq.heappop(queue)
        chosen.append(candidates[number])
        if slots > 1:
            heapq.heappush(queue, (hosts + 1, is_suspect, is_head, number, slots - 1))
    return chosen


def stranded(usable: Sequence[Node], lost: Sequence[Node]) -> set[str]:
    """Usable nodes whose slice has lost a host that nothing has replaced.

    KubeRay gives a new slice the name of the one it replaces. Counting the nodes that have had
    each slice name and worker id tells the two apart, so a new node can wait for its peers.
    """

    def seat(node: Node) -> tuple[str | None, str | None]:
        return node.labels.get(SLICE_NAME), node.labels.get(WORKER_ID)

    occupants = Counter(map(seat, [*usable, *lost]))
    generation_lost: Counter[str | None] = Counter()
    for name, worker in set(map(seat, lost)) - set(map(seat, usable)):
        if name:
            generation_lost[name] = max(generation_lost[name], occupants[name, worker])
    return {node.id for node in usable if occupants[seat(node)] <= generation_lost[seat(node)[0]]}


def other_slices(need: Need, nodes: Iterable[Node]) -> set[str]:
    """TPU nodes of another shape than the slice that is needed."""
    return {node.id for node in nodes if node.tpu_slice not in (None, need.tpu_slice)}


def partly_used(
    need: Need, candidates: Iterable[Place], free: Mapping[str, Mapping[str, float]]
) -> set[str]:
    """The nodes of slices on which some hosts are free, and some are not."""
    return {
        node.id
        for place in candidates
        if len({room(free.get(each.id, {}), need.bundle) > 0 for each in place}) > 1
        for node in place
    }


def describe(need: Need, nodes: Iterable[Node]) -> str:
    """What the cluster has, in the terms of what is needed."""
    kinds: Counter[str] = Counter()
    for node in nodes:
        shown = {
            name: amount
            for name, amount in node.resources.items()
            if name in ("CPU", "GPU", "TPU") or name in need.bundle or name.startswith(_TYPE)
        }
        text = _amounts(shown) or "no CPU"
        if TOPOLOGY in node.labels:
            text += f", topology {node.labels[TOPOLOGY]}"
        kinds[text] += 1
    return "; ".join(
        f"{count} node{'s' * (count > 1)} with {text}" for text, count in sorted(kinds.items())
    )


def _amounts(resources: Mapping[str, float]) -> str:
    return ", ".join(
        f"type {name.removeprefix(_TYPE)}" if name.startswith(_TYPE) else f"{amount:g} {name}"
        for name, amount in sorted(resources.items())
    )
