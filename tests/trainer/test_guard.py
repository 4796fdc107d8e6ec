"""Bad numbers never reach the state."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import raytrain as rt
from raytrain.records.history import read_events
from raytrain.run.checkpoints import checkpoints_location, committed_steps
from raytrain.trainer.update.guard import SPIKE_WARMUP, Verdict
from tests.trainer.support import (
    RATE,
    Noisy,
    Steps,
    assert_same_bits,
    constant,
    job,
    numbers,
    product,
    squared,
)

pytestmark = pytest.mark.slow


def learned(state):
    return state.params, state.buffers, state.opt_state, state.hooks


def test_a_bad_loss_gradient_or_statistic_changes_only_the_counters():
    def loss(model, batch):
        x, (in_loss, in_gradient, in_statistic) = batch["x"], batch["harm"][0]
        value = squared(model, x)
        model.norm.var[...] += in_statistic
        # The root's slope at 0 is infinite.
        return value + in_loss + jnp.sqrt(model.head.bias[0] * 0 + 1 - in_gradient)

    def batch(*harm):
        return {"x": np.stack(numbers(4)), "harm": np.float32([harm] * 4)}

    ema = rt.EMAConfig(enabled=True, beta=0.5)
    steps = Steps(job(model=rt.lazy(Noisy), loss=loss, optimizer=rt.AdamWConfig(), ema=ema))
    assert steps(batch(0, 0, 0)).verdict == Verdict.APPLIED
    before = steps.state
    for harm in ((np.nan, 0, 0), (np.inf, 0, 0), (0, 1, 0), (0, 0, np.inf)):
        assert steps(batch(*harm)).verdict == Verdict.NON_FINITE, harm
    after = steps.state
    assert_same_bits(learned(after), learned(before))
    assert (after.step, after.schedule_step) == (5, 5)


class Spoil(rt.Callback):
    def on_before_optimizer_step(self, ctx):
        return dataclasses.replace(ctx, grads=jax.tree.map(lambda g: g * jnp.nan, ctx.grads))


def test_a_hook_cannot_spoil_the_weights():
    steps = Steps(job(trainer={"callbacks": {"spoil": rt.lazy(Spoil)}}))
    assert steps(constant(1)).verdict == Verdict.NON_FINITE
    assert steps.state.params["w"].tolist() == [1, 1]


def test_spikes_are_skipped_after_the_warm_up_and_do_not_raise_the_bar():
    steps = Steps(job(recovery=rt.RecoveryConfig(spike_factor=5)))
    usual = [1, 9, *[1] * (SPIKE_WARMUP - 2)]
    verdicts = [steps(constant(size)).verdict for size in (*usual, 100, 20, 2)]
    assert verdicts == [Verdict.APPLIED] * SPIKE_WARMUP + [Verdict.SPIKE] * 2 + [Verdict.APPLIED]
    assert steps.state.params["w"][0] == 1 - RATE * (sum(usual) + 2)


def test_the_loss_scale_backs_off_grows_and_saves_small_gradients():
    scaler = {"enabled": True, "init_scale": 2.0**16, "growth_interval": 2}
    steps = Steps(job(trainer={"compute_dtype": "float16", "grad_scaler_args": scaler}))
    found = [steps(constant(size)) for size in (1, 1, 2**-30, 2**-30)]
    assert [metrics["loss_scale"] for metrics in found] == [2**16, 2**15, 2**15, 2**16]
    assert [metrics.verdict for metrics in found] == [Verdict.OVERFLOW, *[Verdict.APPLIED] * 3]
    assert found[2]["grad_norm"] == pytest.approx(2**-29.5)  # Below the least float16.
    assert steps.state.params["w"].tolist() == [1 - RATE] * 2


def spoiled(root, bad, **recovery):
    """Step n reads example n - 1 alone."""
    source = rt.lazy(numbers, size=8, bad=[step - 1 for step in bad])
    return job(
        root,
        loss=product,
        dataloader_train=rt.DataConfig(source=source, batch_size=1, shuffle=False),
        recovery=rt.RecoveryConfig(**recovery),
        checkpoint=rt.CheckpointConfig(save_iter=2, dcp_async_mode_enabled=False),
        trainer={"max_iter": 6},
    )


def skipped(config):
    return [e["step"] for e in read_events(config.job.run_dir) if e["event"] == "skipped"]


def test_a_skipped_step_is_recorded_and_no_checkpoint_has_a_nan(tmp_path):
    config = spoiled(tmp_path, bad=[2, 4], max_skips=2)
    rt.launch(config, local=True)
    assert skipped(config) == [2, 4]
    saved = [rt.load_params(checkpoints_location(config) / step)["w"][0] for step in (2, 4, 6)]
    assert saved == [1, 1 - RATE * 2, 1 - RATE * (2 + 4 + 5)]


def test_the_stop_policy_ends_the_run_before_the_step_is_saved(tmp_path):
    config = spoiled(tmp_path, bad=[4], non_finite="stop")
    with pytest.raises(rt.RunFailed, match="Step 4 had a non-finite loss"):
        rt.launch(config, local=True)
    assert committed_steps(checkpoints_location(config)) == [2]


def test_skips_are_bounded_across_a_resume(tmp_path):
    config = spoiled(tmp_path, bad=[2, 4], max_skips=1)
    rt.launch(config.override("trainer.max_iter=3"), local=True)
    with pytest.raises(rt.RunFailed, match="2 skipped updates since step 2"):
        rt.launch(config, local=True)
