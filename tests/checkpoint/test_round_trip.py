"""What is saved comes back, on any mesh, and also through plain Orbax."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import raytrain as rt
from raytrain.checkpoint import orbax_adapter, reader
from raytrain.checkpoint.load import verify
from raytrain.distributed.checksum import MODULUS, checksum
from raytrain.run.checkpoint_paths import find_checkpoint
from raytrain.run.checkpoints import committed_steps, read_meta
from tests.checkpoint.helpers import (
    Recording,
    abstract,
    assert_same,
    host_state,
    make_config,
    place,
)


def odd_state():
    generator = np.random.default_rng(0)
    params = {
        "layers": {"0": {"kernel": generator.normal(size=(8, 12)).astype(jnp.bfloat16)}},
        "int8": generator.integers(-128, 128, (4, 6), np.int8),
        "flags": np.array([True, False, True]),
        "special": np.array([np.nan, np.inf, -0.0, 0.0], np.float32),
        "zeros": np.zeros((64, 64), np.float32),
    }
    adam = optax.ScaleByAdamState(np.int32(3), params["layers"], params["layers"])
    return {
        "model": params,
        "ema": {},
        "optim": (adam, optax.EmptyState(), {"masked": optax.MaskedNode(), "none": None}),
        "trainer": {"step": np.int32(1), "guard": {}, "list": [np.float32(1.5)]},
    }


def test_a_step_comes_back_from_each_kind_of_storage(root):
    saver = Recording(make_config(root)).commit(7)
    assert saver.poll() == [7] and saver.poll() == []
    assert saver.events[0]["bytes"] == sum(x.nbytes for x in jax.tree.leaves(host_state(7)))

    loader = Recording(make_config(root))
    start = loader.restore(devices=2, axis=1)
    assert_same(start.items, host_state(7))
    assert start.meta["data"] == {"at": 7} and start.source == f"{root}/p/g/run/checkpoints/7"
    assert not loader.initialized
    assert_same(rt.load_params(f"{root}/p/g/run"), host_state(7)["model"])


@pytest.mark.parametrize(("devices", "axis"), [(4, 0), (4, 1), (1, 0)])
def test_odd_types_and_trees_on_another_mesh(tmp_path, monkeypatch, devices, axis):
    monkeypatch.setattr(orbax_adapter, "CHUNK_BYTES", 1024)
    monkeypatch.setattr(reader, "BATCH_BYTES", 3000)
    state = odd_state()
    state["model"] |= {
        "nothing": np.zeros((0, 3), np.float32),
        "complex": np.array([1 + 2j, 3j], np.complex64),
        "uint4": np.array([0, 7, 15, 1], jnp.uint4),
        "int4": np.array([-8, 7, -1, 1], jnp.int4),
        "fp8": np.array([0.5, -2], jnp.float8_e4m3fn),
    }
    saver = Recording(make_config(tmp_path)).commit(1, state=state)
    blank = jax.tree.map(np.ones_like, state)
    items = saver.restore(blank, devices=devices, axis=axis).items
    assert_same(items, state)
    shardings = jax.tree.map(lambda x: x.sharding, (items, abstract(state, devices, axis)))
    assert shardings[0] == shardings[1]
    verify(saver.location / 1)


def test_typed_random_keys(tmp_path):
    items = place(host_state(1))
    sharding = items["scheduler"]["count"].sharding
    items["trainer"]["callbacks"] = {"key": jax.device_put(jax.random.key(5), sharding)}
    saver = Recording(make_config(tmp_path))
    saver.save(1, items, {"step": 1})
    saver.wait()
    like = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), items
    )
    assert_same(saver.start(like, dict).items, items)


def test_64_bit_weights_are_verified_before_they_are_rounded(tmp_path):
    state = {"model": {"w": np.random.default_rng(0).normal(size=(8, 4))}}
    with jax.enable_x64(True):
        saver = Recording(make_config(tmp_path)).commit(1, state=state)
    assert_same(rt.load_params(saver.location), state["model"])
    rounded = jax.tree.map(np.float32, state)
    assert_same(saver.restore(jax.tree.map(np.zeros_like, rounded)).items, rounded)


def test_plain_orbax_reads_it(tmp_path):
    import orbax.checkpoint as ocp
    from orbax.checkpoint import v1

    state = odd_state()
    folder = Recording(make_config(tmp_path)).commit(3, state=state).location.url
    assert_same(ocp.StandardCheckpointer().restore(f"{folder}/3/model"), state["model"])
    assert_same(v1.load_checkpointables(f"{folder}/3")["model"], state["model"])
    with ocp.CheckpointManager(folder) as manager:
        like = abstract(state, axis=1)
        names = ("model", "optim", "trainer")
        wanted = ocp.args.Composite(**{n: ocp.args.StandardRestore(like[n]) for n in names})
        restored = manager.restore(manager.latest_step(), args=wanted)
    for name in names:
        assert_same(restored[name], state[name])
    assert restored.model["zeros"].sharding == like["model"]["zeros"].sharding


def test_arrays_may_be_donated_as_soon_as_save_returns(tmp_path, monkeypatch):
    donated, write = threading.Event(), orbax_adapter.ItemSave.write
    monkeypatch.setattr(orbax_adapter.ItemSave, "write", lambda *a: donated.wait() and write(*a))
    step = jax.jit(lambda tree: jax.tree.map(lambda x: x + 1, tree), donate_argnums=0)
    items = step(place(host_state(1)))  # The device's own buffers, which it would overwrite.
    expected = jax.tree.map(lambda x: x + 1, host_state(1))
    saver, meta = Recording(make_config(tmp_path)), {"step": 1, "data": [1]}
    saver.save(1, items, meta)
    meta["data"].append(2)
    jax.block_until_ready(step(step(items)))
    assert saver.poll() == [] and committed_steps(saver.location) == []
    donated.set()
    saver.wait()
    start = saver.restore()
    assert_same(start.items, expected)
    assert start.meta["data"] == [1]


def test_a_step_that_is_committed_is_kept_when_saved_again(tmp_path):
    saver = Recording(make_config(tmp_path)).commit(1).commit(1, state=host_state(9))
    assert saver.poll() == [1, 1] and saver.steps_of("checkpoint") == [1]
    assert_same(saver.restore().items, host_state(1))


def test_synchronous_saves(tmp_path):
    saver = Recording(make_config(tmp_path, dcp_async_mode_enabled=False))
    saver.begin_save(1)
    assert committed_steps(saver.location) == [1]


def test_load_params_lays_the_ema_over_the_model(tmp_path):
    folder = Recording(make_config(tmp_path)).commit(1, 2).location
    state = host_state(2)
    for path in (folder.parent, folder, folder / 2):
        assert read_meta(find_checkpoint(path.url))["step"] == 2
    assert_same(rt.load_params(folder.url, ema=True), state["model"] | state["ema"]["slow"])
    assert_same(rt.load_params(folder.url, ema="fast"), state["model"] | state["ema"]["fast"])
    assert_same(rt.load_params(f"{folder}/1/"), host_state(1)["model"])
    with pytest.raises(rt.ConfigError, match="Did you mean 'fast'"):
        rt.load_params(folder.url, ema="fest")
    with pytest.raises(rt.ConfigError, match="does not exist"):
        rt.load_params(tmp_path / "typo")
    with pytest.raises(rt.ConfigError, match="holds no committed checkpoint"):
        rt.load_params(tmp_path)


@pytest.mark.parametrize("shape", [(200_000,), (6, 10), (3, 4, 70_000), (2**20 + 2, 2)])
def test_checksums_add_up_over_any_partition(shape):
    array = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    total = checksum(array, [0] * array.ndim)
    for axis, size in enumerate(shape):
        first, second = np.split(array, [size // 3], axis)
        corner = [size // 3 * (i == axis) for i in range(array.ndim)]
        assert (checksum(first, [0] * array.ndim) + checksum(second, corner)) % MODULUS == total
        assert checksum(np.roll(array, 1, axis), [0] * array.ndim) != total


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int8, np.float64])
def test_every_flipped_bit_changes_the_checksum(dtype):
    array = np.arange(12).reshape(3, 4).astype(dtype)
    total = checksum(array, (5, 0))
    for bit in range(array.nbytes * 8):
        other = array.copy()
        other.view(np.uint8).reshape(-1)[bit // 8] ^= 1 << bit % 8
        assert checksum(other, (5, 0)) != total
