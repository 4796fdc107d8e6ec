"""The built-in decoder on one device, by `--local` and by a hand-written loop, side by side.

It takes the first device that JAX finds: a GPU or TPU if there is one, else the CPU with a far
smaller model.
"""

import argparse
import contextlib
import math
import os
import statistics
import tempfile
import time

from tests import offline

if __name__ == "__main__":
    offline.apply(accelerator=True)
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")

import jax
import numpy as np
import optax
from flax import nnx

import raytrain as rt
from raytrain.accelerators import device_specs
from raytrain.models.losses import causal_lm_loss
from raytrain.plan.estimate import make_plan
from raytrain.protocol.link import Link
from raytrain.protocol.messages import SnapshotStored
from raytrain.trainer.loop import train
from tests.snapshot.memory_keepers import Keeper

# Layers, width, heads, vocabulary, length and the largest batch.
SIZES = {
    "quick": (1, 32, 2, 256, 16, 2),
    "cpu": (4, 128, 4, 256, 64, 16),
    "accelerator": (16, 1024, 8, 32768, 2048, 8),
    "billion": (16, 2048, 16, 32768, 2048, 8),
}
LEARNING_RATE, WEIGHT_DECAY = 3e-4, 0.01
WARM_UP = 20
EVERY = 5
"""Steps between snapshots. The warm-up has enough to fill each buffer once."""


class Workload:
    def __init__(self, size, steps, **model_options):
        layers, width, heads, vocabulary, self.length, self.batch = SIZES[size]
        self.steps = steps
        self.dtype = "float32" if size in ("quick", "cpu") else "bfloat16"
        self.model = rt.lazy(
            rt.build_model,
            task="causal-language-model",
            type="llama",
            vocab_size=vocabulary,
            hidden_size=width,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            **model_options,
        )
        self.tokens = np.random.default_rng(0).integers(
            0, vocabulary, (16 * self.batch, self.length), dtype=np.int32
        )
        self.abstract = nnx.eval_shape(lambda: self.model.build(rngs=nnx.Rngs(0)))
        for _, module in nnx.iter_modules(self.abstract):
            if getattr(module, "dtype", False) is None:
                module.dtype = jax.numpy.dtype(self.dtype)


def by_hand(work, warm_up=WARM_UP):
    """Seconds for the timed steps of a jitted, donating loop."""
    graph = nnx.graphdef(work.abstract)
    optimizer = optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)

    def initialize():
        params = jax.tree.leaves(nnx.state(work.model.build(rngs=nnx.Rngs(0))))
        return params, optimizer.init(params)

    def update(params, optim, tokens):
        def loss(params):
            model = nnx.merge(graph, [x.astype(work.dtype) for x in params])
            return causal_lm_loss(model, {"tokens": tokens})[0]

        value, grads = jax.value_and_grad(loss)(params)
        updates, optim = optimizer.update(grads, optim, params)
        return optax.apply_updates(params, updates), optim, value

    update = jax.jit(update, donate_argnums=(0, 1))
    params, optim = jax.jit(initialize)()
    batches, marks = work.tokens.reshape(-1, work.batch, work.length), []
    for step in range(1, warm_up + work.steps + 1):
        params, optim, loss = update(params, optim, batches[step % len(batches)])
        if step in (warm_up, warm_up + work.steps):
            loss.block_until_ready()
            marks.append(time.perf_counter())
    return marks[1] - marks[0]


class Stopwatch(rt.Callback):
    """Times the same steps."""

    def __init__(self, steps):
        self.steps, self.marks = steps, []

    def on_training_step_end(self, ctx):
        if ctx.step in (WARM_UP, WARM_UP + self.steps):
            jax.block_until_ready(ctx.engine.state)
            self.marks.append(time.perf_counter())


def make_config(work, root, **callbacks):
    return rt.Config(
        job=rt.JobConfig(project="benchmarks", group="single", name="run", root=root),
        model=work.model,
        optimizer=rt.AdamWConfig(weight_decay=WEIGHT_DECAY),
        scheduler=rt.SchedulerConfig(learning_rate=LEARNING_RATE),
        dataloader_train=rt.DataConfig(
            source=rt.lazy(rt.ArraySource, tokens=work.tokens), batch_size=work.batch
        ),
        model_parallel=rt.ModelParallelConfig(data=1),
        cluster=rt.ClusterConfig(accelerator=jax.default_backend(), devices_per_host=1),
        trainer=rt.TrainerConfig(
            max_iter=WARM_UP + work.steps + 1,
            compute_dtype=work.dtype,
            callbacks={**callbacks, "progress_bar": None},
        ),
    )


def shrink_to_fit(work, device_bytes):
    """Halve the batch until the plan leaves a fifth of the device's memory free."""
    while work.batch > 1:
        plan = make_plan(make_config(work, "unused"))
        if plan["bytes_per_device"]["total"] <= 0.8 * device_bytes:
            return
        work.batch //= 2


def by_raytrain(work):
    stopwatch = Stopwatch(work.steps)
    with tempfile.TemporaryDirectory() as root:
        rt.launch(make_config(work, root, stopwatch=rt.lazy(lambda: stopwatch)), local=True)
    return stopwatch.marks[1] - stopwatch.marks[0]


def with_snapshots(work, overlap):
    """The same with a keeper, which `--local` lacks. Also returns the bytes of a snapshot."""
    stopwatch = Stopwatch(work.steps)
    with tempfile.TemporaryDirectory() as root, contextlib.closing(Keeper()) as keeper:
        config = make_config(work, root, stopwatch=rt.lazy(lambda: stopwatch))
        snapshots = {"snapshot_sink": keeper.sink, "snapshot_room": 2**40}
        link = Link(lambda message: None, lambda: None, snapshot_interval=EVERY, **snapshots)
        train(config.override(f"recovery.overlap_snapshots={overlap}"), link, jax.devices()[:1])
        return stopwatch.marks[1] - stopwatch.marks[0], keeper.next(SnapshotStored).share


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--quick", action="store_true", help="A smoke run; its figures mean little."
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=100, help="Timed steps in each round.")
    options = parser.parse_args()
    device = jax.devices()[0]
    size = "quick" if options.quick else "cpu" if device.platform == "cpu" else "accelerator"
    work = Workload(size, 5 if options.quick else options.steps)
    shrink_to_fit(work, (device.memory_stats() or {}).get("bytes_limit", math.inf))

    loops, runs = [], []
    for number in range(1 if options.quick else options.rounds):
        turns = [(loops, by_hand), (runs, by_raytrain)]
        for results, contender in turns[::-1] if number % 2 else turns:
            results.append(contender(work))

    seconds = {
        "Hand-written loop": statistics.median(loops),
        "raytrain --local": statistics.median(runs),
    }
    examples, specs = work.steps * work.batch, device_specs(device.device_kind)
    flops = examples * work.abstract.flops_per_example({"tokens": work.tokens})
    weights = sum(leaf.size for leaf in jax.tree.leaves(nnx.state(work.abstract)))
    model = f"{weights / 1e6:.1f}M parameters, {work.dtype}"
    print(f"\n{device.device_kind}, {model}, batches of {work.batch} x {work.length} tokens\n")
    print("| | Tokens a second | GFLOP a second | FLOP utilisation | Against the loop |")
    print("|---|---|---|---|---|")
    for title, taken in seconds.items():
        use = f"{flops / taken / specs.peak_flops:.1%}" if specs else "peak unknown"
        print(
            f"| {title} | {examples * work.length / taken:,.0f} | {flops / taken / 1e9:,.1f} "
            f"| {use} | {seconds['Hand-written loop'] / taken:.2f}x |"
        )
    plain = seconds["raytrain --local"]
    for overlap, title in ((False, "blocks the step"), (True, "overlaps the step")):
        taken, size = with_snapshots(work, overlap)
        cost = (taken - plain) / (work.steps / EVERY)
        print(
            f"\nA snapshot of {size / 2**20:,.1f} MiB that {title} costs {cost * 1e3:,.1f} ms: "
            f"{cost / plain * work.steps:.2f} steps."
        )


if __name__ == "__main__":
    main()
