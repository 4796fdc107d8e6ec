"""A tiny job whose data is in the folder that each node's `$DATA` names."""

import ctypes
import os

from flax import nnx

import raytrain as rt


def model(rngs):
    return nnx.Embed(256, 8, rngs=rngs)


def loss(model, batch):
    return model(batch["tokens"]).mean()


def source(names="ab"):
    print("Opening the data.")
    if "CRASH" in os.environ:
        ctypes.string_at(0)
    return rt.TokenSource([f"{os.environ['DATA']}/{name}.npy" for name in names], length=8)


def make_config():
    print("Loading the job.")
    return rt.Config(
        job=rt.JobConfig(project="p", group="g", name="run"),
        model=rt.lazy(model),
        loss=loss,
        optimizer=rt.AdamWConfig(),
        scheduler=rt.SchedulerConfig(learning_rate=1e-3),
        dataloader_train=rt.DataConfig(source=rt.lazy(source), batch_size=40),
        dataloader_val={"b": rt.DataConfig(source=rt.lazy(source, names="b"), batch_size=40)},
        trainer=rt.TrainerConfig(max_iter=2),
    )
