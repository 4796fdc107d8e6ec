"""Real shared memory and real sockets: copies between keepers, checksums, saves and salvage."""

import contextlib
import os
import socket
from pathlib import Path

import jax
import numpy as np
import pytest

from raytrain.checkpoint.manager import EngineInputs
from raytrain.errors import PeerLost, SnapshotCorrupt, StorageError
from raytrain.protocol.commands import CopySnapshot
from raytrain.protocol.messages import SnapshotCopied, SnapshotStored
from raytrain.protocol.snapshots import SnapshotId
from raytrain.run.checkpoints import committed_steps, read_manifest
from raytrain.snapshot.capture import Snapshotter, plan_layout
from raytrain.snapshot.layout import Layout
from raytrain.snapshot.network import RemotePart
from raytrain.snapshot.restore import restore_snapshot
from raytrain.snapshot.source import SnapshotSource
from tests.checkpoint import helpers
from tests.snapshot.memory_keepers import SECRET, Keeper, source_of
from tests.snapshot.test_capture import abstract, arrays
from tests.trainer.support import assert_same_bits

STEP = SnapshotId(0, 3)


@pytest.fixture
def keepers():
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(contextlib.closing(Keeper(rank, 2))) for rank in (0, 1)]


def takers(keepers, like):
    ranks = np.arange(4).reshape(like[0].sharding.mesh.devices.shape) // 2
    layout = Layout(ranks, plan_layout(like, [0]).leaves)
    live = [jax.device_put(a, leaf.sharding) for a, leaf in zip(arrays(), like, strict=True)]
    return [Snapshotter(like, layout, each.rank, each.sink) for each in keepers], live


def take(keepers, like):
    each, live = takers(keepers, like)
    for keeper, taker in zip(keepers, each, strict=True):
        taker.take(STEP.step, live, {"step": 3})
        keeper.next(SnapshotStored)


def copy(keepers):
    for keeper, other in zip(keepers, reversed(keepers), strict=True):
        keeper.service.copy(CopySnapshot(0, STEP, other.rank, other.address))
    return [keeper.next(SnapshotCopied).snapshot for keeper in keepers]


def flip(keeper, rank, span=0):
    buffer = keeper.store.find(STEP, rank)
    buffer.view()[buffer.label.spans[span].offset] ^= 1


def remote(keeper, secret=SECRET):
    return SnapshotSource(STEP, 0, lambda rank: [RemotePart(keeper.address, secret, STEP, rank)])


def test_either_keeper_serves_the_whole_state_after_a_copy(keepers):
    take(keepers, abstract(fsdp=4))
    assert copy(keepers) == [STEP, STEP]
    for keeper in keepers:
        restored, meta = restore_snapshot(remote(keeper), abstract(data=2, tensor=2))
        assert_same_bits(restored, arrays())
        assert meta == {"step": 3}


def test_a_restored_state_is_not_the_snapshots_own_memory(keepers):
    take(keepers, like := abstract(fsdp=4))
    restored, _ = restore_snapshot(source_of(STEP, *keepers), like)
    for buffer in (buffer for keeper in keepers for buffer in keeper.store.buffers):
        buffer.view()[:] = bytes(buffer.size)
    assert_same_bits(restored, arrays())


@pytest.mark.parametrize("span", [0, -1], ids=["array", "header"])
def test_a_flipped_bit_falls_back_to_the_neighbour_and_then_is_refused(keepers, span):
    take(keepers, like := abstract(fsdp=4))
    copy(keepers)
    flip(keepers[0], 0, span)
    assert_same_bits(restore_snapshot(source_of(STEP, *keepers), like)[0], arrays())
    flip(keepers[1], 0, span)
    with pytest.raises(SnapshotCorrupt, match="Part 0 of the snapshot of step 3 is corrupt"):
        restore_snapshot(source_of(STEP, *keepers), like)


def test_a_corrupt_part_is_not_copied(keepers):
    take(keepers, abstract(fsdp=4))
    flip(keepers[0], 0)
    assert copy(keepers) == [STEP, None]
    assert [part.rank for part in keepers[1].store.parts] == [1]


def test_a_corrupt_label_hides_its_buffer(keepers):
    take(keepers, abstract(fsdp=4))
    buffer = keepers[0].store.find(STEP, 0)
    os.pwrite(buffer.descriptors[1], b"9", 12)
    assert buffer.label is None


def test_nothing_is_read_without_the_secret(keepers):
    take(keepers, abstract(fsdp=4))
    with pytest.raises(PeerLost, match="does not belong to this launch"):
        remote(keepers[0], b"another launch's").header()
    with socket.create_connection(keepers[0].address) as peer, peer.makefile("rb") as answers:
        peer.sendall(answers.read(32))  # Its own challenge, and then its own answer.
        peer.sendall(answers.read(32))
        assert answers.read() == b""


def test_nothing_is_copied_from_a_keeper_of_another_launch(keepers):
    with contextlib.closing(Keeper(1, 2, secret=b"another launch's")) as stranger:
        take([keepers[0], stranger], abstract(fsdp=4))
        assert copy([keepers[0], stranger]) == [None, None]


def test_snapshots_go_on_while_a_neighbour_is_silent(keepers):
    (taker, _), live = takers(keepers, abstract(fsdp=4))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        keepers[0].service.copy(CopySnapshot(0, STEP, 1, silent.getsockname()))
        for step in range(3, 12):
            taker.take(step, live, {})
            assert keepers[0].posted.get(timeout=60).step == step


@pytest.mark.parametrize(
    ("mesh", "is_whole"), [({"data": 2, "fsdp": 2}, True), ({"fsdp": 4}, False)]
)
def test_a_survivor_gives_up_the_state_if_it_has_all_of_it(keepers, mesh, is_whole):
    like = abstract(**mesh)[:1] + abstract(**mesh)[2:-1]
    ranks = np.arange(4).reshape(like[0].sharding.mesh.devices.shape) // 2
    values = arrays()[:1] + arrays()[2:-1]
    live = [jax.device_put(a, leaf.sharding) for a, leaf in zip(values, like, strict=True)]
    taker = Snapshotter(like, Layout(ranks, plan_layout(like, [0]).leaves), 1, keepers[1].sink)
    taker.salvage(3, live, {"step": 3}, absent=[0], room=2**20)
    assert len(keepers[1].service.close()) == is_whole
    if is_whole:
        restored, meta = restore_snapshot(source_of(SnapshotId(0, 3, True), keepers[1]), like)
        assert_same_bits(restored, values)
        assert meta == {"step": 3}


def save_from_memory(folder, keeper, spoil=lambda: None):
    state = helpers.place(helpers.host_state(1))
    leaves, saver = jax.tree.leaves(state), helpers.Recording(helpers.make_config(folder))
    like = jax.tree.leaves(helpers.abstract(state))
    taker = Snapshotter(like, plan_layout(like, [0]), 0, keeper.sink)
    taker.take(STEP.step, leaves, {})
    keeper.next(SnapshotStored)
    spoil()
    for leaf in leaves:
        leaf.delete()  # The save has nothing but the snapshot.
    saver.engine_inputs = EngineInputs(borrow=lambda: taker.lend(STEP.step, leaves))
    saver.save(3, state, {"step": 3})
    return saver


def test_a_save_from_a_snapshot_is_the_same_checkpoint(tmp_path, keepers):
    lent = save_from_memory(tmp_path / "lent", keepers[0])
    plain = helpers.Recording(helpers.make_config(tmp_path / "plain"))
    plain.save(3, helpers.place(state := helpers.host_state(1)), {"step": 3})
    lent.wait(), plain.wait()
    assert read_manifest(lent.location / 3)["arrays"] == read_manifest(plain.location / 3)["arrays"]
    for item in state:
        trees = (Path(each.location.url, "3", item, "_METADATA") for each in (lent, plain))
        assert len(set(map(Path.read_text, trees))) == 1
    assert_same_bits(lent.start(helpers.abstract(state, 2), dict).items, state)


def test_a_snapshot_that_turns_corrupt_is_not_saved(tmp_path, keepers):
    saver = save_from_memory(tmp_path, keepers[0], lambda: flip(keepers[0], 0))
    with pytest.raises(StorageError, match="changed in this host's memory"):
        saver.wait()
    saver.close()
    assert committed_steps(saver.location) == []
    assert [failure.kind for failure in keepers[0].failures] == ["corrupt_snapshot"]
