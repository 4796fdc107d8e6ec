"""Compares the plan's estimate of a device's memory with XLA's peak, for the large example jobs.

    python -m benchmarks.compiled_memory            # every case
    python -m benchmarks.compiled_memory H100       # those whose names contain this

It needs the extras `tpu` and `cuda`, and no accelerator. A case takes up to a few minutes.
Sizes are in GiB.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from benchmarks.contenders import header, row

JOBS = Path(__file__).parents[1] / "jobs"
H100 = [
    "~cluster.topology",
    "cluster.accelerator=gpu",
    "cluster.accelerator_type=H100",
    "cluster.hosts=4",
    "cluster.devices_per_host=8",
]
UNSCANNED = [*H100, "model.scan_layers=false"]
CASES = {
    "v5e": [],
    "v5e, 2 layers": ["model.num_hidden_layers=2"],
    "v5e, tensor=4": ["model_parallel.tensor=4"],
    "v5e, Muon": ["optimizer=muon"],
    "H100": H100,
    "H100, context=2, tensor=4": [*H100, "model_parallel.context=2", "model_parallel.tensor=4"],
    "H100, Muon": [*H100, "optimizer=muon"],
    "H100, SOAP": [*H100, "optimizer=soap"],
    "H100, unscanned, 8 layers": [*UNSCANNED, "model.num_hidden_layers=8"],
    "H100, unscanned": UNSCANNED,
    "H100, Mixtral": [],
}


def job_of(case):
    return JOBS / ("mixtral_8x7b.py" if "Mixtral" in case else "llama_8b.py")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("only", nargs="?", default="", help="a part of the cases' names")
    only = parser.parse_args().only
    if not (cases := {name: CASES[name] for name in CASES if only in name}):
        parser.error(f"no case has '{only}' in its name: {'; '.join(CASES)}")
    header("Case", "Estimate", "XLA's peak", "Difference", "Collectives", "The largest", "TFLOP")
    for name, overrides in cases.items():
        job = job_of(name)
        command = [sys.executable, "-m", "raytrain", "plan", job, "--compile", "--json", *overrides]
        done = subprocess.run(command, stdout=subprocess.PIPE)
        if done.returncode:
            sys.exit(done.returncode)
        plan = json.loads(done.stdout)
        estimate, peak = plan["bytes_per_device"]["total"], plan["compiled"]["peak_bytes"]
        sent = (plan["compiled"][f"{kind}collective_bytes"] for kind in ("", "largest_"))
        memory, sent = ([f"{size / 2**30:.2f}" for size in s] for s in ((estimate, peak), sent))
        flops = f"{count / 1e12:.1f}" if (count := plan["compiled"]["flops"]) else "not given"
        row(name, *memory, f"{estimate / peak - 1:+.0%}", *sent, flops)


if __name__ == "__main__":
    main()
