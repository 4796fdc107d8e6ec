"""A job whose validation loss falls until step 6, and then rises: its weight passes the target."""

import os
import signal
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax

import raytrain as rt


def weight(key, size=1):
    return {"w": jnp.zeros(size)}


def targets(value, size):
    return [np.float32(value)] * size


def loss(model, batch, train):
    """Each step adds the learning rate to the weight."""
    w = model["w"].mean()
    value = -w if train else ((w - batch) ** 2).mean()
    return value, {"rows": rt.Sum(len(batch)), "w": w}


class Talker(rt.Callback):
    """Prints each step. At step `at` the last rank does `what`: once, unless that ends in "!".

    After step `hold_after`, a run waits for as long as there is a file `hold-NAME`.
    """

    def __init__(self, what, at, hold_after):
        self.what, self.at, self.hold_after, self.flag = what, at, hold_after, Path("fired")

    def on_training_step_end(self, ctx):
        print(f"rank {ctx.rank} did step {ctx.step}")
        while ctx.step == self.hold_after and Path(f"hold-{ctx.config.job.name}").exists():
            Path("held").touch()
            time.sleep(0.1)
        if (ctx.step, ctx.rank) != (self.at, ctx.world_size - 1):
            return
        if self.what.endswith("!") or not self.flag.exists():
            self.flag.write_text(str(os.getpid()))
            if self.what.startswith("raise"):
                raise ArithmeticError("a bug of the user's")
            os.write(2, b"native last words\n")
            os.kill(os.getpid(), signal.SIGSEGV)


class SlowAtSix(rt.Checkpointer):
    """Does not begin to write step 6 before `Talker` has crashed a worker."""

    def _save(self, step, *arguments):
        if step == 6 and not Path("fired").exists():
            time.sleep(3600)
        super()._save(step, *arguments)


def make_config():
    return rt.Config(
        job=rt.JobConfig(project="p", group="g", name="valley"),
        model=rt.lazy(weight, size=2),
        loss=loss,
        optimizer=rt.lazy(optax.sgd),
        scheduler=rt.SchedulerConfig(learning_rate=2.0),
        dataloader_train=rt.DataConfig(source=rt.lazy(targets, value=0, size=10), batch_size=4),
        dataloader_val=rt.DataConfig(source=rt.lazy(targets, value=6, size=4), batch_size=4),
        cluster=rt.ClusterConfig(accelerator="cpu"),
        trainer=rt.TrainerConfig(
            max_iter=12,
            logging_iter=1,
            validation_iter=2,
            callbacks={"talker": rt.lazy(Talker, what="", at=0, hold_after=0)},
        ),
    )
