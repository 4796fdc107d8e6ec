"""A sweep against as many launches in a row, and the report that compares long runs."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.contenders import ROOT, against, header, parser, row, run_chosen, spread
from raytrain.records.recorder import Recorder
from raytrain.storage.location import Location
from tests import offline
from tests.peak_memory import run_measured

RATES = ["0.001", "0.003", "0.01", "0.03"]
SPEEDS = ("time", "host_memory_bytes", "steps_per_second", "examples_per_second")


def seconds_of(*commands):
    began = time.perf_counter()
    for words in commands:
        subprocess.run(
            [sys.executable, "-m", "raytrain", *map(str, words)], check=True, capture_output=True
        )
    return time.perf_counter() - began


def sweep(options):
    """`jobs/spirals.py` at four learning rates, each on a private cluster or all on one."""
    header("Hosts of a run", "Four launches, s", "The sweep, s", "Sweep ÷ launches")
    for hosts in (1, 2):
        alone, together = [], []
        for _ in range(1 if options.quick else options.rounds):
            with tempfile.TemporaryDirectory() as root:
                job = [ROOT / "jobs/spirals.py", f"job.root={root}", f"cluster.hosts={hosts}"]
                key = "scheduler.learning_rate"
                alone.append(
                    seconds_of(*(["launch", *job, f"job.name={r}", f"{key}={r}"] for r in RATES))
                )
                together.append(seconds_of(["sweep", *job, "--over", f"{key}={','.join(RATES)}"]))
        row(hosts, spread(alone, 1), spread(together, 1), against(together, alone))


def record_run(run, steps):
    """What the trainer logs at each step, with a validation at every hundredth."""
    recorder, noise = (
        Recorder(run),
        np.random.default_rng(0).uniform(1, 1.1, (steps + 1, 4)).tolist(),
    )
    recorder.event("launch", max_iter=steps, hosts=2)
    for step in range(1, steps + 1):
        loss, *others = (value * (1 + 50 / (step + 10)) for value in noise[step])
        recorder.metrics(
            step, {f"perf/{n}": 1e3 * v for n, v in zip(SPEEDS, noise[step], strict=True)}
        )
        recorder.metrics(
            step, {"loss": loss} | dict(zip(("lr", "grad_norm", "accuracy"), others, strict=True))
        )
        if step % 100 == 0:
            recorder.metrics(step, {"val/loss": loss, "val/accuracy": 1 / loss})
        if step % 10_000 == 0:
            recorder.flush()
    recorder.event("end", state="finished", step=steps)
    recorder.close()


def report(options):
    """Fifty runs of 100,000 logged steps. They are copies of one, with settings of their own."""
    runs, steps = (5, 10_000) if options.quick else (50, 100_000)
    with tempfile.TemporaryDirectory() as root:
        group, page = Path(root, "project/group"), Path(root, "report.html")
        record_run(Location(group / "0"), steps)
        for number in range(runs):
            if number:
                shutil.copytree(group / "0", group / str(number))
            (group / f"{number}/config.json").write_text(json.dumps({"trainer": {"seed": number}}))
        stored = sum(Location(group).files().values())
        header(
            f"{runs} runs of {steps:,} logged steps, {stored / 1e6:,.0f} MB",
            "Seconds",
            "Peak MB",
            "Page MB",
        )
        for words in (["report", group, "-o", page], ["runs", group, "--sort", "val/loss"]):
            began = time.perf_counter()
            _, peak = run_measured(sys.executable, "-m", "raytrain", *map(str, words))
            size = f"{page.stat().st_size / 1e6:.1f}" if page in words else ""
            row(
                f"`raytrain {words[0]}`",
                f"{time.perf_counter() - began:.1f}",
                f"{peak / 1e6:.0f}",
                size,
            )


def main():
    offline.apply()
    measurements = {"sweep": sweep, "report": report}
    flags = parser(__doc__, measurements)
    flags.add_argument("--rounds", type=int, default=3, help="Figures are medians of these.")
    run_chosen(measurements, flags.parse_args())


if __name__ == "__main__":
    main()
