"""A run's metrics, through Ray's own exporter, for Prometheus."""

from collections.abc import Mapping
from typing import Any

from ray.util.metrics import Counter, Gauge

from raytrain.records.summary import metric_priority

MAX_NAMES = 200
"""The most metrics to export: each is a time series, which the cluster keeps in memory."""


class RayMetrics:
    """Exports a run's metrics and events as Ray gauges and counters.

    Create it in the driver, once Ray is up. Ray puts `ray_` before each name.
    """

    def __init__(self, run_name: str) -> None:
        def make(kind: Any, name: str, description: str, *tags: str) -> Any:
            metric = kind(f"raytrain_{name}", description, tag_keys=("run", *tags))
            return metric.set_default_tags({"run": run_name})

        self._step = make(Gauge, "step", "Updates completed.")
        self._metric = make(Gauge, "metric", "The latest value of a logged metric.", "metric")
        self._hosts = make(Gauge, "hosts", "Hosts in the current attempt.")
        self._checkpoint = make(Gauge, "checkpoint_step", "The newest checkpoint's step.")
        self._incidents = make(Counter, "incidents", "Faults.", "kind")
        self._warnings = make(Counter, "warnings", "Stragglers, skips and save trouble.", "kind")
        self._names: set[str] = set()
        self._seen: set[Any] = set()

    def metrics(self, step: int, values: Mapping[str, Any]) -> None:
        self._step.set(step)
        for name, value in values.items():
            fits = name in self._names or len(self._names) < MAX_NAMES or not metric_priority(name)
            if fits and name != "step" and isinstance(value, int | float):
                self._names.add(name)
                self._metric.set(float(value), {"metric": name})

    def event(self, kind: str, fields: Mapping[str, Any]) -> None:
        match kind:
            case "progress" | "restored":
                self._step.set(fields["step"])
            case "attempt":
                self._hosts.set(fields["hosts"])
            case "waiting" | "end":
                self._hosts.set(0)
            case "checkpoint":
                self._checkpoint.set(fields["step"])
            case "incident" if fields.get("id") not in self._seen:
                self._seen.add(fields.get("id"))
                self._incidents.inc(1, {"kind": str(fields.get("kind"))})
            case "straggler" | "skipped" | "save_failed" | "checkpoint_damaged":
                self._warnings.inc(1, {"kind": kind})
