"""A plan as text for a terminal."""

import collections
import re
from collections.abc import Mapping, Sequence
from typing import Any

_ADVICE = (
    "Try more devices on the fsdp axis, trainer.grad_accum_iter, rematerialisation or "
    "trainer.compute_dtype=bfloat16."
)


def describe_plan(plan: Mapping[str, Any]) -> str:
    """The tensors first, so that the verdict is the last thing on the screen."""
    mesh = " x ".join(f"{axis}={size}" for axis, size in plan["mesh"].items())
    memory = [
        [name.replace("_", " "), _size(value), "estimate" if name in plan["estimates"] else "exact"]
        for name, value in plan["bytes_per_device"].items()
    ]
    lines = [
        table([["tensor", "shape", "type", "sharding", "on a device"], *_tensor_rows(plan)]),
        "",
        f"Parameters: {plan['parameters']:,}, of which {plan['trainable_parameters']:,} train",
        f"Mesh: {mesh}, on {plan['devices']} device(s) of {plan['hosts']} host(s)",
        f"Large tensors left replicated: {_replicated(plan)}",
        "",
        table([["memory", "on a device", ""], *memory]),
        "",
        f"Snapshots take {_size(plan['snapshot_bytes_per_host'])} of each host's memory, "
        f"and need {_size(plan['free_bytes_needed_per_host'])} to be free. "
        f"A checkpoint is {_size(plan['checkpoint_bytes'])}.",
    ]
    if plan["fits"] is not None:
        room = f"the {_size(plan['usable_bytes_per_device'])} that JAX has on {plan['accelerator']}"
        verdict = f"it fits in {room}." if plan["fits"] else f"it does not fit in {room}. {_ADVICE}"
        lines.append(f"By this estimate, {verdict}")
    return "\n".join([*lines, *plan["notes"]])


def table(rows: Sequence[Sequence[str]]) -> str:
    """Rows of cells, in aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _without_numbers(path: str) -> str:
    return re.sub(r"(?<=/)\d+(?=/)", "*", path)


def _tensor_rows(plan: Mapping[str, Any]) -> list[list[str]]:
    """One row for tensors that differ only in the number of their layer."""
    alike = collections.defaultdict(list)
    for tensor in plan["tensors"]:
        axes = ["+".join(names) or "-" for names in tensor["sharding"]]
        cells = (
            " x ".join(map(str, tensor["shape"])) or "scalar",
            tensor["dtype"],
            ", ".join(axes) if any(tensor["sharding"]) else "replicated",
            _size(tensor["bytes_per_device"]),
        )
        alike[_without_numbers(tensor["path"]), cells].append(tensor["path"])
    return [
        [names[0] if len(names) == 1 else f"{pattern} ({len(names)})", *cells]
        for (pattern, cells), names in alike.items()
    ]


def _replicated(plan: Mapping[str, Any]) -> str:
    names = dict.fromkeys(map(_without_numbers, plan["large_replicated"]))
    if not names:
        return "none"
    return f"{', '.join(names)}. Shard them with model_parallel.fsdp or model_parallel.rules."


def _size(count: int | None) -> str:
    if count is None:
        return "unknown"
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale / 10:
            return f"{count / scale:.2f} {unit}"
    return f"{count} B"
