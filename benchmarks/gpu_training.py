"""A decoder of about a billion parameters on one GPU of 80 GB: speed, snapshots and restarts.

Each case is a new process, which trains as a worker does, without Ray. This process stands in for
the keeper's memory, so that a snapshot outlives the process that took it. It takes about 50 GB of
the host's memory.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests import offline

if __name__ == "__main__":
    offline.apply(accelerator=True)
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")

import jax

import raytrain as rt
from benchmarks import single_device
from raytrain.accelerators import device_specs
from raytrain.config.trainer import CudnnConfig
from raytrain.plan.estimate import make_plan
from raytrain.protocol.link import Link
from raytrain.protocol.messages import ExecutableStored
from raytrain.snapshot.buffers import Buffer, descriptors_of, open_buffers
from raytrain.snapshot.memory import BUFFERS
from raytrain.snapshot.source import LocalPart, SnapshotSource
from raytrain.trainer.loop import train
from tests.snapshot.memory_keepers import Keeper

WARM_UP, STEPS = 4, 20


class Timed(BaseException):
    """Ends a run once its last step has been timed, without the checkpoint that ends any other."""


class Stopwatch(rt.Callback):
    """Notes when the device has finished some steps, counted from the one that was restored."""

    def __init__(self, *steps):
        self.steps, self.marks = steps, []

    def on_train_start(self, ctx):
        jax.block_until_ready(ctx.engine.state)
        self.first_step, self.started = ctx.step, time.perf_counter()

    def on_training_step_end(self, ctx):
        if ctx.step - self.first_step in self.steps:
            jax.block_until_ready(ctx.engine.state)
            self.marks.append(time.perf_counter())
        if len(self.marks) == len(self.steps):
            if snapshots := ctx.engine.snapshots:
                snapshots.taker.wait()
            raise Timed


class Cases:
    """What one process can measure. All share a run folder, and so the stored programs."""

    def __init__(self, options):
        self.options, self.notes = options, Path(options.folder, "executables.json")
        size = "quick" if options.quick else "billion"
        self.work = single_device.Workload(size, STEPS, scan_layers=options.scan)
        self.config = single_device.make_config(self.work, options.folder)

    def run(self, stopwatch, *overrides, **link):
        stored = json.loads(self.notes.read_text()) if self.notes.exists() else {}

        def send(message):
            if isinstance(message, ExecutableStored):
                stored[message.slot] = message.key
                self.notes.write_text(json.dumps(stored))

        config = single_device.make_config(
            self.work, self.options.folder, stopwatch=rt.lazy(lambda: stopwatch)
        ).override("trainer.max_iter=1000", *overrides)
        with contextlib.suppress(Timed):
            link = Link(send, lambda: None, executables=dict(stored), **link)
            train(config, link, jax.devices()[:1])

    def speed(self, seconds):
        work, specs = self.work, device_specs(jax.devices()[0].device_kind)
        flops = work.batch * work.abstract.flops_per_example({"tokens": work.tokens})
        use = f"{flops / seconds / specs.peak_flops:.1%}" if specs else "unknown"
        rate = work.batch * work.length / seconds
        return f"{1000 * seconds:.1f} ms a step, {rate:,.0f} tokens a second, utilisation {use}"

    def by_hand(self):
        return self.speed(single_device.by_hand(self.work, WARM_UP) / STEPS)

    def raytrain(self):
        stopwatch, began = Stopwatch(1, WARM_UP, WARM_UP + STEPS), time.perf_counter()
        self.run(stopwatch)
        first, warm, last = stopwatch.marks
        peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)
        planned = make_plan(self.config)["bytes_per_device"]["total"]
        return (
            f"{self.speed((last - warm) / STEPS)}; first step after {first - began:.1f} s; "
            f"{peak / 2**30:.1f} GiB at the peak, {planned / 2**30:.1f} planned"
        )

    deterministic = raytrain

    def snapshots(self, interval, overlap):
        """Time two intervals, after two that fill the keeper's buffers for the first time."""
        keeper = Keeper(buffers=open_buffers(self.options.buffers))
        stopwatch = Stopwatch(2 * interval, 4 * interval)
        link = {"snapshot_sink": keeper.sink, "snapshot_room": 2**40, "snapshot_interval": interval}
        self.run(stopwatch, f"recovery.overlap_snapshots={overlap}", **link)
        seconds = (stopwatch.marks[1] - stopwatch.marks[0]) / 2
        size = max(buffer.size for buffer in keeper.store.buffers)
        return f"{seconds:.2f} s for {interval} steps and a snapshot of {size / 2**30:.1f} GiB"

    def blocking(self):
        return self.snapshots(2, overlap=False)

    def overlapped(self):
        return self.snapshots(10, overlap=True)

    def restart(self):
        """From the state of a standby, which has imported its libraries and opened no device."""
        buffers = open_buffers(self.options.buffers)
        newest = max(buffer.label.part.snapshot for buffer in buffers if buffer.label)
        source = SnapshotSource(newest, 0, lambda rank: [LocalPart(buffers, newest, rank)])
        stopwatch = Stopwatch(1)
        self.run(stopwatch, snapshot_source=source, is_restart=True)
        restored, stepped = stopwatch.started, stopwatch.marks[0]
        began = self.options.imported
        return f"restored after {restored - began:.1f} s, first step after {stepped - began:.1f} s"


CASES = ("by_hand", "raytrain", "deterministic", "blocking", "overlapped", "restart")


def main():
    flags = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    flags.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    flags.add_argument("--scan", action="store_true", help="Set model.scan_layers.")
    flags.add_argument("--quick", action="store_true", help="A smoke run of a tiny model.")
    flags.add_argument("--folder", help=argparse.SUPPRESS)
    flags.add_argument("--buffers", nargs="+", type=int, help=argparse.SUPPRESS)
    options = flags.parse_args()
    if options.folder:
        options.imported, (case,) = time.perf_counter(), options.cases
        print(f"{case}: {getattr(Cases(options), case)()}", flush=True)
        return
    if "restart" in options.cases and not {"blocking", "overlapped"} & set(options.cases):
        flags.error("restart needs a snapshot: put blocking or overlapped before it")
    buffers = descriptors_of(Buffer() for _ in range(BUFFERS))
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "benchmarks.gpu_training", *sys.argv[1:]]
        command += ["--folder", folder, "--buffers", *map(str, buffers), "--cases"]
        for case in options.cases:
            xla_flags = CudnnConfig(deterministic=case == "deterministic").xla_flags()
            xla_flags = " ".join([os.environ.get("XLA_FLAGS", ""), *xla_flags]).strip()
            environment = {**os.environ, "XLA_FLAGS": xla_flags}
            subprocess.run([*command, case], env=environment, pass_fds=buffers, check=True)


if __name__ == "__main__":
    main()
