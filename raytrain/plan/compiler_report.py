"""Compiles a program's step and reports what XLA made of it: memory, collectives and warnings."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import jax

from raytrain.engine.hlo import find_collectives
from raytrain.errors import ConfigError, RaytrainError
from raytrain.models.attention import without_cudnn
from raytrain.trainer.model.sharding import shard_bytes
from raytrain.trainer.program import Program
from raytrain.trainer.state import PyTree

_SIZE = r"([\d.]+[KMGT]?)B?"
# How a TPU's compiler refuses a program that does not fit, and whether its figures, added up,
# include the state.
_REFUSALS = {
    rf"memory space hbm\. Used {_SIZE} of": True,
    rf"TensorCore Hbm usage: {_SIZE}, SparseCore Hbm usage:? {_SIZE}": True,
    rf"required for HLO temporaries \({_SIZE}\) exceeds available HBM": False,
    rf"Allocation \(size={_SIZE}\) would exceed memory .*space=hbm": False,
}


def compile_step(program: Program, batch: PyTree, notes: list[str]) -> dict[str, Any]:
    """The `compiled` part of a plan, for a global batch of these shapes.

    If the compiler refuses the step for lack of memory, `out_of_memory` has its message, the peak
    is the least that it implies, and the collectives are unknown.
    """
    began = time.monotonic()
    with without_cudnn() as replaced:
        lowered = _lower(program, batch)
    if replaced:
        mask = " cuDNN would add a mask of length x length for the segments." * any(replaced)
        notes.append(
            "'blockwise' attention was compiled in place of 'cudnn', which needs NVIDIA's driver. "
            f"Neither stores the scores of a whole sequence.{mask}"
        )
    with _copy_of_standard_error() as log:
        report = _compile(lowered, shard_bytes(program.spec.leaves), notes)
    seconds = round(time.monotonic() - began, 1)
    return {**report, "rematerializations": rematerializations(log), "seconds": seconds}


def _lower(program: Program, batch: PyTree) -> jax.stages.Lowered:
    try:
        return program.lower_step(batch)
    except RuntimeError as error:
        if not str(error).startswith("Unknown backend"):
            raise
        raise ConfigError(
            "The step calls back into Python, as jax.debug.print and jax.pure_callback do. JAX "
            "compiles that only on the real devices: take the call out, or plan without --compile."
        ) from error


def _compile(lowered: jax.stages.Lowered, state_bytes: int, notes: list[str]) -> dict[str, Any]:
    try:
        compiled = lowered.compile()
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "deviceless cuDNN" in str(error):
            raise ConfigError(
                "The step calls cuDNN itself, which compiles only where NVIDIA's driver is. Use "
                "rt.attention, for which --compile has a stand-in, or plan without --compile."
            ) from error
        if (needed := refused_bytes(str(error), state_bytes)) is None:
            raise RaytrainError(f"XLA could not compile the step: {error}") from error
        return {
            "peak_bytes": needed,
            "allocated_bytes": None,
            "largest_collective_bytes": None,
            "collective_bytes": None,
            "collectives": [],
            "flops": None,
            "out_of_memory": " ".join(str(error).partition("\n\n")[0].split()),
        }
    memory: Any = compiled.memory_analysis()
    costs: Any = compiled.cost_analysis() or {}
    new_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    collectives = find_collectives(compiled.as_text() or "")
    if not collectives.exact:
        notes.append("Some collectives are in a loop of unknown length, which counts as one trip.")
    costliest_first = sorted(collectives.counts.items(), key=lambda item: -item[0].bytes * item[1])
    return {
        "peak_bytes": memory.peak_memory_in_bytes,
        "allocated_bytes": memory.argument_size_in_bytes + new_outputs + memory.temp_size_in_bytes,
        "largest_collective_bytes": collectives.largest_bytes,
        "collective_bytes": collectives.total_bytes,
        "collectives": [{**result._asdict(), "count": count} for result, count in costliest_first],
        "flops": costs.get("flops"),
        "out_of_memory": None,
    }


def refused_bytes(message: str, state_bytes: int) -> int | None:
    """The memory that a refused program needs, or None if the error is about something else."""
    for pattern, includes_state in _REFUSALS.items():
        if found := re.search(pattern, message):
            return sum(map(_bytes, found.groups())) + (0 if includes_state else state_bytes)
    return None


def _bytes(size: str) -> int:
    return round(float(size.rstrip("KMGT")) * 1024 ** ("KMGT".find(size[-1]) + 1))


def rematerializations(log: list[str]) -> list[str]:
    """XLA's warnings that it gathers a whole array on every device, only to split it again."""
    found = (re.search(r"Involuntary full rematerialization.*", line) for line in log)
    return [warning[0] for warning in found if warning]


@contextlib.contextmanager
def _copy_of_standard_error() -> Iterator[list[str]]:
    """Yields a list that holds, after the block, the lines that C++ or Python wrote during it.

    Another process does the copying, so that a compiler that aborts still has its output shown.
    """
    lines: list[str] = []
    with tempfile.NamedTemporaryFile("r", errors="replace") as copy:
        sys.stderr.flush()
        original = os.dup(2)
        with subprocess.Popen(["tee", copy.name], stdin=subprocess.PIPE, stdout=original) as tee:
            assert tee.stdin
            os.dup2(tee.stdin.fileno(), 2)
            try:
                yield lines
            finally:
                os.dup2(original, 2)
                os.close(original)
        lines.extend(copy)
