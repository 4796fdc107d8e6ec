"""Saving and restoring a few hundred arrays on a local disk, beside plain asynchronous Orbax."""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time

import psutil

from tests import offline

CONTENDERS = ("Orbax, uncompressed", "Orbax", "raytrain", "raytrain, without snapshots")
"""The first is the baseline: it writes the same items and bytes as raytrain."""
ITEMS = ("model", "ema", "optim")
COLUMNS = {
    "blocked": "Training blocked, s",
    "save": "Save, s",
    "restore": "Restore, s",
    "memory": "Extra memory / state",
}


class Orbax:
    def __init__(self, folder, compress):
        import orbax.checkpoint as ocp

        self.ocp, self.folder = ocp, folder
        registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
        for item in ITEMS:
            handler = ocp.PyTreeCheckpointHandler(use_compression=compress)
            for kind in (ocp.args.PyTreeSave, ocp.args.PyTreeRestore):
                registry.add(item, kind, handler)
        self.saver = ocp.AsyncCheckpointer(
            ocp.CompositeCheckpointHandler(handler_registry=registry)
        )

    def save(self, step, state):
        items = {item: self.ocp.args.PyTreeSave(tree) for item, tree in state.items()}
        self.saver.save(f"{self.folder}/{step}", args=self.ocp.args.Composite(**items))

    def wait(self):
        self.saver.wait_until_finished()

    def restore(self, step, like):
        how = self.ocp.checkpoint_utils.construct_restore_args(like)
        items = {i: self.ocp.args.PyTreeRestore(like[i], restore_args=how[i]) for i in ITEMS}
        step = self.saver.restore(f"{self.folder}/{step}", args=self.ocp.args.Composite(**items))
        return dict(step.items())


class Raytrain:
    def __init__(self, folder, snapshots):
        """With `snapshots`, it saves from their memory, as a worker does."""
        from loguru import logger

        import raytrain.checkpoint.writer  # noqa: F401  As a standby has, so it is not measured.
        from tests.checkpoint.helpers import Recording, make_config

        logger.remove()
        self.saver, self.snapshots = Recording(make_config(folder)), snapshots

    def save(self, step, state):
        import jax

        from raytrain.checkpoint.manager import EngineInputs

        if self.snapshots:
            self.snapshots.take(step, leaves := jax.tree.leaves(state), {"step": step})
            self.saver.engine_inputs = EngineInputs(
                borrow=lambda: self.snapshots.lend(step, leaves)
            )
        self.saver.save(step, state, {"step": step})

    def wait(self):
        self.saver.wait()

    def restore(self, step, like):
        return self.saver.start(like, dict).items


def running_snapshots(state, like):
    """A snapshotter and a keeper, as they are in a run that has taken a few snapshots."""
    import jax

    from raytrain.protocol.messages import SnapshotStored
    from raytrain.snapshot.capture import Snapshotter, plan_layout
    from tests.snapshot.memory_keepers import Keeper

    keeper, like = Keeper(), jax.tree.leaves(like)
    snapshots = Snapshotter(like, plan_layout(like, [0]), 0, keeper.sink)
    for step in range(-keeper.store.usual, 0):
        snapshots.take(step, jax.tree.leaves(state), {})
        keeper.next(SnapshotStored)
    return snapshots


class PeakMemory:
    """How far the resident size rises above where it began."""

    def __enter__(self):
        self.process, self.done = psutil.Process(), threading.Event()
        self.base, self.rise = self.process.memory_info().rss, 0
        self.thread = threading.Thread(target=self.watch)
        self.thread.start()
        return self

    def watch(self):
        while not self.done.wait(0.005):
            self.rise = max(self.rise, self.process.memory_info().rss - self.base)

    def __exit__(self, *error):
        self.done.set()
        self.thread.join()


def measure(contender, megabytes, arrays, rounds):
    """In a process of its own, so that one contender's memory does not serve the next."""
    import jax
    import numpy as np

    jax.config.update("jax_num_cpu_devices", 2)
    from tests.checkpoint.helpers import abstract, place

    random = np.random.default_rng(0)
    rows = max(round(megabytes * 1e6 / arrays / 4096 / 2), 1) * 2
    state = {
        item: {
            f"w{n}": place(random.standard_normal((rows, 1024), np.float32))
            for n in range(arrays // 3)
        }
        for item in ITEMS
    }
    like, size = abstract(state), sum(leaf.nbytes for leaf in jax.tree.leaves(state))
    update = jax.jit(lambda tree: jax.tree.map(lambda x: -x, tree), donate_argnums=0)

    def timed_step():
        nonlocal state
        began = time.perf_counter()
        state = jax.block_until_ready(update(state))
        return time.perf_counter() - began

    snapshots = running_snapshots(state, like) if contender == "raytrain" else None
    usual = statistics.median(timed_step() for _ in range(5))
    results = []
    for step in range(rounds + 1):
        folder = tempfile.mkdtemp()
        try:
            saver = (
                Raytrain(folder, snapshots)
                if contender.startswith("raytrain")
                else Orbax(folder, contender == "Orbax")
            )
            with PeakMemory() as memory:
                began = time.perf_counter()
                saver.save(step, state)
                timed_step()  # A save that keeps views of the buffers makes this step copy them.
                blocked = time.perf_counter() - began - usual
                saver.wait()
                saved = time.perf_counter() - began
            began = time.perf_counter()
            restored = jax.block_until_ready(saver.restore(step, like))
            seconds = time.perf_counter() - began
            assert np.array_equal(restored["optim"]["w1"], -np.asarray(state["optim"]["w1"]))
            del restored
            timed_step()
        finally:
            shutil.rmtree(folder)
        results.append((blocked, saved, seconds, memory.rise / size))
    # Times leave out the first round, which loads libraries. Memory is the worst of all rounds,
    # since later ones can reuse what the allocator has kept.
    *times, memories = zip(*results, strict=True)
    figures = [*(statistics.median(column[1:]) for column in times), max(memories)]
    return dict(zip(COLUMNS, figures, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 300, 1000])
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    offline.apply()
    if options.one:
        print(json.dumps(measure(*json.loads(options.one))))
        return

    sizes, arrays, rounds = ((5,), 30, 1) if options.quick else (options.megabytes, 300, 5)
    print(
        f"{arrays} float32 arrays on two CPU devices; medians of {rounds}. "
        "In brackets: / uncompressed Orbax.\n"
    )
    print("| State | Checkpointer | " + " | ".join(COLUMNS.values()) + " |")
    print("|---" * (2 + len(COLUMNS)) + "|")
    for megabytes in sizes:
        baseline = None
        for contender in CONTENDERS:
            task = json.dumps([contender, megabytes, arrays, rounds])
            command = [sys.executable, "-m", "benchmarks.checkpoint", "--one", task]
            figures = json.loads(subprocess.check_output(command).splitlines()[-1])
            baseline = baseline or figures
            cells = [
                f"{value:.2f}" + ("" if name == "memory" else f" ({value / baseline[name]:.2f}x)")
                for name, value in figures.items()
            ]
            print(f"| {megabytes} MB | {contender} | " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
