"""The built-in decoder on this machine's CPUs: steps, experts, generation, and an export's memory.

    python -m benchmarks.decoder
    git worktree add ../before COMMIT && python -m benchmarks.decoder steps --other ../before

`steps` compares with another checkout, so it is left out unless one is given.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.contenders import against, header, row, spread
from tests import offline
from tests.peak_memory import run_measured

HERE = Path(__file__).parents[1]
JOB = Path(__file__).with_name("decoder_job.py")
STEP_CASES = {
    "Bytes, as in jobs/gpt.py": ["trainer.max_iter=60"],
    "The same, fsdp=2": ["trainer.max_iter=60", "cluster.devices_per_host=2"],
    "A vocabulary of 49,152": ["model.vocab_size=49152", "trainer.max_iter=10"],
    "That vocabulary, fsdp=2": [
        *("model.vocab_size=49152", "trainer.max_iter=10", "cluster.devices_per_host=2"),
    ],
    "4,096 positions": [
        *("dataloader_train.source.length=4096", "dataloader_train.batch_size=1"),
        *("model.num_hidden_layers=1", "trainer.max_iter=6"),
    ],
}


def launch(checkout, folder, *overrides):
    """Train the benchmark's job with the raytrain of `checkout`. Returns its steps a second."""
    command = [sys.executable, "-m", "raytrain", "launch", JOB, "--local", f"job.root={folder}"]
    env = {**os.environ, "PYTHONPATH": str(checkout)}
    done = subprocess.run(
        [*command, *overrides], env=env, cwd=folder, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return json.loads(Path(folder, "rate.json").read_text())


def steps(options):
    header("Steps a second", "The other checkout", "This one", "This ÷ the other")
    for name, overrides in STEP_CASES.items():
        rates = {options.other.resolve(): [], HERE: []}
        for number in range(options.rounds):
            for checkout in list(rates)[:: -1 if number % 2 else 1]:
                with tempfile.TemporaryDirectory() as folder:
                    rates[checkout].append(launch(checkout, folder, *overrides))
        other, this = rates.values()
        row(name, spread(other, 2), spread(this, 2), against(this, other))


def median_seconds(function, rounds):
    function()  # It compiles.
    times = []
    for _ in range(rounds):
        began = time.perf_counter()
        function()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def experts(options):
    import jax
    from flax import nnx

    import raytrain as rt

    x = jax.random.normal(jax.random.key(0), (8, 1024, 256))

    def seconds(count, top_k):
        layer = rt.MixtureOfExperts(256, 512, num_experts=count, top_k=top_k, rngs=nnx.Rngs(0))
        graph, state = nnx.split(layer)
        step = jax.jit(jax.grad(lambda s, x: (nnx.merge(graph, s)(x)[0] ** 2).sum(), (0, 1)))
        return median_seconds(lambda: jax.block_until_ready(step(state, x)), 3 * options.rounds)

    header("Experts", "Chosen", "Forward and backward, ms", "Against the first")
    times = {case: seconds(*case) for case in [(8, 2), (32, 2), (64, 2), (8, 1), (8, 4), (8, 8)]}
    for (count, top_k), each in times.items():
        row(str(count), str(top_k), f"{each * 1000:.0f}", f"{each / times[8, 2]:.2f}")


def generation(options):
    from flax import nnx

    import raytrain as rt

    class Uncached(nnx.Module):
        def __init__(self, model):
            self.model = model

        def __call__(self, tokens):
            return self.model(tokens)

    def seconds(model, count):
        """Less those of a call that stops at once, which compiles and reads the prompts too."""
        call = functools.partial(rt.generate, model, [[1] * 64] * 4, count)
        at_once = functools.partial(call, stop_tokens=range(256))
        return median_seconds(call, options.rounds) - median_seconds(at_once, options.rounds)

    decoder = rt.build_model("causal-language-model", "llama", scan_layers=True, rngs=nnx.Rngs(0))
    cached, uncached = (4 * 191 / seconds(each, 192) for each in (decoder, Uncached(decoder)))
    header("Generation", "Tokens a second", "Against no cache")
    row("Four prompts of 64 tokens, and 192 more", f"{cached:,.0f}", f"{cached / uncached:.0f}")


def export(options):
    sizes = ["model.hidden_size=1024", "model.intermediate_size=2816", "optimizer=adafactor"]
    sizes += ["dataloader_train.batch_size=1", "dataloader_train.source.length=8"]
    header("Export", "Weights, MB", "Peak memory, MB", "Seconds", "Memory against the first")
    for scan in (True, False):
        peaks = []
        for layers in (4, 40):
            with tempfile.TemporaryDirectory() as folder:
                depth = f"model.num_hidden_layers={layers}", f"model.scan_layers={scan}"
                launch(HERE, folder, *sizes, *depth, "trainer.max_iter=1")
                command = [sys.executable, "-m", "raytrain", "export", f"{folder}/p/g/decoder"]
                began = time.perf_counter()
                peaks.append(run_measured(*command, "-o", f"{folder}/out")[1])
                seconds = time.perf_counter() - began
                size = sum(file.stat().st_size for file in Path(folder, "out").iterdir())
            cells = f"{size / 1e6:,.0f}", f"{peaks[-1] / 1e6:,.0f}", f"{seconds:.1f}"
            row(f"{layers} layers{', scanned' * scan}", *cells, f"{peaks[-1] / peaks[0]:.2f}")


def main():
    offline.apply()
    parts = {part.__name__: part for part in (steps, experts, generation, export)}
    flags = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    flags.add_argument("only", nargs="?", choices=parts)
    flags.add_argument("--other", type=Path, help="The other checkout.")
    flags.add_argument("--rounds", type=int, default=3, help="Figures are medians of these.")
    options = flags.parse_args()
    if options.only == "steps" and not options.other:
        flags.error("steps needs --other")
    for name, part in parts.items():
        if options.only in (None, name) and (options.other or part is not steps):
            part(options)


if __name__ == "__main__":
    main()
