"""Snapshots hold each byte once, and restore onto any mesh."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from raytrain.axes import AXES
from raytrain.engine.mesh import make_mesh
from raytrain.snapshot import restore
from raytrain.snapshot.capture import Snapshotter, plan_layout
from raytrain.snapshot.layout import Layout
from raytrain.snapshot.restore import restore_snapshot
from tests.snapshot.memory_keepers import Folder
from tests.trainer.support import assert_same_bits

SPECS = [P("fsdp", "tensor"), P(None, ("tensor", "data")), P(), P("fsdp"), P(), P(), P("data")]


def arrays():
    return [
        np.arange(64 * 32, dtype=np.float32).reshape(64, 32),
        np.arange(12 * 8).reshape(12, 8).astype(jnp.bfloat16),
        np.arange(1024, dtype=np.int32),
        np.arange(8) % 3 == 0,
        np.int32(7),
        np.zeros((0, 3), np.float32),
        jax.random.split(jax.random.key(0), 4),
    ]


def abstract(**sizes):
    shape = dict.fromkeys(AXES, 1) | sizes
    mesh = make_mesh(shape, jax.devices()[: np.prod(list(shape.values()))])
    return [
        jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=NamedSharding(mesh, spec))
        for array, spec in zip(arrays(), SPECS, strict=True)
    ]


def take(folder, like, hosts):
    """Each of `hosts` ranks stores its part, and then the arrays are gone."""
    ranks = np.arange(4).reshape(like[0].sharding.mesh.devices.shape) * hosts // 4
    layout = Layout(hosts - 1 - ranks, plan_layout(like, [0]).leaves)
    live = [jax.device_put(a, leaf.sharding) for a, leaf in zip(arrays(), like, strict=True)]
    for rank in range(hosts):
        Snapshotter(like, layout, rank, Folder(folder, rank)).take(3, live, {"step": 3})
    for array in live:
        array.delete()


@pytest.mark.parametrize("hosts", [1, 2, 4])
@pytest.mark.parametrize("before", [{"fsdp": 2, "tensor": 2}, {"data": 2, "tensor": 2}], ids=str)
def test_a_snapshot_restores_onto_any_mesh(tmp_path, monkeypatch, before, hosts):
    monkeypatch.setattr(restore, "READ_BYTES", 9000)
    take(tmp_path, abstract(**before), hosts)
    for after in (before, {}, {"fsdp": 4}, {"data": 2, "fsdp": 2}):
        like = abstract(**after)
        restored, meta = restore_snapshot(Folder(tmp_path), like)
        assert meta == {"step": 3}
        assert_same_bits(restored, arrays())
        for array, leaf in zip(restored, like, strict=True):
            assert array.dtype == leaf.dtype
            assert array.sharding.is_equivalent_to(leaf.sharding, leaf.ndim)


def test_replicas_are_stored_once_and_spread_over_the_hosts(tmp_path):
    take(tmp_path, abstract(data=4), hosts=2)
    parts = [file.stat().st_size for file in tmp_path.glob("*.data")]
    whole = sum(array.nbytes for array in arrays()[:-1])
    assert whole < sum(parts) < 1.1 * whole
    assert min(parts) > whole / 4


def test_another_state_is_refused(tmp_path):
    take(tmp_path, abstract(data=4), hosts=1)
    with pytest.raises(ValueError, match="another state"):
        restore_snapshot(Folder(tmp_path), abstract()[1:])
