"""One update: averages, clipping, keys, accumulation, and steps that replace the default."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import raytrain as rt
from raytrain.trainer.state import to_items
from tests.trainer.support import (
    RATE,
    Noisy,
    Steps,
    Weights,
    constant,
    job,
    numbers,
    product,
    program_of,
    squared,
)

pytestmark = pytest.mark.slow


def test_the_averages_follow_their_formulas():
    power = rt.PowerEMAConfig(enabled=True, s=0.1)
    steps = Steps(job(ema={"plain": rt.EMAConfig(enabled=True, beta=0.8), "power": power}))
    plain, weights = 1.0, []
    for gradient in (1, -3, 2, 5, -4, 1):
        steps(constant(gradient))
        weights.append(float(steps.state.params["w"][0]))
        plain = 0.8 * plain + 0.2 * weights[-1]
    shares = np.diff((np.arange(7) / 6) ** (6.937204 + 1))
    averages = to_items(steps.state)["ema"]
    np.testing.assert_allclose(averages["plain"]["w"], plain, rtol=1e-5)
    np.testing.assert_allclose(averages["power"]["w"], shares @ weights, rtol=1e-5)


def test_clipping_scales_the_gradient_and_the_norm_is_logged_unclipped():
    steps = Steps(job(optimizer=rt.AdamWConfig(max_grad_norm=1.0, b1=0.0)))
    assert steps(np.float32([[30, 40]] * 4))["grad_norm"] == pytest.approx(50)
    np.testing.assert_allclose(optax.tree.get(steps.state.opt_state, "mu")["w"], [0.6, 0.8], 1e-6)


def test_the_step_donates_its_state_and_follows_the_schedule():
    schedule = rt.SchedulerConfig(
        scheduler_type="linear", learning_rate=1, learning_rate_end=0, steps=4
    )
    steps = Steps(job(scheduler=schedule))
    old = steps.live.params["w"]
    assert [steps(constant(1))["lr"] for _ in range(3)] == [1, 0.75, 0.5]
    assert old.is_deleted()
    assert steps.state.params["w"].tolist() == [1 - 2.25] * 2


def test_micro_batches_interleave_the_rows_and_have_keys_of_their_own():
    def loss(model, batch, key, step, train):
        ids, noise = batch[:, 0], jax.random.uniform(key)
        is_first = ids[0] == 0
        return product(model, batch), {
            "gap": ids[1] - ids[0],
            "first": noise * is_first,
            "second": noise * ~is_first,
            "at": step + train,
        }

    steps = Steps(job(loss=loss, trainer={"grad_accum_iter": 2}))
    found = [steps(np.stack(numbers(4))) for _ in range(2)]
    assert [(metrics["gap"], metrics["at"]) for metrics in found] == [(2, 1), (2, 2)]
    assert len({metrics[name] for metrics in found for name in ("first", "second")}) == 4


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_a_batch_of_no_weight_changes_nothing(micro_batches):
    def loss(model, batch):
        return product(model, batch) / batch.sum(), {"weight": batch.sum()}

    steps = Steps(job(loss=loss, trainer={"grad_accum_iter": micro_batches}))
    metrics = steps(constant(0))
    assert (metrics["loss"], metrics["weight"], metrics.verdict) == (0, 0, 0)
    assert steps.state.params["w"].tolist() == [1, 1]


class Mixup(rt.Callback):
    def on_before_forward(self, ctx):
        return dataclasses.replace(ctx, batch=(ctx.batch + ctx.batch[::-1]) / 2)


ELASTIC = rt.ClusterConfig(hosts=4, min_hosts=1, accelerator="cpu", devices_per_host=1)


def test_fewer_hosts_accumulate_more_to_the_same_result():
    config, batch = job(cluster=ELASTIC, batch_size=8), np.stack(numbers(8))
    assert [program_of(config, hosts).parts.micro_batches for hosts in (4, 2, 1)] == [1, 2, 4]
    steps = Steps(config, hosts=2)
    assert steps(batch)["loss"] == 7
    assert steps.state.params["w"].tolist() == [1 - RATE * 3.5] * 2


@pytest.mark.parametrize(
    "fields",
    [
        {"model": rt.lazy(nnx.BatchNorm, num_features=2)},
        {"model": rt.lazy(lambda rngs: nnx.Dict(w=Weights(rngs=rngs), rngs=rngs))},
        {"loss": lambda model, batch, key: product(model, batch)},
        {"trainer": {"type": rt.TrainStep}},
        {"trainer": {"callbacks": {"mixup": rt.lazy(Mixup)}}},
        {"recovery": rt.RecoveryConfig(scale_accumulation=False)},
    ],
    ids=["statistics", "streams", "key", "own step", "hook", "turned off"],
)
def test_accumulation_stays_where_more_would_change_the_mathematics(fields):
    assert (
        program_of(job(cluster=ELASTIC, batch_size=8, **fields), hosts=2).parts.micro_batches == 1
    )


def players(*, rngs):
    return nnx.Dict(low=Weights((2, 2), rngs=rngs), high=Weights((2, 2), rngs=rngs))


class TakingTurns(rt.TrainStep):
    """One player descends, and then the other ascends against its new weights."""

    def __init__(self, ascent):
        self.optimizers = {"low": optax.sgd(0.5, momentum=0.5), "high": optax.adam(ascent)}

    def init_optimizer(self, params):
        return {name: tx.init({name: params[name]}) for name, tx in self.optimizers.items()}

    def __call__(self, state, batch):
        for name, sign in (("low", 1), ("high", -1)):

            def loss(model, batch, sign=sign):
                return sign * batch.mean() * (model.low.w[...] * model.high.w[...]).sum()

            grads, state, metrics = self.gradients(state, batch, loss)
            updates, own = self.optimizers[name].update({name: grads[name]}, state.opt_state[name])
            moved = optax.apply_updates({name: state.params[name]}, updates)
            state = state.replace(
                params=state.params | moved, opt_state=state.opt_state | {name: own}
            )
        return state, metrics


def test_a_step_of_ones_own_with_two_optimizers():
    config = job(
        devices=2,
        model=rt.lazy(players),
        loss=None,
        model_parallel=rt.ModelParallelConfig(fsdp=2),
        ema=rt.EMAConfig(enabled=True, beta=0.5),
        trainer={"type": rt.lazy(TakingTurns, ascent=0.25)},
    )
    steps = Steps(config)
    assert steps(constant(1))["loss"] == -2
    assert steps(constant(np.nan)).verdict == 1
    state = steps.state
    assert state.step == 2
    np.testing.assert_allclose(state.params["low"]["w"], 0.5)
    np.testing.assert_allclose(state.params["high"]["w"], 1.25, rtol=1e-5)
    np.testing.assert_allclose(state.hooks["ema/ema"]["low"]["w"], 0.75)
    moments = [x for x in jax.tree.leaves(steps.live.opt_state) if x.ndim]
    assert [x.addressable_data(0).size for x in moments] == [2, 2, 2]


class StatisticsOnly(rt.TrainStep):
    def __call__(self, state, batch):
        model = self.model(state, key=self.key(state))
        loss = squared(model, batch)
        return self.keep_buffers(state, model), {"loss": loss}


def test_a_step_of_ones_own_keeps_the_statistics():
    steps = Steps(job(model=rt.lazy(Noisy), trainer={"type": StatisticsOnly}))
    steps(constant(1))
    assert steps.state.buffers["norm"]["mean"].all()


def returning(function):
    return type("Own", (rt.TrainStep,), {"__call__": lambda self, state, batch: function(state)})


VALIDATION = rt.DataConfig(source=rt.lazy(numbers, size=4), batch_size=4)


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        (dict, {}, "Subclass rt.TrainStep"),
        (returning(lambda state: state), {}, "must return the next state"),
        (returning(lambda state: (state, {})), {}, "includes 'loss'"),
        (
            returning(lambda state: (state.replace(params={"w": jnp.ones(3)}), {"loss": 0})),
            {},
            "state.params must keep its structure and shapes",
        ),
        (StatisticsOnly, {"loss": None, "dataloader_val": VALIDATION}, "loss is not set"),
    ],
)
def test_a_mistake_in_a_step_of_ones_own_is_named(kind, fields, message):
    with pytest.raises(rt.ConfigError, match=message):
        program_of(job(trainer={"type": kind}, **fields)).lower_step(constant(1))
