"""An error in a hook, a validation or the data costs no trained step."""

import dataclasses
import shutil
import sys

import jax
import numpy as np
import pytest

import raytrain as rt
from raytrain.run.checkpoints import checkpoints_location, committed_steps, read_manifest
from raytrain.trainer.loop import train
from tests.snapshot.memory_keepers import Folder
from tests.trainer.support import LINK, job, numbers

pytestmark = pytest.mark.slow

LAST = 4
FAULT = {}
AT_THE_START = ["on_train_start", "on_training_step_start"]
AT_THE_END = [
    "on_training_step_batch_end",
    "on_training_step_end",
    "on_validation_start",
    "on_validation_step_end",
    "on_validation_end",
    "on_log",
    "on_save_checkpoint_start",
    "on_save_checkpoint",
    "on_save_checkpoint_end",
    "on_save_checkpoint_success",
    "on_train_end",
    "on_app_end",
]


def failing(hook):
    def method(self, ctx):
        if FAULT.get(hook) == ctx.step:
            raise FAULT.get("error", ZeroDivisionError)("on purpose")

    return method


Failing = type("Failing", (rt.Callback,), {h: failing(h) for h in [*AT_THE_END, *AT_THE_START]})


class Counting(rt.Callback):
    def __init__(self):
        self.calls = []

    def state_dict(self):
        return {"calls": self.calls}

    def on_training_step_start(self, ctx):
        self.calls.append(f"start {ctx.step}")

    def on_training_step_end(self, ctx):
        self.calls.append(f"end {ctx.step}")

    def on_validation_end(self, ctx):
        self.calls.append(f"validated {ctx.step}")


@pytest.fixture(autouse=True)
def no_fault():
    FAULT.clear()


def make(root, **fields):
    callbacks = {"counting": rt.lazy(Counting), "failing": rt.lazy(Failing)}
    defaults = {
        "trainer": {"max_iter": LAST, "validation_iter": 2, "callbacks": callbacks},
        "dataloader_val": rt.DataConfig(source=rt.lazy(numbers, size=4), batch_size=4),
        "checkpoint": rt.CheckpointConfig(save_iter=None),
    }
    return job(root, size=24, **defaults | fields)


def run(config, **link):
    return train(config, dataclasses.replace(LINK, **link), jax.devices()[:1])


def saved(config):
    return committed_steps(checkpoints_location(config))


def ending(config):
    manifest = read_manifest(checkpoints_location(config) / LAST)
    return manifest["arrays"], manifest["meta"] | {"config": None}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    FAULT.clear()
    run(config := make(tmp_path_factory.mktemp("undisturbed")))
    assert ending(config)[1]["settled"]
    return ending(config)


def test_every_hook_may_fail_in_turn_and_the_run_ends_the_same(tmp_path, undisturbed):
    config = make(tmp_path)
    midway = [("on_training_step_end", 1), ("on_validation_end", 2), ("on_training_step_start", 3)]
    for hook, step in [*midway, *((hook, LAST) for hook in AT_THE_END[1:9])]:
        FAULT.clear()
        FAULT[hook] = step
        with pytest.raises(ZeroDivisionError):
            run(config)
        assert saved(config)[-1] == step, hook
    FAULT.clear()
    run(config)
    assert ending(config) == undisturbed


@pytest.mark.parametrize(
    "hook",
    [
        hook if n in (0, 10) else pytest.param(hook, marks=pytest.mark.external)
        for n, hook in enumerate(AT_THE_END)
    ],
)
def test_a_launch_that_fails_in_a_last_hook_leaves_the_last_step(tmp_path, undisturbed, hook):
    FAULT[hook] = LAST
    with pytest.raises(rt.RunFailed):
        rt.launch(config := make(tmp_path), local=True)
    assert saved(config) == [LAST]
    FAULT.clear()
    assert "val/loss" in rt.launch(config, local=True).metrics
    assert ending(config) == undisturbed


class Killed(BaseException):
    """Stands for the death of the process: nothing catches it."""


def test_the_last_step_is_committed_before_a_validation_that_kills_the_process(tmp_path):
    FAULT.update(on_validation_start=LAST, error=Killed)
    with pytest.raises(Killed):
        run(config := make(tmp_path))
    assert saved(config) == [LAST]


def test_a_retry_saves_the_step_that_failed_before_its_hooks(tmp_path):
    FAULT.update(on_training_step_end=3, error=Killed)
    with pytest.raises(Killed):
        run(config := make(tmp_path), failed_step=3)
    assert saved(config) == [3]


def test_a_hook_that_fails_on_a_recovery_does_not_cost_the_snapshot(tmp_path):
    FAULT.update(on_training_step_end=3, error=Killed)
    with pytest.raises(Killed):
        link = {"snapshot_sink": Folder(tmp_path), "snapshot_room": 2**20, "snapshot_interval": 9}
        run(config := make(tmp_path), **link)
    FAULT.update(on_train_start=1, error=ZeroDivisionError)
    with pytest.raises(ZeroDivisionError):
        run(config, snapshot_source=Folder(tmp_path))
    assert saved(config) == [1]


def test_an_example_that_cannot_be_read_costs_no_step(tmp_path):
    source = rt.lazy(lambda: [*numbers(8), "text", *numbers(3)])
    data = rt.DataConfig(source=source, batch_size=4, shuffle=False)
    with pytest.raises(rt.ConfigError, match="Example 8"):
        run(config := make(tmp_path, dataloader_train=data))
    assert saved(config) == [2]


class Quitter(rt.Callback):
    def on_training_step_end(self, ctx):
        if ctx.step == 2:
            sys.exit(0)


def test_sys_exit_in_a_hook_fails_the_launch_and_costs_no_step(tmp_path):
    config = job(tmp_path, trainer={"callbacks": {"quit": rt.lazy(Quitter)}})
    with pytest.raises(rt.RunFailed, match=r"called sys.exit\(0\)"):
        rt.launch(config, local=True)
    assert saved(config) == [2]


def test_a_launch_that_finds_the_last_step_saved_does_not_claim_to_have_trained(tmp_path, capfd):
    config = job(tmp_path)
    run_dir = rt.launch(config, local=True).run_dir
    assert "trained nothing" not in capfd.readouterr().out
    shutil.rmtree(f"{run_dir}/records")
    rt.launch(config, local=True)
    assert "trained nothing" in capfd.readouterr().out


def in_pairs(model, batch):
    return (batch * model.w[...]).reshape(2, -1, 2).mean()


@pytest.mark.parametrize(
    ("examples", "size"), [([np.ones(3, np.float32)] * 4, 4), (numbers(7), 3)], ids=["all", "last"]
)
def test_a_validation_batch_that_does_not_fit_fails_before_step_1(tmp_path, examples, size):
    sets = {"odd": rt.DataConfig(source=rt.lazy(lambda: examples), batch_size=4)}
    sent = []
    with pytest.raises((TypeError, ValueError), match=f"batch of {size} from dataloader_val.odd"):
        run(
            job(tmp_path, loss=in_pairs, dataloader_val=sets),
            send=lambda kind, **fields: sent.append(kind),
        )
    assert "ready" not in sent


def test_a_hook_may_still_make_a_validation_batch_fit(tmp_path, warnings):
    class Cropping(rt.Callback):
        def on_validation_step_start(self, ctx):
            ctx.batch = ctx.batch[:, :2]

    wide = rt.DataConfig(source=rt.lazy(lambda: np.ones((4, 3), np.float32)), batch_size=4)
    config = job(tmp_path, dataloader_val=wide, trainer={"callbacks": {"c": rt.lazy(Cropping)}})
    assert "val/loss" in run(config).metrics
    assert len(warnings) == 1 and "on_validation_step_start" in warnings[0]
