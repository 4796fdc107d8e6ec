"""The kinds of model that people bring."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import raytrain as rt
from raytrain import paths
from raytrain.trainer.model.tree_model import make_skeleton
from tests.trainer.support import (
    RATE,
    Noisy,
    Steps,
    assert_same_bits,
    constant,
    job,
    numbers,
    program_of,
    ramp,
    squared,
)

pytestmark = pytest.mark.slow

BATCH = np.stack(numbers(4))


def pair(*, rngs):
    return nnx.Dict(student=Noisy(rngs=rngs), teacher=Noisy(rngs=rngs))


def distil(model, batch):
    target = model.teacher(batch)
    return ((model.student(batch) - target) ** 2).mean(), {"target": target.sum()}


def test_a_frozen_teacher_keeps_its_bits_and_statistics():
    config = job(
        model=rt.lazy(pair),
        loss=distil,
        frozen="teacher",
        optimizer=rt.AdamWConfig(weight_decay=0.1),
        ema=rt.EMAConfig(enabled=True),
    )
    steps = Steps(config)
    before, first, second, after = steps.state, steps(BATCH), steps(BATCH), steps.state
    assert set(after.frozen["teacher"]["norm"]) == {"mean", "var", "scale", "bias"}
    assert_same_bits(after.frozen, before.frozen)
    assert first["target"] == second["target"]  # Its dropout is off.
    assert after.buffers["student"]["norm"]["mean"].all()
    assert "teacher" not in str(jax.tree.structure((after.params, after.opt_state, after.hooks)))


class Tied(nnx.Module):
    def __init__(self, *, rngs):
        self.a = nnx.Linear(2, 2, kernel_init=ramp, rngs=rngs)
        self.b = nnx.Linear(2, 2, kernel_init=ramp, rngs=rngs)
        self.b.kernel = self.a.kernel
        self.c = self.b


def test_a_tied_weight_is_stored_once_and_gets_every_gradient():
    def loss(model, batch):
        return model.a.kernel[...].sum() + 2 * model.c.kernel[...].sum()

    steps = Steps(job(model=rt.lazy(Tied), loss=loss))
    before, _, after = steps.state, steps(BATCH), steps.state
    assert set(paths.flatten(after.params)) == {"a/bias", "a/kernel", "b/bias"}
    change = before.params["a"]["kernel"] - after.params["a"]["kernel"]
    np.testing.assert_allclose(change, 3 * RATE, rtol=1e-6)


def test_patterns_reach_a_tied_weight_by_any_of_its_names():
    parallel = rt.ModelParallelConfig(tensor=2, rules={"c/kernel": (None, "tensor")})
    program = program_of(job(devices=2, model=rt.lazy(Tied), frozen="c", model_parallel=parallel))
    assert program.parts.skeleton.frozen == ["a/kernel", "b/bias"]
    assert program.spec.abstract.frozen["a"]["kernel"].sharding.spec == P(None, "tensor")


class Odd(nnx.Module):
    def __init__(self, *, rngs):
        self.many = nnx.List([nnx.Param(jnp.float32(n)) for n in range(12)])
        self.tree = nnx.Param({"b": jnp.ones(2), "a": (jnp.zeros((2, 2)), 3.0)})
        self.named = nnx.data({"deep": {"w": nnx.Param(jnp.ones(2))}})
        self.absent = nnx.Param(None)
        self.table = nnx.Param(jnp.arange(2))
        self.mask = np.float32([0, -np.inf])
        self.calls = nnx.Variable(0)
        self.key = nnx.Variable(jax.random.key(3))


def odd_loss(model, batch):
    x, (y, z) = batch
    model.calls[...] += 1
    model.key.set_value(jax.random.fold_in(model.key.get_value(), 1))
    model.seen = nnx.Intermediate(x)
    tree = model.tree.get_value()
    value = (x * tree["b"] * model.named["deep"]["w"][...] * jnp.exp(model.mask)).sum(1) * y * z
    return value.mean() + tree["a"][1], {"list": {"tenth": model.many[10][...]}}


def test_trees_keys_integers_and_bare_arrays_among_the_variables_and_a_tuple_batch():
    steps = Steps(job(model=rt.lazy(Odd), loss=odd_loss, trainer={"grad_accum_iter": 2}))
    before = steps.state
    metrics = steps((constant(1), (np.ones(4, np.int8), np.ones(4, bool))))
    after = steps.state
    assert (metrics["loss"], metrics["list/tenth"]) == (4, 10)
    assert after.params["tree"]["b"].tolist() == [1 - RATE, 1]
    assert after.params["tree"]["a"]["1"] == 3 - RATE
    assert set(after.buffers) == {"table", "mask", "calls", "key"}
    assert after.buffers["calls"] == 2
    assert (after.buffers["key"] != before.buffers["key"]).any()


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.Dense(8, kernel_init=nn.with_partitioning(ramp, (None, "tensor")))(x)
        x = nn.BatchNorm(use_running_average=not train)(x)
        x = nn.Dropout(0.5, deterministic=not train)(x)
        return nn.Dense(2, kernel_init=ramp)(x)


def bridged(*, rngs):
    return nnx.bridge.ToNNX(LinenNet(), rngs=rngs).lazy_init(jnp.zeros((1, 2)), train=False)


def linen_loss(model, batch, train):
    return (model(batch, train=train, mutable=["batch_stats"]) ** 2).mean()


def test_a_linen_model_trains_through_the_bridge():
    config = job(
        devices=2,
        model=rt.lazy(bridged),
        loss=linen_loss,
        scheduler=rt.SchedulerConfig(learning_rate=0),
        model_parallel=rt.ModelParallelConfig(tensor=2),
    )
    steps = Steps(config)
    first, second = steps(BATCH), steps(BATCH)
    assert first["loss"] != second["loss"]  # Only the dropout differs.
    assert first["grad_norm"] > 0
    assert steps.state.buffers["BatchNorm_0"]["mean"].all()
    assert steps.live.params["Dense_0"]["kernel"].addressable_data(0).shape == (2, 4)


def test_bfloat16_computes_in_half_and_keeps_the_state_in_float32():
    def loss(model, batch):
        return squared(model, batch), {"bytes": model(batch).dtype.itemsize}

    half, full = (
        Steps(job(model=rt.lazy(Noisy), loss=loss, trainer={"compute_dtype": dtype}))
        for dtype in ("bfloat16", "float32")
    )
    ours, theirs = half(BATCH), full(BATCH)
    assert (ours["bytes"], theirs["bytes"]) == (2, 4)
    assert ours["loss"] == pytest.approx(theirs["loss"], rel=0.05)
    state = half.state
    assert {x.dtype.name for x in jax.tree.leaves((state.params, state.buffers))} == {"float32"}
    variance = state.buffers["norm"]["var"]
    np.testing.assert_allclose(variance, full.state.buffers["norm"]["var"], rtol=2e-4)


class Growing(nnx.Module):
    def __init__(self, held=0.0, *, rngs):
        self.w, self.last = nnx.Param(jnp.ones(2)), nnx.Variable(held)


def remember(model, batch):
    model.last.set_value(batch)
    return model.w[...].sum()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model": rt.lazy(lambda rngs: LinenNet())}, "return what its `init` gives"),
        ({"model": rt.lazy(Growing, held="text")}, "'last' holds a str"),
        ({"model": rt.lazy(Growing), "loss": remember}, "changes the shape of 'last'"),
        ({"model": rt.lazy(pair), "frozen": "teachr"}, "Did you mean 'teacher'"),
        ({"frozen": "w"}, "nothing to train"),
        ({"loss": None}, "loss is not set"),
        ({"loss": lambda model, batch: batch}, r"its value has the shape \(4, 2\)"),
        ({"loss": lambda model, batch: None}, "must be a number"),
        ({"loss": lambda model, batch: (1.0, 2.0)}, "must be a dict of metrics"),
        ({"loss": lambda model, batch: (1.0, {"lr": 2.0})}, "logs 'lr' itself"),
    ],
)
def test_a_mistake_in_the_model_or_the_loss_is_named(fields, message):
    with pytest.raises(rt.ConfigError, match=message):
        program_of(job(**fields)).lower_step(BATCH)


def test_the_first_weights_are_those_that_flax_gives_for_the_seed():
    def model(rngs):
        first = nnx.Linear(2, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        return nnx.Sequential(*first, nnx.Linear(2, 2, rngs=rngs))

    params, *_ = jax.jit(make_skeleton(rt.lazy(model), (), "float32").initialize)(np.uint32(3))
    expected = model(nnx.Rngs(3)).layers[2].kernel[...]
    np.testing.assert_allclose(paths.flatten(params)["layers/2/kernel"], expected, rtol=1e-6)
