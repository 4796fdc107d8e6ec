"""`rt.Run`: steps, metrics, endings, and the errors for misuse."""

import inspect
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import raytrain as rt
from raytrain.engine.executables import Executables
from raytrain.export.command import export_checkpoint
from raytrain.protocol import messages
from raytrain.run.checkpoints import checkpoints_location, committed_steps
from raytrain.supervisor.faults import Status, find_overrun
from tests.loop.support import attempt, doubling, job, ones
from tests.trainer.support import history, numbers


def saved(config):
    return committed_steps(checkpoints_location(config))


def test_a_launch_logs_saves_ranks_and_resumes(tmp_path):
    class Fingerprints(rt.Callback):
        def on_training_step_end(self, ctx):
            ctx.log(marked=ctx.batch_fingerprint is not None)

    def loop(run):
        state = run.restore(lambda: {"sum": jnp.zeros(()), "count": 0})
        step = run.jit(
            lambda s, b: {"sum": s["sum"] + b.sum(), "count": s["count"] + 1}, donate_argnums=0
        )
        for batch in run.steps():
            assert batch.shape == (4, 2) and batch.sharding.shard_shape((4, 2)) == (2, 2)
            state = step(state, batch)
            run.commit(state, {"state": {"sum": state["sum"]}}, note="text")
            run.log({"val/loss": abs(run.step - 2)})
        run.log(read_back=int(rt.load_state(run.run_dir)["count"]))

    data = rt.DataConfig(source=rt.lazy(numbers, size=16), batch_size=4, shuffle=False)
    config = job(
        tmp_path,
        loop,
        devices=2,
        trainer={"logging_iter": 2, "callbacks": {"marks": rt.lazy(Fingerprints)}},
        dataloader_train=data,
        checkpoint=rt.CheckpointConfig(save_iter=1, keep_best=1),
    )
    assert rt.launch(config, local=True).metrics == {"state/sum": 2 * sum(range(12))}
    result = rt.launch(config.override("trainer.max_iter=4"), local=True)
    logged = history(result.run_dir)
    assert [row.get("state/sum") for row in logged.values()] == [None, 56, 132, 240]
    assert logged[4] == {
        "step": 4,
        "state/sum": 240,
        "note": "text",
        "marked": True,
        "val/loss": 2,
        "read_back": 4,
    }
    assert saved(config) == [2, 4]
    with pytest.raises(rt.ConfigError, match=r"Read it with rt\.load_state"):
        export_checkpoint(result.run_dir, tmp_path / "export")


@pytest.mark.parametrize("save_iter", [None, 2])
def test_finish_is_for_good_and_a_break_is_not(tmp_path, save_iter):
    def loop(run, finishes):
        state = run.restore(ones)
        for _ in run.steps():
            run.commit(state := {"w": state["w"] * 2})
            if run.step % 2 == 0 and finishes:
                run.finish()
            elif run.step % 2 == 0:
                break

    for finishes, ends in ((True, [2, 2]), (False, [2, 4])):
        config = job(
            tmp_path / str(finishes),
            rt.lazy(loop, finishes=finishes),
            steps=None,
            checkpoint=rt.CheckpointConfig(save_iter=save_iter),
        )
        assert [rt.launch(config, local=True).step for _ in ends] == ends
        assert attempt(config)[0].step == (2 if finishes else 6), "A recovery decides alike."


def test_a_loop_that_swallows_the_stop_still_stops(tmp_path):
    def loop(run):
        state = run.restore(ones)
        for _ in run.steps():
            try:  # noqa: SIM105
                run.commit(state)
            except BaseException:
                pass

    outcome, _ = attempt(config := job(tmp_path, loop), stop_at=1)
    assert (outcome.reason, outcome.step, saved(config)) == ("stop", 1, [1])


def test_an_ordinary_commit_reads_nothing_from_the_devices(tmp_path):
    class Watched:
        reads = 0

        def __array__(self, *args, **kwargs):
            Watched.reads += 1
            return np.ones(())

    def loop(run):
        state = run.restore(ones)
        for _ in run.steps():
            before = Watched.reads
            run.commit(state, value=Watched())
            reading.append(Watched.reads > before)

    reading = []
    off = {"logging_iter": 4, "callbacks": {"progress_bar": None}}
    _, sent = attempt(job(tmp_path, loop, steps=5, trainer=off))
    assert reading == [True, False, False, True, True]
    done = [s for m in sent if isinstance(m, messages.StepsDone) for s, _, _ in m.steps]
    assert done == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(("name", "bad"), [("w", np.inf), ("mask", np.nan), ("rate", np.nan)])
def test_a_state_that_has_turned_non_finite_is_not_stored(tmp_path, name, bad):
    def loop(run):
        alike = {name: ones()["w"] for name in ("before", "w", "x")}
        state = run.restore(lambda: alike | {"mask": alike["w"] * -jnp.inf, "rate": 1e300})
        for _ in run.steps():
            run.commit(state := state | {name: state[name] * bad} if run.step == 2 else state)

    config = job(tmp_path, loop, steps=5, checkpoint=rt.CheckpointConfig(save_iter=2))
    attempt(config, stop_at=2)
    with pytest.raises(rt.RunFailed, match=f"By step 4 .* non-finite, in '{name}'\\."):
        attempt(config)
    assert saved(config) == [2]


@pytest.mark.parametrize(("donates", "kept"), [(False, [2]), (True, [])])
def test_an_error_saves_the_last_step_unless_it_was_donated(tmp_path, donates, kept):
    def loop(run):
        state = run.restore(ones)
        step = jax.jit(lambda s: {"w": s["w"] + 1}, donate_argnums=[0] * donates)
        for _ in run.steps():
            run.commit(state := step(state), loss=1 / (2 - run.step))

    with pytest.raises(ZeroDivisionError):
        attempt(config := job(tmp_path, loop))
    assert saved(config) == kept
    with pytest.raises(ZeroDivisionError):
        attempt(config, failed_step=2)  # As the driver retries it.
    assert saved(config) == [2]


def test_tracked_objects_are_saved_as_at_the_commit_and_late_set_up_is_warned_of(
    tmp_path, warnings
):
    def loop(run, breaks_at=None):
        random = run.track("random", np.random.default_rng(0))
        state = run.restore(lambda: {"key": jax.random.key(0), "sum": 0.0})
        # Between the steps, as a loader that is zipped with them is read.
        for drawn, _ in zip(iter(random.random, None), run.steps(), strict=False):
            if run.step == breaks_at:
                break
            run.commit(state := state | {"sum": state["sum"] + drawn})

    attempt(job(tmp_path, rt.lazy(loop, breaks_at=2), steps=5))
    attempt(config := job(tmp_path, loop, steps=5))
    assert rt.load_state(config.job.run_dir)["sum"] == pytest.approx(
        np.random.default_rng(0).random(5).sum()
    )
    assert not warnings

    def set_up_late(run):
        random = run.track("random", np.random.default_rng(0))
        state = run.restore(lambda: {"key": jax.random.key(0), "sum": 0.0})
        random.random()
        for _ in run.steps():
            run.commit(state)

    attempt(job(tmp_path, set_up_late, steps=7))
    assert "'random' changed between run.restore and the first step" in warnings[0]


def test_jit_takes_the_options_of_jax_and_compiles_only_what_is_new(tmp_path, monkeypatch):
    compiled, results, compile_ = [], [], Executables._compile

    def counting(self, lowered):
        compiled.append(re.search(r"@jit_(\w+)", lowered.as_text())[1])
        return compile_(self, lowered)

    def loop(run, factor):
        def scale(state, mode, *, by):
            return {"w": state["w"] * factor * by}, mode

        step = run.jit(scale, static_argnames="mode", donate_argnames="state")
        state = run.restore(ones)
        for _ in run.steps():
            old = state
            state, mode = step(state, "first", by=float(run.step + 1))
            assert mode == "first" and old["w"].is_deleted()
            run.commit(state)
        assert jax.eval_shape(lambda: run.jit(jnp.sum)(np.ones(2))).shape == ()
        results.append(float(state["w"][0]))

    monkeypatch.setattr(Executables, "_compile", counting)
    for factor, steps, compiles in ((2, 2, 1), (2, 3, 1), (5, 4, 2)):
        attempt(job(tmp_path, rt.lazy(loop, factor=factor), steps=steps))
        assert compiled.count("scale") == compiles
    assert results == [8, 48, 960]


def no_restore(run):
    for _ in run.steps():  # here
        pass


def nothing(run):  # here
    pass


def no_commit(run):
    run.restore(ones)
    for _ in run.steps():  # here
        pass


def two_commits(run):
    state = run.restore(ones)
    for _ in run.steps():
        run.commit(state)
        run.commit(state)  # here


def late_track(run):
    run.restore(ones)
    run.track("random", np.random.default_rng())  # here


def untrackable(run):
    run.track("list", [])  # here


def restores_a_value(run):
    run.restore(ones())  # here


def too_wide(run):
    run.restore(lambda: {"count": np.array([2**40])})  # here


def bad_sharding(run):
    run.restore(ones, {"v": jax.P()})  # here


def commits(change, **metrics):
    def loop(run):
        state = run.restore(lambda: ones() | {"name": "a"})
        for _ in run.steps():
            run.commit(change(state), **metrics)  # here

    return loop


def donate(state):
    jax.jit(lambda w: w + 1, donate_argnums=0)(state["w"])
    return state


def reuses_a_donation(run):
    state, step = run.restore(ones), run.jit(lambda s: {"w": s["w"] + 1}, donate_argnums=0)
    for _ in run.steps():
        run.commit(step(state))  # here


@pytest.mark.parametrize(
    ("loop", "words"),
    [
        (no_restore, "run.steps needs a state"),
        (nothing, "returned without calling run.restore"),
        (no_commit, "Step 1 has ended without run.commit"),
        (two_commits, "No step is open"),
        (late_track, "tracked after run.restore"),
        (untrackable, "needs state_dict and load_state_dict"),
        (restores_a_value, "takes a function"),
        (too_wide, "'count' has int64 values that do not fit"),
        (bad_sharding, "shardings has 'v', and the state has not"),
        (commits(lambda s: {"v": s["w"], "name": "a"}), "has gained 'v' and has lost 'w'"),
        (commits(lambda s: s | {"w": s["w"][:1]}), "began as float32[2] and is now float32[1]"),
        (commits(lambda s: s | {"w": s["w"].astype(int)}), "is now int32[2]"),
        (commits(lambda s: s | {"name": "b"}), "'name' has changed, but a str is not stored"),
        (commits(donate), "'w' was donated"),
        (commits(dict, losses=np.ones(3)), "'losses' must be a number"),
        (reuses_a_donation, "was donated to an earlier call"),
    ],
)
def test_misuse_is_named_with_its_line(tmp_path, loop, words):
    source, first = inspect.getsourcelines(loop)
    line = first + next(number for number, text in enumerate(source) if "# here" in text)
    with pytest.raises(rt.ConfigError) as raised:
        attempt(job(tmp_path, loop, trainer={"logging_iter": 100}))
    assert str(raised.value).startswith(f"{__file__}, line {line}: ")
    assert words in str(raised.value) and str(raised.value).count(__file__) == 1


def test_an_exit_is_no_success(tmp_path):
    with pytest.raises(rt.RunFailed, match=r"sys\.exit\(0\).*run\.finish"):
        attempt(job(tmp_path, lambda run: sys.exit(0)))


class Clips(rt.Callback):
    def on_after_backward(self, ctx):
        pass


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"model": rt.lazy(dict)}, "model: is for the built-in trainer"),
        ({"optimizer": rt.AdamWConfig()}, "optimizer: is for"),
        ({"dataloader_val": rt.DataConfig(source=rt.lazy(list), batch_size=1)}, "dataloader_val"),
        ({"trainer": {"grad_accum_iter": 2}}, "trainer.grad_accum_iter: is for"),
        ({"trainer": {"callbacks": {"clips": rt.lazy(Clips)}}}, "on_after_backward would never"),
        ({"loop": lambda run, width: None}, "missing a required argument: 'width'"),
        ({"loop": lambda run: (yield)}, "without `yield`"),
    ],
)
def test_what_a_loop_cannot_use_is_refused(tmp_path, fields, words):
    with pytest.raises(rt.ConfigError, match=words):
        attempt(job(tmp_path, **{"loop": doubling, **fields}))


def test_a_loops_config_survives_json_and_a_changed_loop_is_another_run(tmp_path):
    config = job(tmp_path, doubling, steps=1)
    assert rt.Config.from_json(config.to_json()) == config
    rt.launch(config, local=True)
    with pytest.raises(rt.ConfigError, match=r"different config:\s+loop"):
        rt.launch(config.replace(loop=nothing), local=True)


def test_state_on_each_rank_rules_out_an_elastic_size(tmp_path):
    config = job(tmp_path, lambda run: run.track("random", np.random.default_rng()))
    config = config.replace(cluster=config.cluster.replace(hosts=2, min_hosts=1))
    with pytest.raises(rt.ConfigError, match=r"Remove cluster\.min_hosts"):
        attempt(config)


@pytest.mark.parametrize(
    ("phase", "step", "has_begun_next", "went_on"),
    [
        ("step", 4, False, False),
        ("committed", 5, False, False),
        ("step", 5, True, False),  # Both may break at the top of the loop.
        ("step", 5, False, True),
        ("data", 5, False, True),
        ("wait", 5, False, False),
        ("wait", 6, True, True),
    ],
)
def test_the_driver_sees_a_rank_go_past_anothers_end(phase, step, has_begun_next, went_on):
    statuses = {0: Status("wait", 5, 0, 0), 1: Status(phase, step, 0, 0)}
    ended = {0: messages.LoopEnded(5, has_begun_next, "job.py, line 3")}
    assert bool(find_overrun(statuses, ended)) == went_on


@pytest.mark.parametrize(
    ("phase", "step", "went_on"),
    [("step", 5, True), ("wait", 5, True), ("step", 4, False), ("committed", 5, False)],
)
def test_a_stall_in_the_step_that_another_rank_has_left_names_that_rank(phase, step, went_on):
    statuses = {0: Status("wait", 5, 0, 0), 1: Status(phase, step, 0, 0)}
    fault = find_overrun(statuses, {0: messages.LoopEnded(5, True, "job.py, line 3")}, True)
    assert bool(fault and "line 3: Rank 0 ended its loop after step 5" in fault.cause) == went_on


def test_a_python_number_that_differs_between_the_ranks_is_not_stored(tmp_path):
    def loop(run):
        state = run.restore(lambda: ones() | {"count": 0, "rank": 0})
        run._engine.gather = lambda sums: [sums, sums, sums | {"rank": sums["rank"] + 1}]
        for _ in run.steps():
            run.commit(state)

    config = job(tmp_path, loop, steps=1)
    with pytest.raises(
        rt.ConfigError, match="'rank' has one value on rank 0 and another on rank 2"
    ):
        attempt(config)
    assert saved(config) == []
