"""The matrix optimizers divide their work among devices, and compute what one device does."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import raytrain as rt
from raytrain.engine.hlo import find_collectives
from raytrain.engine.mesh import make_mesh
from raytrain.optim.matrices import exchange
from raytrain.optim.matrices.tiles import Tiles
from raytrain.optim.matrices.tiling import Tiling
from raytrain.optim.matrices.whole import map_matrices
from raytrain.optim.roles import Role
from raytrain.trainer.model.sharding import follow_params, shardings_of, with_sharding
from raytrain.trainer.update.optimizer import Optimizer
from tests.optim.support import assert_close, jit, normal

SLOW = pytest.mark.slow
CONFIGS = [
    pytest.param(rt.MuonConfig(), id="muon"),
    pytest.param(rt.MuonConfig(adaptive=True), id="adaptive_muon", marks=SLOW),
    pytest.param(rt.ScionConfig(backend_steps=4), id="scion", marks=SLOW),
    pytest.param(rt.SoapConfig(block_size=4, epsilon=1e-3), id="soap", marks=SLOW),
    pytest.param(rt.KronConfig(block_size=4, normalize_grads=True), id="kron", marks=SLOW),
    pytest.param(rt.WhiteKronConfig(block_size=4, dtype="float32"), id="white_kron", marks=SLOW),
]
STACKS = {
    "layers": ((4, 8, 12), P(None, "fsdp", "expert")),
    "experts": ((2, 2, 12, 8), P(None, "expert", None, "fsdp")),
}


def mesh_of(**sizes):
    return make_mesh(sizes, jax.devices()[: math.prod(sizes.values())])


class Stacks(Optimizer):
    def _find_roles(self, abstract_model, scanned):
        return {name: Role("matrix", len(shape) - 2, 1) for name, (shape, _) in STACKS.items()}


def second_update(optimizer_config, mesh):
    """SOAP's first is zero. Gives the compiled step's text too."""
    data = rt.DataConfig(source=rt.lazy(list), batch_size=4)
    config = rt.Config(model=rt.lazy(nnx.Dict), dataloader_train=data, optimizer=optimizer_config)
    weights = {name: normal(0, *shape) for name, (shape, _) in STACKS.items()}
    params = {n: with_sharding(x, NamedSharding(mesh, STACKS[n][1])) for n, x in weights.items()}
    optimizer = Stacks(config, nnx.Dict(), params, mesh)
    state = jax.eval_shape(optimizer.init, params)
    abstract = follow_params(state, params, mesh, optimizer.state_sharding)
    with jax.set_mesh(mesh):
        state = jit(optimizer.init, out_shardings=shardings_of(abstract))(weights)
        update = jit(optimizer.update, out_shardings=shardings_of((params, abstract)))
        update = update.lower(params, abstract, params, np.float32(1)).compile()
    for seed in (1, 2):
        grads = {name: normal(seed, *x.shape) for name, x in weights.items()}
        updates, state = update(grads, state, weights, np.float32(1))
    return jax.device_get(updates), update.as_text()


@pytest.mark.parametrize("config", CONFIGS)
def test_no_device_receives_more_of_a_stack_than_its_share(config, capfd):
    updates, text = second_update(config, mesh_of(fsdp=2, expert=2))
    assert "rematerialization" not in capfd.readouterr().err
    results = find_collectives(text).counts
    # Only norms, counts and coefficients are summed or gathered: a few numbers for each layer.
    assert all(r.kind == "all-to-all" or r.bytes <= 4 * 4 * 3 for r in results), results
    moved = sum(r.bytes * times for r, times in results.items() if r.kind == "all-to-all")
    share = sum(4 * math.prod(shape) for shape, _ in STACKS.values()) / 4
    # At most the gradient and the momentum go out and the update comes back, the experts' twice.
    assert 2 * share <= moved <= 4.5 * share
    assert_close(updates, second_update(config, mesh_of(fsdp=1))[0], 1e-3)


LAYOUTS = {
    "more_than_fit_at_once": ({"fsdp": 4}, (9, 8, 4), 1, (None, "fsdp")),
    "fewer_than_devices": ({"fsdp": 2, "tensor": 2}, (2, 6, 10), 1, (None, "tensor", "fsdp")),
    "unstacked": ({"fsdp": 4}, (4, 7), 0, ("fsdp",)),
    "replicated": ({"data": 3}, (4, 4, 4), 1, ()),
    "partly_replicated": ({"data": 2, "expert": 2}, (3, 2, 4, 8), 2, (None, "expert")),
    "merged_axes": ({"fsdp": 2, "tensor": 2}, (3, 2, 4, 4), 1, (None, "tensor", "fsdp")),
}


@SLOW
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_matrix_and_tile_comes_back_to_its_place(layout, monkeypatch):
    monkeypatch.setattr(exchange, "ELEMENTS_AT_ONCE", 32)
    sizes, shape, stacked, spec = LAYOUTS[layout]
    role = Role("matrix", stacked, spec=spec)
    roles, x = {"w": role}, {"w": normal(0, *shape)}
    tiling = Tiling(role.layers(shape), role.flat(shape), (True, True), 4)

    def mark(tile, old, g):
        return g[::-1, ::-1] + old + tile % 7, g

    def cube(m, team):
        return team.total(m @ m.mT) @ m

    def run(x, mesh):
        tiles = Tiles(lambda *_: tiling, roles, mesh)
        state = {"w": tuple(jnp.sin(stack) for stack in tiling.split(x["w"]))}
        return tiles.update(mark, state, x), map_matrices(cube, x, roles, mesh)["w"]

    mesh = mesh_of(**sizes)
    tiles, cubes = jit(lambda x: run(x, mesh))(jax.device_put(x, NamedSharding(mesh, P(*spec))))
    assert_close(*jax.device_get((tiles, jit(lambda x: run(x, None)[0])(x))), 1e-6)
    m = x["w"].reshape(-1, *role.flat(shape))
    assert_close(np.asarray(cubes), (m @ m.mT @ m).reshape(shape))


def test_unstacked_layers_are_divided_like_a_stack():
    mesh, names = mesh_of(fsdp=4), "abcd"
    roles = dict.fromkeys(names, Role("matrix", spec=("fsdp",)))
    like = jax.ShapeDtypeStruct((8, 8), jnp.float32, sharding=NamedSharding(mesh, P("fsdp")))
    square = jit(lambda x: map_matrices(lambda m, team: team.total(m @ m.mT) @ m, x, roles, mesh))
    found = find_collectives(square.lower(dict.fromkeys(names, like)).compile().as_text())
    assert {result.kind for result in found.counts} == {"all-to-all"}
    assert found.total_bytes == 2 * 8 * 8 * 4
