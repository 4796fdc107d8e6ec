"""Every optimizer on jobs/gpt.py, in one process on one device.

By default: validation loss at equal steps, each at the best of a few learning rates, and the size
of the state. With --timing: the time of a step, and of the update against the forward and backward
pass at width 1,024 and 8,192 tokens.
"""

import argparse
import functools
import math
import sys
import time
from pathlib import Path

from tests import offline

offline.apply()

import jax  # noqa: E402
import numpy as np  # noqa: E402
import optax  # noqa: E402

import raytrain as rt  # noqa: E402
from raytrain.data.loader import TrainLoader, open_source  # noqa: E402
from raytrain.data.validation_loader import validation_batches  # noqa: E402
from raytrain.engine.mesh import make_mesh  # noqa: E402
from raytrain.optim.schedules import build_schedule  # noqa: E402
from raytrain.trainer.program import Program  # noqa: E402
from raytrain.trainer.update.objective import call_loss  # noqa: E402
from raytrain.trainer.update.optimizer import Optimizer  # noqa: E402

JOB = Path(__file__).parents[1] / "jobs" / "gpt.py"
# Each optimizer has its defaults, clipping at norm 1, and the rate at which its search starts.
OPTIMIZERS = {
    "AdamW": (rt.AdamWConfig(), 2.5e-3),
    "Adafactor": (rt.AdafactorConfig(), 5e-2),
    "Lion": (rt.LionConfig(), 5e-4),
    "RMSProp": (rt.RMSPropConfig(), 2.5e-3),
    "MARS": (rt.MarsConfig(), 2.5e-3),
    "Muon": (rt.MuonConfig(), 1e-2),
    "Scion": (rt.ScionConfig(), 5e-4),
    "SOAP": (rt.SoapConfig(), 5e-3),
    "Kron": (rt.KronConfig(), 5e-3),
    "WhiteKron quad": (rt.WhiteKronConfig(variant="quad"), 2e-2),
    "WhiteKron skew": (rt.WhiteKronConfig(variant="skew"), 2e-2),
}
RATE_FACTOR = 2
MOST_RATES = 8
SMALL = ("model.hidden_size=64", "model.num_hidden_layers=2")
TINY = ("model.hidden_size=16", "model.num_hidden_layers=1", "dataloader_train.batch_size=2")
WIDE = (
    "model.hidden_size=1024",
    "model.num_attention_heads=16",
    "model.num_hidden_layers=1",
    "dataloader_train.source.length=64",
    "dataloader_train.batch_size=128",
)


class Job:
    """The job's model and data. All optimizers share its compiled passes."""

    def __init__(self, overrides, steps):
        one_device = ("cluster.hosts=1", "model_parallel.fsdp=1")
        self.config = config = rt.load_config(JOB, [*one_device, *overrides])
        axes = dict.fromkeys(("data", "fsdp", "context", "tensor"), 1)
        self.program = Program(config, make_mesh(axes, jax.devices()[:1]))
        self.params, *self.rest = jax.jit(self.program.parts.skeleton.initialize)(np.uint32(0))
        size = config.dataloader_train.batch_size
        source = open_source(config.dataloader_train, "dataloader_train")
        loader = TrainLoader(source, batch_size=size, rows=range(size), seed=0)
        self.batches = [next(loader)[0] for _ in range(steps)]
        loader.close()
        grad = jax.jit(jax.grad(self.loss))
        self.gradients = grad.lower(self.params, self.batches[0]).compile()
        self.evaluate = jax.jit(self.loss)

    def loss(self, params, batch):
        model = self.program.parts.skeleton.merge(params, *self.rest, train=False)
        return call_loss(self.program.parts.loss, model, batch, key=None, step=0, train=False)[0][0]

    @functools.cached_property
    def held_out(self):
        data = self.config.validation_sets["val"]
        source = open_source(data, "dataloader_val")
        batches = validation_batches(
            source, batch_size=data.batch_size, rows_for=range, shuffle=True, max_batches=16
        )
        return [batch for batch, _ in batches]

    def validate(self, params):
        return float(np.mean([self.evaluate(params, batch) for batch in self.held_out]))

    def compile(self, name):
        """The first state, and (params, state, grads, rate) -> (params, state)."""
        config = self.config.replace(optimizer=OPTIMIZERS[name][0].replace(max_grad_norm=1.0))
        model, mesh = self.program.parts.skeleton.abstract_model, self.program.mesh
        optimizer = Optimizer(config, model, self.params, mesh)

        def update(params, state, grads, rate):
            updates, state = optimizer.update(grads, state, params, rate)
            return optax.apply_updates(params, updates), state

        state = jax.jit(optimizer.init)(self.params)
        lowered = jax.jit(update).lower(self.params, state, self.params, np.float32(0))
        return state, lowered.compile()

    def describe(self):
        model, tokens = self.config.model.kwargs, self.batches[0]["tokens"].size
        count = sum(x.size for x in jax.tree.leaves(self.params))
        return (
            f"width {model['hidden_size']:,}, {model['num_hidden_layers']} layers, "
            f"{count:,} parameters, {tokens:,} tokens a batch"
        )


def size_in_bytes(tree):
    return sum(x.nbytes for x in jax.tree.leaves(tree))


def train(job, state, update, rates):
    params = job.params
    for batch, rate in zip(job.batches, rates, strict=True):
        params, state = update(params, state, job.gradients(params, batch), rate)
    loss = job.validate(params)
    return loss if math.isfinite(loss) else math.inf


def sweep(job, name):
    """The validation loss by peak rate, until the best rate has a worse one on each side."""
    steps = len(job.batches)
    shape = job.config.scheduler.replace(
        learning_rate=1, learning_rate_end=0.1, steps=steps, warmup_steps=steps // 10
    )
    schedule = np.asarray(build_schedule(shape)(np.arange(steps)))
    state, update = job.compile(name)
    losses, wanted = {}, [0]
    while wanted and len(losses) < MOST_RATES:
        rate = OPTIMIZERS[name][1] * RATE_FACTOR ** wanted[0]
        losses[wanted[0]] = train(job, state, update, np.float32(rate) * schedule)
        best = min(losses, key=losses.get)
        wanted = [power for power in (best - 1, best + 1) if power not in losses]
    by_rate = {OPTIMIZERS[name][1] * RATE_FACTOR**power: losses[power] for power in sorted(losses)}
    return by_rate, size_in_bytes(state) / size_in_bytes(job.params)


def plot(results, title, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    best = {name: min(losses.values()) for name, losses in results.items()}
    for name, marker in zip(
        sorted(results, key=best.get, reverse=True), "osD^vP<>Xph", strict=False
    ):
        style = {"color": "black", "linewidth": 2.5} if name == "AdamW" else {}
        axes.plot(*zip(*results[name].items(), strict=True), marker=marker, label=name, **style)
    axes.set(xscale="log", xlabel="Peak learning rate", ylabel="Validation loss (nats a byte)")
    axes.set_title(title, fontsize=10)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def report_losses(names, overrides, steps, plot_path):
    job = Job(overrides, steps)
    print(title := f"{steps} steps, {job.describe()}", end="\n\n")
    print("| Optimizer | Validation loss | Best rate | State ÷ weights | Other rates: loss |")
    print("|---|---|---|---|---|")
    results = {}
    for name in names:
        losses, size = sweep(job, name)
        results[name], best = losses, min(losses, key=losses.get)
        others = "; ".join(f"{rate:g}: {loss:.3f}" for rate, loss in losses.items() if rate != best)
        print(f"| {name} | {losses[best]:.3f} | {best:g} | {size:.2f} | {others} |", flush=True)
    if plot_path:
        plot(results, title, plot_path)


def timed(function, *arguments):
    start = time.perf_counter()
    result = jax.block_until_ready(function(*arguments))
    return time.perf_counter() - start, result


def time_passes(job, names):
    """Seconds for the forward and backward pass, and for each optimizer's update."""
    passes = [timed(job.gradients, job.params, batch) for batch in job.batches]
    updates = {}
    for name in names:
        state, update = job.compile(name)
        # SOAP is averaged over whole cycles of refits. Kron refits at every one of its first
        # steps, and the others always do the same work, so their best step stands for all.
        cycle = getattr(OPTIMIZERS[name][0], "precondition_frequency", None)
        seconds = []
        for step in range(1 + cycle if cycle else len(passes)):
            grads = passes[step % len(passes)][1]
            elapsed, (_, state) = timed(update, job.params, state, grads, np.float32(1e-3))
            seconds.append(elapsed)
        updates[name] = np.mean(seconds[1:]) if cycle else min(seconds)
    return min(elapsed for elapsed, _ in passes), updates


def report_times(names, overrides, wide_overrides):
    own, wide = Job(overrides, 8), Job(wide_overrides, 2)
    own_pass, own_updates = time_passes(own, names)
    wide_pass, wide_updates = time_passes(wide, names)
    print(f"Job: {own.describe()}; forward and backward {own_pass * 1e3:.0f} ms.")
    print(f"Wide: {wide.describe()}; forward and backward {wide_pass:.2f} s.\n")
    print("| Optimizer | Job: step (ms) | Wide: update (s) | Wide: update ÷ forward and backward |")
    print("|---|---|---|---|")
    for name in names:
        step, update = (own_pass + own_updates[name]) * 1e3, wide_updates[name]
        print(f"| {name} | {step:.0f} | {update:.2f} | {update / wide_pass:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "overrides", nargs="*", help="of jobs/gpt.py, such as model.hidden_size=256"
    )
    parser.add_argument("--timing", action="store_true", help="measure time in place of loss")
    parser.add_argument("--steps", type=int, default=200, help="of each run")
    parser.add_argument("--only", action="append", choices=OPTIMIZERS, help="may be repeated")
    parser.add_argument("--plot", type=Path, help="draw the losses here; needs matplotlib")
    parser.add_argument("--quick", action="store_true", help="a smoke run")
    options = parser.parse_args()
    names = options.only or (["AdamW", "SOAP"] if options.quick else list(OPTIMIZERS))
    if options.timing:
        own, wide = (TINY, TINY) if options.quick else ((), WIDE)
        report_times(names, [*own, *options.overrides], wide)
    else:
        size, steps = (TINY, 10) if options.quick else (SMALL, options.steps)
        report_losses(names, [*size, *options.overrides], steps, options.plot)
    print(f"\n{time.process_time():.0f} s of CPU time", file=sys.stderr)


if __name__ == "__main__":
    main()
