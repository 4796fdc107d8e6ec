"""One contract for every kind of model. Each holds the same two layers, so all must train alike."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx
from safetensors.numpy import load_file

import raytrain as rt
from raytrain import paths
from raytrain.config.optimizers import OPTIMIZERS
from raytrain.distributed.shards import by_path
from raytrain.export.command import export_checkpoint
from raytrain.plan.estimate import make_plan
from tests.trainer.support import Steps, assert_same_bits, job, numbers, program_of, ramp

BATCH = np.linspace(-1, 1, 8, dtype=np.float32).reshape(4, 2)
SHAPES = {"first": (2, 8), "head": (8, 2)}


class Nnx(nnx.Module):
    def __init__(self, *, rngs):
        for name, shape in SHAPES.items():
            setattr(self, name, nnx.Linear(*shape, kernel_init=ramp, rngs=rngs))

    def __call__(self, x):
        return self.head(jnp.tanh(self.first(x)))


def plain(key):
    return {n: {"w": ramp(key, shape), "b": jnp.zeros(shape[1])} for n, shape in SHAPES.items()}


def apply_plain(model, x):
    first, head = model["first"], model["head"]
    return jnp.tanh(x @ first["w"] + first["b"]) @ head["w"] + head["b"]


class Equinox(eqx.Module):
    first: eqx.nn.Linear
    head: eqx.nn.Linear
    activation: Any

    def __init__(self, key):
        self.first, self.head = (
            eqx.tree_at(
                lambda layer: (layer.weight, layer.bias),
                eqx.nn.Linear(*shape, key=key),
                (ramp(key, shape).T, jnp.zeros(shape[1])),
            )
            for shape in SHAPES.values()
        )
        self.activation = jnp.tanh

    def __call__(self, x):
        return jax.vmap(self.head)(self.activation(jax.vmap(self.first)(x)))


class Linen(linen.Module):
    @linen.compact
    def __call__(self, x):
        hidden = linen.Dense(8, name="first", kernel_init=ramp)(x)
        return linen.Dense(2, name="head", kernel_init=ramp)(jnp.tanh(hidden))


def linen_variables(key):
    return Linen().init(key, BATCH)


@hk.without_apply_rng
@hk.transform
def haiku(x):
    with hk.name_scope("net"):
        first, head = (
            hk.Linear(shape[1], name=name, w_init=functools.partial(ramp, None))
            for name, shape in SHAPES.items()
        )
    return head(jnp.tanh(first(x)))


def haiku_params(key):
    return haiku.init(key, BATCH)


class Kind(NamedTuple):
    make: Any
    apply: Any
    first: str
    """The path of the first layer's matrix."""

    def loss(self, model, batch):
        batch = batch.astype(jax.tree.leaves(model)[0].dtype)
        return ((self.apply(model, batch) - batch / 8) ** 2).mean()

    def job(self, root="unused", **fields):
        fields = {"scheduler": rt.SchedulerConfig(learning_rate=0.01), **fields}
        return job(root, model=rt.lazy(self.make), loss=self.loss, **fields)


KINDS = {
    "nnx": Kind(Nnx, lambda model, x: model(x), "first/kernel"),
    "dict": Kind(plain, apply_plain, "first/w"),
    "equinox": Kind(Equinox, lambda model, x: model(x), "first/weight"),
    "linen": Kind(linen_variables, Linen().apply, "params/first/kernel"),
    "haiku": Kind(haiku_params, haiku.apply, "net/first/w"),
}
OTHERS = [name for name in KINDS if name != "nnx"]
external = functools.partial(pytest.param, marks=pytest.mark.external)


def tier(kind, optimizer):
    """Only Equinox's weights reach a matrix rule in another form, and those rules compile long."""
    if kind != "equinox" and optimizer in ("kron", "white_kron", "soap"):
        return [pytest.mark.slow, pytest.mark.endurance]
    return [] if (kind, optimizer) == ("equinox", "muon") else [pytest.mark.external]


@functools.cache
def losses(kind, optimizer):
    steps = Steps(KINDS[kind].job(optimizer=OPTIMIZERS[optimizer]()))
    # In the eigenbasis of its own gradient a matrix is diagonal, and SOAP would magnify the rest.
    steps(np.cos(5 * BATCH + 1))
    return [steps(BATCH)["loss"] for _ in range(4)]


@pytest.mark.parametrize(
    ("kind", "optimizer"),
    [pytest.param(kind, name, marks=tier(kind, name)) for name in OPTIMIZERS for kind in OTHERS],
)
def test_every_optimizer_trains_it_as_it_does_an_nnx_module(kind, optimizer):
    ours, theirs = losses(kind, optimizer), losses("nnx", optimizer)
    assert ours[-1] != ours[0]
    # Kron draws its random probes by the weight's path, which each kind spells otherwise.
    assert np.diff(ours) == pytest.approx(np.diff(theirs), rel=0.1 if optimizer == "kron" else 2e-3)


@functools.cache
def whole_run(name, root):
    kind, seen = KINDS[name], []

    class Looks(rt.Callback):
        def on_train_end(self, ctx):
            model = ctx.model(ema=True)
            seen.append((type(model), float(kind.loss(model, BATCH))))

    config = kind.job(
        root / name,
        devices=4,
        optimizer=rt.AdamWConfig(),
        frozen=["*head*"],
        model_parallel=rt.ModelParallelConfig(
            fsdp=2, tensor=2, rules={kind.first: (None, "tensor")}
        ),
        ema=rt.EMAConfig(enabled=True, beta=0.5),
        dataloader_val=rt.DataConfig(source=rt.lazy(numbers, size=4), batch_size=4),
        trainer={"grad_accum_iter": 2, "callbacks": {"looks": rt.lazy(Looks)}},
    )
    return config, rt.launch(config, local=True), seen[0]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("kinds")


@pytest.mark.slow
@pytest.mark.parametrize("name", [n if n == "equinox" else external(n) for n in OTHERS])
def test_rules_frozen_accumulation_ema_validation_starting_points_and_export(name, root, tmp_path):
    kind, (config, run, (seen_type, seen_loss)) = KINDS[name], whole_run(name, root)
    _, reference, (_, reference_loss) = whole_run("nnx", root)
    assert run.metrics == pytest.approx(reference.metrics, rel=1e-4)
    assert seen_type is type(kind.make(jax.random.key(0)))
    assert seen_loss == pytest.approx(reference_loss, rel=1e-4)
    assert make_plan(config)["parameters"] == 42 and make_plan(config)["trainable_parameters"] == 24

    state = by_path(program_of(config).spec.abstract)
    copies = [like.sharding.spec for path, like in state.items() if path.endswith(kind.first)]
    assert copies == [jax.P(None, "tensor")] * 4, "The weight, two moments and the average."

    trained, first = (
        paths.flatten(rt.load_params(run.run_dir)),
        by_path(kind.make(jax.random.key(0))),
    )
    assert {path for path in trained if not np.allclose(trained[path], first[path])} == {
        path for path in trained if "first" in path
    }
    export_checkpoint(run.run_dir, tmp_path / "out")
    exported = load_file(tmp_path / "out" / "model.safetensors")
    assert_same_bits(exported, {path.replace("/", "."): x for path, x in trained.items()})

    # From its own checkpoint, and from one that plain Orbax has written.
    doubled = jax.tree.map(lambda x: x * 2, eqx.filter(kind.make(jax.random.key(0)), eqx.is_array))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "foreign", doubled)
    for source, wanted in ((run.run_dir, trained), (tmp_path / "foreign", by_path(doubled))):
        start = kind.job(
            tmp_path / f"from {len(str(source))}",
            scheduler=rt.SchedulerConfig(learning_rate=1e-30),
            checkpoint=rt.CheckpointConfig(load_path=str(source)),
            trainer={"max_iter": 1},
        )
        found = paths.flatten(rt.load_params(rt.launch(start, local=True).run_dir))
        assert found.keys() == wanted.keys()
        assert all(np.allclose(found[path], wanted[path]) for path in found)


@pytest.mark.parametrize("name", OTHERS)
def test_the_compute_type_and_optaxs_masks_see_the_users_structure(name):
    kind = KINDS[name]
    structure = jax.tree.structure(eqx.filter(kind.make(jax.random.key(0)), eqx.is_array))

    def matrices_only(learning_rate):
        def labels(params):
            assert jax.tree.structure(params) == structure
            return jax.tree.map(lambda x: "matrix" if x.ndim == 2 else "bias", params)

        rules = {"matrix": optax.sgd(learning_rate), "bias": optax.set_to_zero()}
        return optax.partition(rules, labels)

    def loss(model, batch):
        assert kind.apply(model, batch.astype(jnp.bfloat16)).dtype == jnp.bfloat16
        return kind.loss(model, batch)

    config = kind.job(optimizer=rt.lazy(matrices_only), trainer={"compute_dtype": "bfloat16"})
    steps = Steps(config.replace(loss=loss))
    before = steps.state.params
    steps(BATCH)
    for old, new in zip(*map(jax.tree.leaves, (before, steps.state.params)), strict=True):
        assert new.dtype == np.float32 and np.array_equal(old, new) == (old.ndim == 1)


class Normed(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        return linen.BatchNorm(use_running_average=not train, momentum=0.999)(x)


def normed(key):
    return {**Normed().init(key, BATCH, False), "count": jnp.int32(0)}


def with_count(model, batch, train):
    variables = {name: model[name] for name in ("params", "batch_stats")}
    out, changed = jax.jit(lambda v: Normed().apply(v, batch, train, mutable=True))(variables)
    return out.mean(), {}, {**changed, "count": model["count"] + 1}


def test_the_loss_updates_what_is_carried_in_full_precision():
    trainer = {"grad_accum_iter": 2, "compute_dtype": "bfloat16"}
    config = job(model=rt.lazy(normed), loss=with_count, frozen=["batch_stats"], trainer=trainer)
    steps = Steps(config)
    steps(np.ones((4, 2), np.float32))
    buffers = steps.state.buffers
    assert buffers["count"] == 2
    assert buffers["batch_stats"]["BatchNorm_0"]["var"] == pytest.approx([0.999**2] * 2)
    with pytest.raises(rt.ConfigError, match=r"new values for 'batch_stats/.*`frozen`"):
        Steps(config.replace(frozen=()))(BATCH)
    with pytest.raises(rt.ConfigError, match="must be the whole model"):
        Steps(config.replace(loss=lambda model, batch: (0.0, {}, model["batch_stats"])))(BATCH)
    with pytest.raises(rt.ConfigError, match="the model comes third"):
        Steps(config.replace(loss=lambda model, batch: (0.0, model)))(BATCH)
    numbered = rt.lazy(lambda key: {"w": jnp.ones(2), "heat": 1.0})
    with pytest.raises(rt.ConfigError, match="another 'heat', but a Python number is not carried"):
        Steps(job(model=numbered, loss=lambda m, batch: (0.0, {}, m | {"heat": 0.5})))(BATCH)


class Stateful(eqx.Module):
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout

    def __init__(self):
        self.norm, self.dropout = eqx.nn.BatchNorm(2, "rows", mode="ema"), eqx.nn.Dropout(0.5)

    def __call__(self, x, state, key):
        x, state = self.norm(x, state)
        return self.dropout(x, key=key), state


def test_equinoxs_state_is_carried_and_its_layers_are_evaluated_in_inference_mode():
    def make(key):
        return dict(zip(("net", "state"), eqx.nn.make_with_state(Stateful)(), strict=True))

    def loss(model, batch, key, train):
        assert model["net"].dropout.inference == model["net"].norm.inference == (not train)
        each = jax.vmap(model["net"], (0, None, None), (0, None), axis_name="rows")
        out, state = each(batch, model["state"], key)
        return (out**2).mean(), {}, model | {"state": state}

    steps = Steps(job(model=rt.lazy(make), loss=loss, frozen=["state"]))
    steps(BATCH + 5)
    means = [x for x in jax.tree.leaves(steps.state.buffers) if x.shape == (2,)]
    assert means[0] == pytest.approx(BATCH.mean(0) + 5)
    assert np.isfinite(steps.runner.evaluate(steps.leaves, BATCH, 4)["loss"])


def test_a_callable_pytree_exports_its_forward_pass_and_a_dict_says_why_not(tmp_path):
    jit = {"enabled": True, "input_shape": (4, 2), "dtype": "float32"}
    fields = {"checkpoint": rt.CheckpointConfig(jit=jit), "trainer": {"max_iter": 1}}
    run = rt.launch(KINDS["equinox"].job(tmp_path / "equinox", **fields), local=True)
    export_checkpoint(run.run_dir, out := tmp_path / "out", format="jax", input_shape="4,2")
    flat = paths.flatten(rt.load_params(run.run_dir))
    weights = {n: {"w": flat[f"{n}/weight"].T, "b": flat[f"{n}/bias"]} for n in SHAPES}
    for file in (out / "model.jaxexport", *tmp_path.glob("equinox/**/exports/*")):
        forward = jax.export.deserialize(bytearray(file.read_bytes())).call
        assert np.allclose(forward(BATCH), apply_plain(weights, BATCH), atol=1e-6)
    with pytest.raises(rt.ConfigError, match="has no forward pass to export"):
        rt.launch(KINDS["dict"].job(tmp_path / "dict", **fields), local=True)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda key: Linen(), "return what its `init` gives"),
        (lambda rngs: {"a": Nnx(rngs=rngs)}, "Put them into an nnx.Dict"),
        (lambda key: {"count": jnp.int32(0)}, "nothing to train"),
        (lambda key: {"a/b": jnp.ones(1), "a": {"b": jnp.ones(1)}}, "two arrays would be saved"),
    ],
)
def test_what_is_no_model_is_refused(make, words):
    with pytest.raises(rt.ConfigError, match=words):
        program_of(job(model=rt.lazy(make)))
