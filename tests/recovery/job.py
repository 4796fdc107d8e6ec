"""A small job that misbehaves on cue. `$SCRIPT` lists [hook, step, rank, action] as JSON."""

import contextlib
import ctypes
import json
import os
import signal
import time
from pathlib import Path

import toy

import raytrain as rt

STEPS = 40


class Tally(rt.Callback):
    """Its state is right only if every step's hooks count exactly once."""

    total = 0

    def state_dict(self):
        return {"total": self.total}

    def on_training_step_end(self, ctx):
        self.total += ctx.step
        ctx.log(total=self.total, batch=ctx.batch_fingerprint)


class Script(rt.Callback):
    """Each cue fires once, unless its action ends in "!". A step of None means any."""

    def __init__(self, cues, folder):
        self.cues, self.folder, self.pause = cues, Path(folder), 0
        for hook in {"on_training_step_end", *(cue[0] for cue in cues)}:
            setattr(self, hook, lambda ctx, hook=hook: self.act(hook, ctx))

    def act(self, hook, ctx):
        time.sleep(self.pause if hook == "on_training_step_end" else 0)
        for number, (when, step, rank, action) in enumerate(self.cues):
            done = self.folder / f"fired-{number}"
            if (when, rank or 0) != (hook, ctx.rank if rank is not None else 0):
                continue
            waits = (
                action.startswith("then_") and not (self.folder / f"fired-{number - 1}").exists()
            )
            if step in (None, ctx.step) and not waits and (action[-1] == "!" or not done.exists()):
                (draft := self.folder / f"draft-{os.getpid()}").write_text(str(os.getpid()))
                draft.rename(done)
                getattr(self, action.removeprefix("then_").rstrip("!"))(ctx, number)

    def die(self, ctx, number):
        os.kill(os.getpid(), signal.SIGKILL)

    def die_once_computed(self, ctx, number):
        """The other ranks have then begun this step too, so they are through the one before."""
        import jax

        jax.block_until_ready(ctx.engine.state)
        self.die(ctx, number)

    def die_on_bad_node(self, ctx, number):
        if os.environ.get("BAD_NODE"):
            os.abort()

    def die_in_snapshot(self, ctx, number):
        from raytrain.snapshot.capture import _Share

        def copy_half(share, leaves, memory):
            memory[:64] = bytes(64)
            self.die(ctx, number)

        _Share.copy = copy_half
        self.pause = 0.2

    def snapshot_every_fourth(self, ctx, number):
        snapshots = ctx.engine.snapshots
        snapshots.is_due = lambda step: snapshots._last is None or step - snapshots._last == 4

    def flip_all(self, ctx, number, copies=True):
        for buffer, label in held(ctx):
            if copies or not label.part.is_copy:
                buffer.view()[0] ^= 1

    def flip_all_and_die(self, ctx, number):
        self.flip_all(ctx, number)
        self.die(ctx, number)

    def flip_own_and_die(self, ctx, number):
        self.flip_all(ctx, number, copies=False)
        self.die(ctx, number)

    def flip_newest(self, ctx, number):
        while not any(label.part.snapshot.step == ctx.step for _, label in held(ctx)):
            time.sleep(0.01)
        self.flip_all(ctx, number, copies=False)

    def await_copy(self, ctx, number):
        """Until this host has its neighbour's part of the step before, in the first attempt."""
        while ctx.engine.source == "fresh" and not any(
            label.part.is_copy and label.part.snapshot.step >= ctx.step - 1
            for _, label in held(ctx)
        ):
            time.sleep(0.01)

    def use_ray_as_a_fork(self, ctx, number):
        import psutil
        import ray

        assert "raytrain.host.fork_server" in psutil.Process().parent().cmdline()
        assert ray.get_runtime_context().get_actor_id()
        task = ray.remote(num_cpus=0)(lambda: "jax" in __import__("sys").modules)
        assert ray.get(task.remote()) is False

    def freeze(self, ctx, number):
        os.kill(os.getpid(), signal.SIGSTOP)

    def fail(self, ctx, number):
        raise ArithmeticError("a bug of the user's")

    def refuse(self, ctx, number):
        raise rt.ConfigError("a mistake of the user's")

    def run_out_of_memory(self, ctx, number):
        import jax.numpy as jnp

        jnp.ones(2**46, jnp.uint8).block_until_ready()

    def hold_gil(self, ctx, number):
        ctypes.PyDLL(None).sleep(int(ctx.config.recovery.freeze_timeout) + 2)

    def block_data(self, ctx, number):
        from raytrain.data.loader import TrainLoader

        TrainLoader.__next__ = lambda loader: blocked_forever()

    def block_restore(self, ctx, number):
        from raytrain.snapshot.source import SnapshotSource

        SnapshotSource.header = lambda source: blocked_forever()

    def dawdle(self, ctx, number):
        """Leaves time for snapshots to be stored and for orders to arrive."""
        self.pause = 0.5

    def wait(self, ctx, number):
        while not (self.folder / f"go-{number}").exists():
            time.sleep(0.01)

    def await_storage(self, ctx, number):
        """Until the driver knows of the last save. It repeats one that a fault may have cut."""
        await_event(ctx, "checkpoint", ctx.step // 10 * 10)

    def await_snapshot(self, ctx, number):
        """Until a snapshot is whole, so that the next restore is from one."""
        await_event(ctx, "snapshots")

    def edit_job(self, ctx, number):
        for name in ("job.py", "toy.py"):
            with contextlib.suppress(OSError):
                (self.folder / name).write_text("raise SystemExit('the edited file was imported')")


def held(ctx):
    """The buffers of this host's keeper that hold a part, each with its label."""
    buffers = ctx.engine.link.snapshot_sink._buffers
    return [(buffer, label) for buffer in buffers if (label := buffer.label)]


def await_event(ctx, kind, step=0):
    from raytrain.records.history import read_events

    while not any(
        e["event"] == kind and e.get("step", 0) >= step for e in read_events(ctx.run_dir)
    ):
        time.sleep(0.1)


def blocked_forever():
    time.sleep(3600)


def make_config():
    script = rt.lazy(Script, cues=json.loads(os.environ["SCRIPT"]), folder=os.environ["CUES"])
    return rt.Config(
        job=rt.JobConfig(project="p", group="g", name="run"),
        model=rt.lazy(toy.net),
        loss=toy.loss,
        scheduler=rt.SchedulerConfig(scheduler_type="cosine", learning_rate=0.01, steps=STEPS),
        dataloader_train=rt.DataConfig(source=rt.lazy(toy.Points), batch_size=16),
        dataloader_val=rt.DataConfig(
            source=rt.lazy(toy.Points, size=32, poisoned=False), batch_size=16
        ),
        model_parallel=rt.ModelParallelConfig(fsdp=-1),
        cluster=rt.ClusterConfig(hosts=2, accelerator="cpu"),
        trainer=rt.TrainerConfig(
            max_iter=STEPS,
            logging_iter=1,
            validation_iter=15,
            callbacks={"tally": rt.lazy(Tally), "script": script},
        ),
        ema=rt.PowerEMAConfig(enabled=True),
        checkpoint=rt.CheckpointConfig(save_iter=10),
    )
