"""Every layout computes the same thing, and a sharded state really is smaller."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P
from loguru import logger

import raytrain as rt
from raytrain.axes import AXES
from raytrain.data.batches import BatchPlacer, fingerprint
from raytrain.engine.mesh import make_mesh, split_over_slices
from tests.trainer.support import Steps, Weights, constant, job, program_of

RULES = {"up/kernel": (None, "tensor"), "down/kernel": ("tensor", None)}


class Mixer(nnx.Module):
    def __init__(self, annotated=False, *, rngs):
        def init(*axes):
            normal = nnx.initializers.normal(0.3)
            return nnx.with_partitioning(normal, axes) if annotated else normal

        self.up = nnx.Linear(8, 16, kernel_init=init("fsdp", "tensor"), rngs=rngs)
        self.down = nnx.Linear(16, 8, kernel_init=init("tensor", "fsdp"), rngs=rngs)

    def __call__(self, x):
        hidden = jnp.tanh(self.up(x))
        return self.down(hidden + hidden.mean(1, keepdims=True))


def masked(model, batch):
    errors, weight = (model(batch["x"]) - batch["x"]).mean(-1), batch["mask"].sum()
    mean = lambda values: (values * batch["mask"]).sum() / weight  # noqa: E731
    return mean(errors**2), {"weight": weight, "bias": mean(errors)}


def batches():
    """Of four micro-batches the weights are 0, 2, 6 and 8, so the first one's mean is NaN."""
    mask = np.float32(np.arange(4) < np.array([0, 1, 3, 4] * 2)[:, None])
    random = np.random.default_rng(0)
    return [{"x": random.standard_normal((8, 4, 8), np.float32), "mask": mask} for _ in range(3)]


def mixer_job(devices=1, annotated=False, accumulate=1, **axes):
    return job(
        devices=devices,
        batch_size=8,
        model=rt.lazy(Mixer, annotated=annotated),
        loss=masked,
        optimizer=rt.AdamWConfig(eps=1e-3),
        scheduler=rt.SchedulerConfig(learning_rate=0.01),
        ema=rt.EMAConfig(enabled=True, beta=0.5),
        model_parallel=rt.ModelParallelConfig(**axes),
        trainer={"grad_accum_iter": accumulate},
    )


def train(**layout):
    steps = Steps(mixer_job(**layout))
    return steps, [steps(batch) for batch in batches()]


one_device = functools.cache(train)
LAYOUTS = {
    "data": ({"devices": 2}, 1),
    "fsdp": ({"devices": 2, "fsdp": 2}, 2),
    "tensor by rules": ({"devices": 2, "tensor": 2, "rules": RULES}, 2),
    "tensor and fsdp by annotations": (
        {"devices": 4, "tensor": 2, "fsdp": 2, "annotated": True},
        4,
    ),
    "context": ({"devices": 2, "context": 2}, 1),
    "accumulation": ({"accumulate": 4}, 1),
    "accumulation and fsdp": ({"devices": 2, "fsdp": 2, "accumulate": 4}, 2),
}


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "ways"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_layout_agrees_with_one_device_and_shards_the_state(layout, ways):
    (alone, expected), (steps, found) = one_device(), train(**layout)
    for ours, theirs in zip(found, expected, strict=True):
        assert dict(ours) == pytest.approx(dict(theirs), rel=1e-4, abs=1e-6)
        assert (ours["weight"], ours.fingerprint) == (16, theirs.fingerprint)
    close = functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-5)
    jax.tree.map(close, steps.state, alone.state)

    matrices = [leaf for leaf in steps.leaves if leaf.ndim == 2]
    assert len(matrices) == 2 * 4  # The weights, Adam's two moments and the average.
    for matrix in matrices:
        assert {shard.data.size for shard in matrix.addressable_shards} == {8 * 16 // ways}
    assert steps.program.warnings == []


def specs(**layout):
    params = program_of(mixer_job(**layout)).spec.abstract.params
    return [params[name]["kernel"].sharding.spec for name in ("up", "down")]


def test_rules_win_over_annotations_and_the_rest_goes_over_fsdp():
    layout = {"devices": 4, "fsdp": 2, "tensor": 2, "rules": {"up/kernel": ("tensor", None)}}
    assert specs(**layout, annotated=True) == [P("tensor", None), P("tensor", "fsdp")]
    assert specs(**layout) == [P("tensor", None), P("fsdp")]


def test_distributed_parallelism_is_a_shorthand():
    program = program_of(job(devices=4, trainer={"distributed_parallelism": "fsdp"}))
    assert dict(program.mesh.shape) == dict.fromkeys(AXES, 1) | {"fsdp": 4}


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"v": ("tensor",)}, "'v' matches no variable"),
        ({"w": ("tensor",)}, "size 3 over tensor .* Change model_parallel.tensor"),
        ({"w": (None, None, "tensor")}, "3 entries"),
    ],
)
def test_a_rule_that_does_not_fit_is_refused(rules, message):
    parallel = rt.ModelParallelConfig(tensor=2, rules=rules)
    with pytest.raises(rt.ConfigError, match=message):
        program_of(job(devices=2, model=rt.lazy(Weights, shape=(3, 4)), model_parallel=parallel))


@pytest.mark.parametrize(
    ("axis", "message"), [("tensor", "no weight is split"), ("fsdp", "100% of the weights")]
)
def test_an_axis_that_splits_no_weights_gets_a_warning(axis, message):
    parallel = rt.ModelParallelConfig(**{axis: 2})
    config = job(devices=2, model=rt.lazy(Weights, shape=(3, 5)), model_parallel=parallel)
    (warning,) = program_of(config).warnings
    assert f"model_parallel.{axis} is 2" in warning and message in warning


def test_a_context_axis_that_splits_no_sequence_gets_a_warning():
    steps, said = Steps(job(devices=4, model_parallel=rt.ModelParallelConfig(context=4))), []
    handler = logger.add(said.append, level="WARNING")
    try:
        assert steps(constant(1))["loss"] == 2
    finally:
        logger.remove(handler)
    assert "model_parallel.context is 4" in "".join(said)


def test_rows_and_sequences_are_split():
    mesh = make_mesh({"data": 2, "fsdp": 1, "context": 2, "tensor": 1}, jax.devices())
    whole = np.arange(24, dtype=np.int32).reshape(4, 6)
    placed = BatchPlacer(mesh).place((whole, whole[:, 0]), 4)
    assert [array.addressable_data(0).shape for array in placed] == [(2, 3), (2,)]
    np.testing.assert_array_equal(placed[0], whole)


def test_a_fingerprint_sees_values_order_and_fields():
    a, b = np.float32([[1, 2], [3, 4]]), np.float32([[1, 2], [3, 5]])
    mark = jax.jit(fingerprint)
    variants = [(a, b), (b, a), (a, a), (a[::-1], b[::-1]), (a.T, b.T)]
    assert len({int(mark(batch)) for batch in variants}) == len(variants)


def test_data_crosses_slices_before_fsdp():
    assert split_over_slices([2, 8, 1, 4], 4) == ([1, 4, 1, 4], [2, 2, 1, 1])
