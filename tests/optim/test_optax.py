"""Each of Optax's transformations trains as in a plain loop and resumes exactly, or is refused."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import raytrain as rt
from raytrain.checkpoint.manager import Checkpointer
from raytrain.trainer.state import from_items, to_items
from raytrain.trainer.update.guard import Verdict
from tests.optim.optax_cases import (
    ARGUMENTS,
    CASES,
    CONSTANT_RATE_ONLY,
    EXCUSED,
    REFUSED,
    listed,
)
from tests.optim.support import assert_close, jit, normal
from tests.trainer.support import Steps, assert_same_bits, job, program_of, ramp

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.usefixtures("quick_compiler"),
]

QUICK = ("dog", "partition", "reduce_on_plateau", "scale_by_backtracking_linesearch")
EVERY = [
    name if name in QUICK else pytest.param(name, marks=pytest.mark.external) for name in CASES
]
BATCHES = [normal(seed, 4, 3) for seed in range(3)]
FALLING = (0.125, 0.09375, 0.0625)


def error(params, batch):
    output = jnp.tanh(batch @ params["kernel"] + params["bias"])
    return (jnp.abs(output - batch[:, :2]) ** 2).mean().astype(jnp.float32)


def config_for(make, root="unused", *, constant=False, dtype=jnp.float32, **fields):
    def loss(model, batch):
        return error({"kernel": model.kernel[...], "bias": model.bias[...]}, batch)

    def layer(rngs):
        return nnx.Linear(3, 2, kernel_init=ramp, bias_init=ramp, param_dtype=dtype, rngs=rngs)

    decay = {"scheduler_type": "linear", "learning_rate_end": 0, "steps": 4}
    return job(
        root,
        model=rt.lazy(layer),
        loss=loss,
        optimizer=rt.lazy(lambda learning_rate: make(learning_rate)),
        scheduler=rt.SchedulerConfig(learning_rate=FALLING[0], **{} if constant else decay),
        **fields,
    )


def plain_loop(make, params, rates, arguments=()):
    """The last weights and state. The transformation is built anew at each step's rate."""

    def step(params, state, batch, rate):
        loss = functools.partial(error, batch=batch)
        value, grads = jax.value_and_grad(loss)(params)
        grads = jax.tree.map(jnp.conj, grads)
        offered = {"value": value, "grad": grads, "value_fn": loss, "obj_fn": loss}
        offered["grad_fn"] = lambda params, _: jax.grad(loss)(params)
        extra = {name: offered[name] for name in arguments}
        updates, state = make(rate).update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    def holds_arguments(node):
        return isinstance(node, optax.InjectStatefulHyperparamsState)

    def set_arguments(node, fresh):
        return node._replace(hyperparams=fresh.hyperparams) if holds_arguments(node) else node

    step, params = jit(step), jax.tree.map(jnp.asarray, params)
    state = make(rates[0]).init(params)
    for batch, rate in zip(BATCHES, rates, strict=True):
        if any(map(holds_arguments, jax.tree.leaves(state, is_leaf=holds_arguments))):
            fresh = make(rate).init(params)
            state = jax.tree.map(set_arguments, state, fresh, is_leaf=holds_arguments)
        params, state = step(params, state, batch, rate)
    return params, state


def test_every_transformation_is_covered_refused_or_excused():
    assert listed() == {name.split()[0] for name in (*CASES, *REFUSED, *EXCUSED)}


@pytest.mark.parametrize("name", EVERY)
def test_three_steps_equal_a_plain_loop_and_a_resume_is_exact(name, tmp_path):
    constant = name in CONSTANT_RATE_ONLY
    config = config_for(CASES[name], tmp_path, constant=constant)
    steps = Steps(config)
    start = steps.state.params
    store = Checkpointer(config, rank=0, report=lambda *_, **__: None, before_commit=lambda: None)
    for number, batch in enumerate(BATCHES, 1):
        assert steps(batch).verdict == Verdict.APPLIED
        if number == 1:
            store.save(1, to_items(steps.live), {"step": 1, "config": config.to_dict()})
            store.wait()
    ours = steps.state

    rates = FALLING[:1] * 3 if constant else FALLING
    theirs, _ = plain_loop(CASES[name], start, rates, ARGUMENTS.get(name, ()))
    assert any((theirs[key] != start[key]).any() for key in start)
    assert_close(ours.params, theirs, 1e-5)

    abstract = steps.program.spec.abstract
    restored = store.start(to_items(abstract), pytest.fail, None).items
    store.close()
    steps.leaves = jax.tree.leaves(from_items(restored, abstract))
    for batch in BATCHES[1:]:
        steps(batch)
    assert_same_bits(steps.state, ours)


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_train_here_is_refused_with_the_reason(name):
    make, reason = REFUSED[name]
    with pytest.raises(rt.ConfigError, match=reason):
        program_of(config_for(make))


def long_form(*values):
    return pytest.param(*values, marks=pytest.mark.external)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("adamw", jnp.complex64),
        ("adamw", jnp.bfloat16),
        long_form("sgd", jnp.float16),
        long_form("partition", jnp.bfloat16),
        long_form("partition", jnp.complex64),
        long_form("schedule_free_adamw", jnp.bfloat16),
        long_form("split_real_and_imaginary", jnp.complex64),
    ],
)
def test_complex_and_narrow_weights_train_as_in_a_plain_loop(name, dtype):
    steps = Steps(config_for(CASES[name], dtype=dtype))
    start = steps.state.params
    for batch in BATCHES:
        steps(batch)
    theirs, state = plain_loop(CASES[name], start, FALLING)
    ours = steps.state
    types = jax.tree.map(lambda x: x.dtype, (ours.params, ours.opt_state))
    assert types == jax.tree.map(lambda x: x.dtype, (theirs, state))
    wide = jax.tree.map(lambda x: np.asarray(x, np.complex64), (ours.params, theirs))
    assert_close(*wide, 1e-5 if dtype == jnp.complex64 else jnp.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("adam", jnp.complex64), long_form("lbfgs", jnp.float32), long_form("sophia", jnp.float32)],
)
def test_accumulation_and_sharding_change_nothing(name, dtype):
    split = {"devices": 2, "model_parallel": rt.ModelParallelConfig(fsdp=2)}
    steps = Steps(config_for(CASES[name], dtype=dtype, trainer={"grad_accum_iter": 2}, **split))
    start = steps.state.params
    for batch in BATCHES:
        steps(batch)
    theirs, _ = plain_loop(CASES[name], start, FALLING, ARGUMENTS.get(name, ()))
    assert_close(steps.state.params, theirs)
