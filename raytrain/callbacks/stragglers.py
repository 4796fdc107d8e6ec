"""Measures which rank the others wait for.

Collectives make every rank's step equally long, so only what is a rank's own is compared: its
waits for data, its host hooks or loop, and a small program that its devices run alone.
"""

import functools
import time
import timeit
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from raytrain.callbacks.base import Callback, Context, tell_driver
from raytrain.config.observe import StragglerDetectionConfig
from raytrain.protocol.messages import RankTimings, SlowRanks, Suspect

NOISE_SECONDS = 0.005
"""A difference of less than this per step counts as noise, whatever its share of the step."""
PROBES, CONFIRMING_PROBES = 3, 40
"""How often the device probe runs for a report, and again if it has found a suspect."""

_PHASES = {"dataloading": "data", "callbacks": "callback"}


def typical(samples: Sequence[float]) -> float:
    """The mean without the slowest fifth: a pause or a save is no straggling."""
    kept = sorted(samples)[: max(len(samples) * 4 // 5, 1)]
    return sum(kept) / len(kept)


def find_suspects(
    sections: Mapping[str, Sequence[float]], step_seconds: float, config: StragglerDetectionConfig
) -> list[Suspect]:
    """The ranks that are slow enough to matter, worst first, from each section's times by rank."""
    suspects = []
    for section, seconds in sections.items():
        fastest = max(min(seconds), 1e-6)
        for rank, own in enumerate(seconds):
            ratio, excess = own / fastest, own - fastest
            if section == "device" and ratio > 1:
                # The probe is no part of a step. A slow device stretches what the host leaves.
                host = sum(max(times) for name, times in sections.items() if name != "device")
                excess = (step_seconds - host) * (1 - 1 / ratio)
            matters = excess > max(config.min_share * step_seconds, NOISE_SECONDS)
            if ratio > config.max_diff and matters:
                suspects.append(Suspect(rank, section, ratio, excess))
    return sorted(suspects, key=lambda suspect: -suspect.excess)


class DeviceProbe:
    """Times a chain of matrix products on each of this host's devices."""

    def __init__(self, devices: Sequence[Any]) -> None:
        size, dtype = (128, jnp.float32) if devices[0].platform == "cpu" else (2048, jnp.bfloat16)

        def chain(matrix: jax.Array) -> jax.Array:
            # Products alone, which need no generated code: training waits while this compiles.
            return functools.reduce(jax.lax.dot, [matrix] * 9)

        self._runs: list[Callable[..., Any]] = []
        for device in devices:
            with jax.set_mesh(jax.sharding.Mesh(np.array([device]), ("probe",))):
                matrix = jax.device_put(np.full((size, size), 1 / size, dtype), device)
                program = jax.jit(chain).lower(matrix).compile()
            self._runs.append(lambda run=program, x=matrix: run(x).block_until_ready())

    def __call__(self, repeats: int) -> float:
        """The slowest device's best time. Noise only ever adds, so the best is the true one."""
        return max(min(timeit.repeat(run, number=1, repeat=repeats)) for run in self._runs)


class StragglerDetector(Callback):
    """Compares the ranks every `report_freq` steps, for the driver to judge."""

    def __init__(self, config: StragglerDetectionConfig) -> None:
        self._config = config
        self._samples: dict[str, list[float]] = {
            section: [] for section in _PHASES if getattr(config, f"analyze_{section}")
        }
        self._step_samples: list[float] = []
        self._mark: tuple[int, float, dict[str, float]] | None = None
        self._probe: DeviceProbe | None = None

    def on_training_step_end(self, ctx: Context) -> None:
        if ctx.world_size == 1:
            return
        due = ctx.step % self._config.report_freq == 0
        if self._mark is None:  # The first step compiles, and fills the loader.
            self._set_mark(ctx)
        elif due or ctx.step % self._config.profile_freq == 0:
            self._sample(ctx, *self._mark)
            if due:
                self._report(ctx)
                self._set_mark(ctx)

    def _set_mark(self, ctx: Context) -> None:
        self._mark = (ctx.step, time.perf_counter(), dict(ctx.timings))

    def _sample(self, ctx: Context, step: int, began: float, before: Mapping[str, float]) -> None:
        steps, now = ctx.step - step, ctx.timings
        self._step_samples.append((time.perf_counter() - began) / steps)
        for section, samples in self._samples.items():
            phase = _PHASES[section]
            samples.append(max(now.get(phase, 0.0) - before.get(phase, 0.0), 0.0) / steps)
        self._set_mark(ctx)

    def _report(self, ctx: Context) -> None:
        own = {section: typical(samples) for section, samples in self._samples.items()}
        if body := getattr(ctx, "loop_seconds", None):
            own["loop"] = typical(body)
            body.clear()
        if self._config.analyze_device:
            ctx.metrics.get("loss")  # The probe needs idle devices.
            self._probe = self._probe or DeviceProbe(ctx.mesh.local_devices)
            own["device"] = self._probe(PROBES)
        ranks = ctx.gather({"step": typical(self._step_samples), "own": own})
        for samples in (self._step_samples, *self._samples.values()):
            samples.clear()

        sections = {section: [rank["own"][section] for rank in ranks] for section in own}
        step_seconds = max(rank["step"] for rank in ranks)
        suspects = find_suspects(sections, step_seconds, self._config)
        if self._probe and any(suspect.section == "device" for suspect in suspects):
            sections["device"] = ctx.gather(self._probe(CONFIRMING_PROBES))
            suspects = find_suspects(sections, step_seconds, self._config)
        if ctx.rank == 0:
            config = self._config
            tell_driver(ctx, RankTimings(ctx.step, sections, step_seconds))
            settings = config.patience, config.evict, config.raise_error
            tell_driver(ctx, SlowRanks(ctx.step, suspects, *settings))
