"""A loop of one's own, whose `val_loss` is lowest when its count is 6."""

import jax.numpy as jnp

import raytrain as rt


def train(run, stride, logs_itself, finishes_at):
    count = run.restore(lambda: jnp.zeros(()))
    for _ in run.steps():
        count = count + stride
        print(f"counted to {int(count)}")
        run.commit(count, loss=-count, val_loss=(count - 6) ** 2)
        if count == finishes_at and run.rank == 0:
            run._stepper.ctx.finish("rank 0 has had enough")  # As a hook may.
        if logs_itself:
            run.log(val_loss=(int(count) - 6) ** 2)


def make_config():
    return rt.Config(
        job=rt.JobConfig(project="p", group="loops", name="counter"),
        loop=rt.lazy(train, stride=1, logs_itself=False, finishes_at=0),
        cluster=rt.ClusterConfig(accelerator="cpu"),
        trainer=rt.TrainerConfig(max_iter=12, logging_iter=1),
        checkpoint=rt.CheckpointConfig(save_iter=2, best_metric="val_loss"),
    )
