"""`ctx.finish`, `rt.EarlyStopping`, the saves of `keep_best`, and a length in epochs."""

import json
import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import raytrain as rt
from raytrain.data.length import in_steps
from raytrain.run import lease
from raytrain.run.comparison import list_runs
from raytrain.run.status import read_status
from tests.trainer.support import history, job, numbers

VALLEY = Path(__file__).parents[1] / "commands/valley.py"
PATIENCE = "+trainer.callbacks.early={_target_: raytrain.EarlyStopping, patience: 2}"
VALIDATED = {
    "dataloader_val": rt.DataConfig(source=rt.lazy(numbers, size=4), batch_size=4),
    "trainer": {"validation_iter": 1},
}


def ending(values, metric="val/loss", **options):
    """The step at which it finishes, with a new callback at each step, as after a recovery."""
    reasons, state = [], {}
    for step, value in enumerate(values, 1):
        ctx = SimpleNamespace(config=job(**VALIDATED), step=step, finish=reasons.append)
        ctx.record = {"step": step} | ({} if value is None else {metric: value})
        callback = rt.EarlyStopping(metric, **options)
        callback.load_state_dict(state)
        callback.on_train_start(ctx)
        callback.on_log(ctx)
        state = json.loads(json.dumps(callback.state_dict()))
        if reasons:
            return step


def test_patience():
    assert ending([3, 2, 2, None, 1, 5, None, 1, 0], patience=2) == 8
    assert ending([3, 2.95, 2.91, 2.8, 2.75], patience=3, min_delta=0.1) is None
    assert ending([3, 2.95, 2.91], patience=2, min_delta=0.1) == 3
    assert ending([1, 2, 1], "val/accuracy", patience=1) == 3
    assert ending([math.nan, 1, -math.inf, math.nan], patience=2) == 4


def test_a_callback_that_could_never_stop_or_would_stop_wrongly_says_so(warnings):
    with pytest.raises(rt.ConfigError, match="mode='min' or 'max'"):
        ending([1], "val/size")
    with pytest.raises(rt.ConfigError, match="does not validate"):
        rt.EarlyStopping().on_train_start(SimpleNamespace(config=job()))
    ctx = SimpleNamespace(config=job(**VALIDATED), step=1, record={"val/loss": 1.0})
    (callback := rt.EarlyStopping("val_loss")).on_train_start(ctx)
    callback.on_log(ctx)
    assert "Did you mean 'val/loss'" in warnings[0]
    (callback := rt.EarlyStopping("reward")).on_train_start(ctx)
    callback.on_log(ctx)
    callback.on_train_end(ctx)
    assert "'reward', which was never logged" in warnings[1]


class Interrupter(rt.Callback):
    def __init__(self, hook, step, action):
        def act(ctx):
            if ctx.step == step:
                ctx.finish("enough") if action == "finish" else 1 / 0

        setattr(self, hook, act)


def valley(root, *overrides, **callbacks):
    config = rt.load_config(VALLEY, [f"job.root={root}", *overrides])
    own = {n: rt.lazy(Interrupter, hook=h, step=s, action=n) for n, (h, s) in callbacks.items()}
    return config.replace(
        trainer=config.trainer.replace(callbacks={**config.trainer.callbacks, **own})
    )


@pytest.mark.slow
@pytest.mark.parametrize("hook", ["on_training_step_batch_end", "on_training_step_end"])
def test_a_finish_makes_its_step_the_last_even_if_that_was_saved_or_fails(tmp_path, hook):
    words = "trainer.logging_iter=4", "checkpoint.save_iter=5"
    with pytest.raises(rt.RunFailed):
        rt.launch(
            valley(tmp_path, *words, finish=(hook, 5), fail=("on_validation_end", 5)), local=True
        )
    # A restore repeats on_training_step_end, but not the hook before the step is stored.
    again = {"finish": (hook, 5)} if hook == "on_training_step_end" else {}
    result = rt.launch(valley(tmp_path, *words, **again), local=True)
    assert (result.step, result.metrics["val/loss"]) == (5, 1)
    assert {"loss", "val/loss"} <= history(result.run_dir)[5].keys()
    assert read_status(result.run_dir)["finish_reason"] == "enough"
    assert rt.launch(valley(tmp_path, *words, "trainer.max_iter=30"), local=True) == result
    assert read_status(result.run_dir)["launches"] == 2


@pytest.mark.slow
def test_the_best_steps_and_the_patience_outlast_a_relaunch(tmp_path):
    words = PATIENCE, "checkpoint.keep_best=2", "dataloader_val.source.value=5.5"
    with pytest.raises(rt.RunFailed):
        rt.launch(valley(tmp_path, *words, fail=("on_validation_end", 8)), local=True)
    run = rt.launch(valley(tmp_path, *words), local=True).run_dir
    assert read_status(run)["checkpoints"] == [4, 6, 10]
    assert rt.load_params(f"{run}/checkpoints/best")["w"][0] == 6
    assert (
        rt.launch(
            valley(tmp_path, *words, "job.name=on", "trainer.max_iter=30"), local=True, resume=run
        ).step
        == 14
    )


@pytest.mark.slow
def test_saves_between_validations_do_not_pile_up_beside_the_best(tmp_path, warnings):
    words = "checkpoint.keep_best=1", "checkpoint.save_iter=3", "trainer.logging_iter=100"
    run = rt.launch(valley(tmp_path, *words, "trainer.max_iter=16"), local=True).run_dir
    assert read_status(run)["checkpoints"] == [6, 16]
    assert not [warning for warning in warnings if "keep_best" in warning]


def test_a_stored_run_that_ended_early_opens_and_stays_finished(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "_next_change", lambda *arguments: None)  # The fixture has none.
    run = shutil.copytree(
        Path(__file__).parents[1] / "fixtures/early-end-1/run", tmp_path / "p/g/valley"
    )
    assert "of step 6" in read_status(str(run))["finish_reason"]
    assert list_runs(str(run))[0]["best"]["val/loss"] == {"mode": "min", "step": 6, "value": 0}
    assert rt.load_params(run / "checkpoints/best")["w"][0] == 6
    assert rt.launch(valley(tmp_path, "trainer.max_iter=30"), local=True).step == 10


def test_epochs_and_a_schedule_take_their_steps_from_the_data():
    decay = rt.SchedulerConfig(scheduler_type="cosine", warmup_steps=2)
    config = job(size=100, batch_size=10, scheduler=decay, trainer={"max_iter": None})
    for epochs, steps in ((1.1, 11), (0.25, 3), (3, 30)):
        found = in_steps(config.override(f"trainer.max_epochs={epochs}"))
        assert (found.trainer.max_iter, found.scheduler.steps) == (steps, steps)
    assert in_steps(config.override("trainer.max_iter=7")).scheduler.steps == 7
    by_epochs = config.override("trainer.max_iter=7").override("trainer.max_epochs=1")
    assert in_steps(by_epochs).trainer.max_iter == 10
    assert in_steps(by_epochs.override("trainer.max_iter=3")).trainer.max_iter == 3
    stream = rt.DataConfig(
        source=rt.lazy(rt.Stream, make=lambda shard, shards: [shard], shards=1), batch_size=1
    )
    with pytest.raises(rt.ConfigError, match="known length"):
        in_steps(config.override("trainer.max_epochs=1").replace(dataloader_train=stream))
    for overrides, message in [
        ([], "scheduler.steps: is needed"),
        (["trainer.max_iter=2"], "must be less than steps"),
        (["trainer.max_iter=5", "trainer.max_epochs=1"], "Set only one"),
    ]:
        with pytest.raises(rt.ConfigError, match=message):
            config.override(*overrides)
