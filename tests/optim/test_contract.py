"""What every optimizer owes, through the same code that the training step uses."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import raytrain as rt
from raytrain import paths
from raytrain.config.optimizers import OPTIMIZERS
from raytrain.engine.mesh import make_mesh
from raytrain.trainer.model.sharding import default_spec, follow_params, shardings_of, with_sharding
from raytrain.trainer.update.guard import Verdict
from raytrain.trainer.update.optimizer import Optimizer
from tests.optim.support import assert_close, jit, normal, runner
from tests.trainer.support import Steps, constant, job

CASES = {
    "adafactor": (rt.AdafactorConfig(min_dim_size_to_factor=4, momentum=0.5), 0.1),
    "adamw": (rt.AdamWConfig(weight_decay=0.1, max_grad_norm=1), 0.03),
    "kron": (rt.KronConfig(block_size=4), 0.1),
    "lion": (rt.LionConfig(), 0.02),
    "mars": (rt.MarsConfig(), 0.03),
    "muon": (rt.MuonConfig(), 0.03),
    "rmsprop": (rt.RMSPropConfig(momentum=0.5, weight_decay=0.1), 0.02),
    "scion": (rt.ScionConfig(spectral_radius=2, sign_radius=10), 0.02),
    "soap": (rt.SoapConfig(block_size=4, precondition_frequency=3), 0.03),
    "white_kron": (rt.WhiteKronConfig(block_size=4, dtype="float32"), 0.15),
    "white_kron_skew": (rt.WhiteKronConfig(block_size=4, dtype="float32", variant="skew"), 0.15),
}
EVERY = [name if name == "adamw" else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
MESHES = {"single": (1, 1, 1), "sharded": (1, 2, 2)}
TOKENS = np.arange(16)
STEPS = 6


class Model(nnx.Module):
    """An embedding, two stacked attention-like layers, a head, and a scalar.

    The head has a short tile, and three whole ones, which leave one of four devices without.
    """

    def __init__(self, rngs):
        self.embed = nnx.Embed(16, 4, rngs=rngs)
        self.layers = nnx.vmap(lambda key: nnx.LinearGeneral(4, (2, 2), rngs=nnx.Rngs(key)))(
            jax.random.split(rngs.params())
        )
        self.head = nnx.Linear(4, 15, use_bias=False, rngs=rngs)
        self.gain = nnx.Param(jnp.ones(()))


def loss(p, count):
    # No two batches are alike. SOAP would turn an exact repeat's rounding errors into whole steps.
    weights = 1 + 0.9 * jnp.sin(TOKENS * (count + 1.0))
    x = p["embed"]["embedding"][TOKENS]
    for kernel, bias in zip(p["layers"]["kernel"], p["layers"]["bias"], strict=True):
        x = x + jnp.tanh(x @ kernel.reshape(4, 4) + bias.reshape(4))
    logits = p["gain"] * x @ p["head"]["kernel"]
    return (weights * optax.softmax_cross_entropy_with_integer_labels(logits, TOKENS % 7)).mean()


@functools.cache
def model_and_weights():
    model = nnx.eval_shape(lambda: Model(nnx.Rngs(0)))
    shapes = paths.flatten(nnx.to_pure_dict(nnx.state(model)))
    weights = {p: np.asarray(0.5 * normal(i, *x.shape)) for i, (p, x) in enumerate(shapes.items())}
    return model, paths.nest({**weights, "gain": np.ones((), np.float32)})


class Trainer:
    def __init__(self, name, layout):
        optimizer_config, rate = CASES[name]
        config = rt.Config(
            model=rt.lazy(Model),
            dataloader_train=rt.DataConfig(source=rt.lazy(list), batch_size=4),
            optimizer=optimizer_config,
            scheduler=rt.SchedulerConfig(scheduler_type="cosine", learning_rate=rate, steps=100),
        )
        data, fsdp, tensor = MESHES[layout]
        shape = {"data": data, "fsdp": fsdp, "context": 1, "tensor": tensor}
        self.mesh = mesh = make_mesh(shape, jax.devices()[: data * fsdp * tensor])
        model, weights = model_and_weights()

        def place(x):
            spec = P(None, "fsdp", "tensor") if x.ndim == 4 else default_spec(x.shape, mesh)
            return with_sharding(x, NamedSharding(mesh, spec))

        params = jax.tree.map(place, weights)
        optimizer = Optimizer(config, model, params, mesh)
        state = jax.eval_shape(optimizer.init, params)
        self.abstract = {
            "params": params,
            "optim": follow_params(state, params, mesh, optimizer.state_sharding),
        }

        def start(params):
            return {"params": params, "optim": optimizer.init(params)}

        def step(state, count):
            value, grads = jax.value_and_grad(loss)(state["params"], count)
            updates, optim = optimizer.update(
                grads, state["optim"], state["params"], optimizer.learning_rate(count)
            )
            return {"params": optax.apply_updates(state["params"], updates), "optim": optim}, value

        shardings = shardings_of(self.abstract)
        with jax.set_mesh(mesh):
            self.start = jit(start, out_shardings=shardings)(weights)
            self.step = (
                jit(step, out_shardings=(shardings, None))
                .lower(self.abstract, np.int32(0))
                .compile()
            )

    def run(self, first, last, state=None):
        state, losses = state or self.start, []
        for count in range(first, last):
            state, value = self.step(state, np.int32(count))
            losses.append(float(value))
        return state, losses


trainer = functools.cache(Trainer)


def test_the_cases_cover_every_optimizer():
    assert {type(config) for config, _ in CASES.values()} == set(OPTIMIZERS.values())


@pytest.mark.parametrize("name", EVERY)
def test_trains_under_jit(name):
    _, losses = trainer(name, "single").run(0, 60)
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("name", EVERY)
def test_sharded_agrees_with_unsharded(name):
    sharded, whole = (trainer(name, layout).run(0, STEPS)[0] for layout in ("sharded", "single"))
    assert_close(*jax.device_get((sharded["params"], whole["params"])), 1e-3)


@pytest.mark.parametrize("name", EVERY)
def test_state_is_split_among_devices(name):
    state, _ = trainer(name, "sharded").run(0, 1)
    matrices = [x for x in jax.tree.leaves(state["optim"]) if x.size >= 16 and x.ndim > 1]
    assert matrices
    assert all(x.addressable_shards[0].data.size <= x.size / 2 for x in matrices)


@pytest.mark.parametrize("name", EVERY)
def test_resumes_exactly_and_on_another_mesh(name, tmp_path):
    sharded, single = trainer(name, "sharded"), trainer(name, "single")
    halfway, _ = sharded.run(0, STEPS // 2)
    expected = jax.device_get(sharded.run(STEPS // 2, STEPS, halfway)[0])
    with ocp.StandardCheckpointer() as store:
        store.save(tmp_path / "state", halfway)
        store.wait_until_finished()
        same, other = (
            jax.device_get(
                t.run(STEPS // 2, STEPS, store.restore(tmp_path / "state", t.abstract))[0]
            )
            for t in (sharded, single)
        )
    jax.tree.map(np.testing.assert_array_equal, same, expected)
    assert_close(other["params"], expected["params"], 1e-3)


@pytest.mark.parametrize("name", EVERY)
def test_survives_zero_gradients_bfloat16_scalars_and_odd_shapes(name):
    """Gradients vanish for long enough to overflow any unbounded preconditioner, then return."""
    shapes = [(), (3, 1), (2, 3, 5)]
    params = [jnp.asarray(normal(0, *shape), jnp.bfloat16) for shape in shapes]
    live = np.r_[np.zeros(3), np.ones(3), np.zeros(2000), np.ones(3)]
    gradients = [(normal(1, *shape, len(live)) * live).astype(jnp.bfloat16) for shape in shapes]
    gradients = [np.moveaxis(g, -1, 0) for g in gradients]
    kind = type(CASES[name][0])
    options = {"variant": "skew"} if "skew" in name else {}
    options |= {"weight_decay": 0} if "weight_decay" in kind.model_fields else {}
    options |= {"unconstrained": True} if name == "scion" else {}
    tx = kind(**options).build(optax.constant_schedule(np.float32(1e-3)))

    updates, params, state = runner(tx)(params, gradients)

    for leaf in jax.tree.leaves((updates, params, state)):
        assert np.isfinite(leaf.astype(np.float32)).all()
    for update in updates:
        assert update.dtype == jnp.bfloat16
        assert not update[:3].any()
        assert update[-1].any()


class Odd(nnx.Module):
    """A weight of each type and shape that AdamW trains. At 0, decay does not move them."""

    def __init__(self, rngs):
        def weight(shape, dtype=jnp.float32):
            return nnx.Param(jnp.zeros(shape, dtype))

        self.complex = nnx.List([weight(shape, jnp.complex64) for shape in [(), (3, 5)]])
        self.narrow = nnx.List([weight((3, 5), dtype) for dtype in (jnp.float16, jnp.bfloat16)])
        shapes = {"empty": (0, 3), "none": (0,), "one": (1, 1), "deep": (2, 1, 3, 2, 2)}
        self.odd = nnx.Dict({name: weight(shape) for name, shape in shapes.items()})
        self.mask = nnx.Param(jnp.triu(jnp.full((4, 4), -jnp.inf), 1))


@pytest.mark.parametrize(
    "name", [n if n == "adamw" else pytest.param(n, marks=pytest.mark.external) for n in CASES]
)
@pytest.mark.usefixtures("quick_compiler")
def test_takes_complex_narrow_empty_and_infinite_weights(name):
    def finite_part(weight):
        return jnp.where(jnp.isinf(weight), 0, weight)

    def distance(model, batch):
        weights = map(finite_part, jax.tree.leaves(nnx.state(model)))
        return sum((jnp.abs(w.astype(jnp.complex64) - (2 + 1j)) ** 2).sum() for w in weights)

    optimizer, rate = CASES[name]
    scheduler = rt.SchedulerConfig(learning_rate=rate)
    steps = Steps(job(model=rt.lazy(Odd), loss=distance, optimizer=optimizer, scheduler=scheduler))
    assert [steps(constant(0)).verdict for _ in range(3)] == [Verdict.APPLIED] * 3
    for path, weight in paths.flatten(steps.state.params).items():
        moved = np.complex64(finite_part(weight))
        assert not weight.size or moved.real.mean() > 0, path
        assert not np.iscomplexobj(weight) or moved.imag.mean() > 0, path
    assert np.isneginf(steps.state.params["mask"]).sum() == 6
