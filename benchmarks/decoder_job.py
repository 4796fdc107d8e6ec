"""The job of `benchmarks.decoder`: the model of jobs/gpt.py, on random tokens."""

import itertools
import json
import statistics
import time
from pathlib import Path

import numpy as np

import raytrain as rt


class Rate(rt.Callback):
    """Writes the steps a second, by the median step after the second, beside the run's project."""

    def on_train_start(self, ctx):
        self.times = []

    def on_training_step_end(self, ctx):
        float(ctx.metrics["loss"])  # Waits for the step.
        self.times.append(time.perf_counter())

    def on_train_end(self, ctx):
        steps = [after - before for before, after in itertools.pairwise(self.times[1:])]
        rate = 1 / statistics.median(steps) if steps else None
        Path(ctx.config.job.root, "rate.json").write_text(json.dumps(rate))


def tokens(length):
    return rt.ArraySource(tokens=np.random.default_rng(0).integers(0, 256, (64, length), np.int32))


def make_config():
    return rt.Config(
        job=rt.JobConfig(project="p", group="g", name="decoder"),
        model=rt.lazy(rt.build_model, task="causal-language-model", type="llama", scan_layers=True),
        dataloader_train=rt.DataConfig(source=rt.lazy(tokens, length=64), batch_size=16),
        model_parallel=rt.ModelParallelConfig(fsdp=-1),
        cluster=rt.ClusterConfig(accelerator="cpu"),
        trainer=rt.TrainerConfig(callbacks={"rate": rt.lazy(Rate)}),
    )
