"""Masks, tiles, stacks, storage types and the other fields that no rule test covers."""

from pathlib import Path

import jax
import numpy as np
import pytest

import raytrain as rt
from raytrain.config.optimizers import OPTIMIZERS
from raytrain.optim.matrices.tiling import Tiling, merge_axes, squarest
from raytrain.optim.roles import Role
from tests.optim.state_listing import listing
from tests.optim.support import assert_close, normal, updates_of

slow = pytest.mark.slow
DECAYING = [kind for kind in OPTIMIZERS.values() if "weight_decay_mask" in kind.model_fields]
QUIET = rt.WhiteKronConfig(noise_scale=0, dtype="float32")


def abstract_state(config, *shape):
    params = {"w": jax.ShapeDtypeStruct(shape, np.float32)}
    state = jax.eval_shape(config.build(1.0).init, params)
    return {jax.tree_util.keystr(k): x for k, x in jax.tree.leaves_with_path(state)}


def tile_shapes(config, *shape):
    state = abstract_state(config, *shape).items()
    return [x.shape for key, x in state if "per_tile" in key and not key.endswith(("nu", "bounds"))]


@pytest.mark.parametrize(
    "kind", [k if k is rt.AdamWConfig else pytest.param(k, marks=slow) for k in DECAYING]
)
def test_one_weight_decay_masked_by_path(kind):
    rates = {"weight_decay": 0.2, "adam_weight_decay": 0.2, "weight_decay_rate": 0.1}
    rates = {field: value for field, value in rates.items() if field in kind.model_fields}
    config = kind(**rates, weight_decay_mask="layers", no_weight_decay=("*/bias", "layers.1"))
    zeros = np.zeros((1, 2), np.float32)
    layer = {"gain": zeros, "bias": zeros}
    updates = updates_of(config, {"layers": [layer, layer], "out": zeros}, rate=0.5, start=3.0)
    assert_close(updates["layers"][0].pop("gain"), zeros - 0.3)
    assert not np.any(jax.tree.leaves(updates))


@pytest.mark.parametrize("kind", [rt.SoapConfig, rt.KronConfig, rt.WhiteKronConfig, rt.ScionConfig])
@slow
def test_clipping_comes_first(kind):
    g = normal(0, 3, 4) * np.float32([[10], [0.1], [3]])
    clipped = g / np.maximum(1, np.linalg.norm(g, axis=1, keepdims=True))
    expected = updates_of(kind(max_grad_norm=None), clipped)
    assert_close(updates_of(kind(max_grad_norm=1), g), expected, 1e-2)


@slow
@pytest.mark.parametrize("kind", [rt.KronConfig, rt.WhiteKronConfig])
def test_normalize_grads_takes_each_layer_to_unit_norm(kind):
    g = normal(0, 1, 2, 4) * np.float32([[100], [0.01]])
    unit = g / np.linalg.norm(g, axis=-1, keepdims=True)
    config = kind(scanned_layers="*", max_grad_norm=None)
    assert_close(updates_of(config.replace(normalize_grads=True), g), updates_of(config, unit))


@pytest.mark.parametrize(
    ("config", "shape", "expected"),
    [
        (rt.SoapConfig(), (64, 64), [(1, 64, 64)] * 4),
        (rt.SoapConfig(one_diag=True), (8, 4), [(1, 8, 8)] * 2),
        (rt.SoapConfig(one_diag=True, max_precond_dim=7), (8, 4), [(1, 4, 4)] * 2),
        (rt.SoapConfig(max_precond_dim=300), (1000, 256), [(1, 256, 256)] * 2),
        (rt.SoapConfig(block_size=4), (8, 4), [(2, 4, 4)] * 4),
        (rt.SoapConfig(partition_grads_into_blocks=False), (300, 300), [(1, 300, 300)] * 4),
        (rt.SoapConfig(), (2, 3, 4), [(1, 6, 6), (1, 4, 4)] * 2),
        (rt.SoapConfig(target_merged_dim_size=3), (2, 2, 2), [(1, 2, 2)] * 6),
        (rt.SoapConfig(merge_small_dims=False), (2, 2, 2), [(1, 2, 2)] * 6),
        (rt.KronConfig(), (256, 256), [(1, 256, 256)] * 2),
        (rt.KronConfig(), (9,), [(1, 9)]),
        (rt.KronConfig(min_ndim_triangular=1), (9,), [(1, 9, 9)]),
        (rt.KronConfig(min_ndim_triangular=3), (8, 4), [(1, 8), (1, 4)]),
        (rt.KronConfig(max_size_triangular=7), (8, 4), [(1, 8), (1, 4, 4)]),
        (rt.KronConfig(memory_save_mode="one_diag"), (4, 8), [(1, 4, 4), (1, 8)]),
        (rt.KronConfig(memory_save_mode="all_diag"), (4, 8), [(1, 4), (1, 8)]),
        (rt.KronConfig(block_size=4), (9, 4), [(2, 4, 4), (2, 4, 4), (1, 1, 1), (1, 4, 4)]),
        (rt.KronConfig(partition_grads_into_blocks=False), (300, 300), [(1, 300, 300)] * 2),
        (rt.KronConfig(), (2, 3, 4), [(1, 6, 6), (1, 4, 4)]),
        (rt.KronConfig(target_merged_dim_size=3), (2, 2, 2), [(1, 2, 2)] * 3),
        (rt.KronConfig(merge_small_dims=False), (2, 2, 2), [(1, 2, 2)] * 3),
        (rt.KronConfig(scanned_layers="w"), (5, 3, 3), [(5, 3, 3)] * 2),
        (rt.WhiteKronConfig(), (8, 2, 3), [(1, 8, 8), (1, 6, 6)]),
        (rt.WhiteKronConfig(max_size_dense=7, block_size=2), (8, 4), [(2, 8), (2, 2, 2)]),
    ],
)
def test_factor_shapes(config, shape, expected):
    assert tile_shapes(config, *shape) == expected


@pytest.mark.parametrize(
    ("kind", "field", "parts"),
    [
        *((k, "mu_dtype", [".mu"]) for k in OPTIMIZERS.values() if "mu_dtype" in k.model_fields),
        (rt.SoapConfig, "precond_dtype", [".statistics", ".bases"]),
        (rt.KronConfig, "precond_dtype", [".per_tile"]),
        (rt.WhiteKronConfig, "dtype", [".mu", ".factors"]),
        (rt.AdafactorConfig, "dtype_momentum", [".ema"]),
    ],
)
def test_storage_types(kind, field, parts):
    momentum = {"momentum": 0.9} if kind is rt.AdafactorConfig else {}
    for dtype in ("bfloat16", "float32"):
        state = abstract_state(kind(**{field: dtype}, **momentum), 4, 4)
        named = {x.dtype.name for key, x in state.items() if any(part in key for part in parts)}
        assert named == {dtype}


@slow
@pytest.mark.parametrize("kind", [rt.SoapConfig, rt.KronConfig])
def test_bfloat16_preconditioners_are_computed_in_float32(kind):
    g = normal(0, 4, 3, 3)
    halved = updates_of(kind(precond_dtype="bfloat16", mu_dtype="bfloat16"), g)
    assert_close(halved, updates_of(kind(), g), 0.1)


def test_kron_precisions_and_layer_batches_reach_the_program():
    def program(**fields):
        tx = rt.KronConfig(scanned_layers="*", **fields).build(1.0)
        w = jax.ShapeDtypeStruct((14, 3, 3), np.float32)
        return str(jax.make_jaxpr(lambda w: tx.update(w, tx.init(w), w))(w))

    refit = program(precond_update_precision="float32")
    assert "HIGHEST" in refit and "f32[7,3,3]" not in refit
    applied = program(
        precond_grads_precision="float32", lax_map_scanned_layers=True, lax_map_batch_size=7
    )
    assert "HIGHEST" in applied and "Precision.HIGH," in applied and "f32[7,3,3]" in applied


@slow
def test_kron_gives_the_same_result_a_few_layers_at_a_time():
    g, config = normal(0, 3, 5, 3, 3), rt.KronConfig(scanned_layers="*")
    batched = config.replace(lax_map_scanned_layers=True, lax_map_batch_size=2)
    assert_close(updates_of(batched, g), updates_of(config, g))


@slow
def test_every_tile_has_its_own_noise():
    g = np.stack([normal(0, 2, 4)] * 2, axis=1)
    updates = updates_of(rt.KronConfig(scanned_layers="*"), {"a": g, "b": g})
    assert len({tuple(layer) for u in updates.values() for layer in u[-1]}) == 4


@slow
@pytest.mark.parametrize("config", [rt.SoapConfig(max_grad_norm=None), QUIET], ids=lambda c: c.name)
def test_tiles_are_independent(config):
    g = normal(0, 4, 5, 6)
    tiles = [[g[:, rows, j : j + 3] for j in (0, 3)] for rows in (slice(3), slice(3, 5))]
    updates = updates_of(config.replace(block_size=3), {"whole": g, "tiles": tiles})
    assert_close(updates["whole"], np.block(updates["tiles"]))


@slow
@pytest.mark.parametrize(
    "config",
    [
        rt.AdafactorConfig(min_dim_size_to_factor=4),
        rt.MuonConfig(),
        rt.MuonConfig(adaptive=True),
        rt.ScionConfig(),
        rt.SoapConfig(max_grad_norm=None),
        QUIET,
    ],
    ids=lambda config: config.name,
)
def test_stacked_attention_kernels_are_the_matrices_they_hold(config):
    g = normal(0, 3, 2, 4, 4) * np.float32([1, 30])[:, None, None]
    gradients = {"query": g.reshape(3, 2, 4, 2, 2), "out": g.reshape(3, 2, 2, 2, 4)}
    roles = {"query": Role("matrix", 1, 1), "out": Role("matrix", 1, 2)}
    updates = updates_of(config, {**gradients, "apart": [g[:, 0], g[:, 1]]}, 0.1, roles=roles)
    for name in roles:
        assert_close(updates[name].reshape(g.shape), np.stack(updates["apart"], 1), 1e-3)


def test_axes_merge_but_never_below_two():
    assert merge_axes((64, 64), 8192) == (64, 64)
    assert merge_axes((3, 3, 3, 16), 8192) == (27, 16)
    assert merge_axes((3, 3, 512, 512), 2048) == (9, 512, 512)
    assert merge_axes((4096, 16, 64), 2048) == (4096, 1024)
    assert squarest((3, 3, 8, 64)) == (72, 64)


def test_tiling_loses_nothing():
    tiling = Tiling(layers=2, shape=(5, 3, 7), dense=(True, False, True), block=2)
    x = normal(0, 2, 5, 3, 7)
    assert tiling.stacks() == [(12, 2, 3, 2), (4, 2, 3, 1), (6, 1, 3, 2), (2, 1, 3, 1)]
    np.testing.assert_array_equal(jax.jit(lambda x: tiling.join(tiling.split(x)))(x), x)


def test_states_have_the_form_in_which_the_release_stored_them():
    assert list(listing()) == Path(__file__).with_name("states-0.1.0.txt").read_text().splitlines()
