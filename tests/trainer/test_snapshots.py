"""The trainer's snapshots during a step, and its state when that is not donated."""

import dataclasses

import jax
import pytest

import raytrain as rt
from raytrain.run.checkpoint_paths import find_checkpoint
from raytrain.run.checkpoints import read_manifest
from raytrain.snapshot.capture import Snapshotter
from raytrain.trainer import runner
from raytrain.trainer.loop import train
from tests.snapshot.memory_keepers import Folder
from tests.trainer.support import LINK, Noisy, job, squared

pytestmark = pytest.mark.slow


def run(root, *overrides, **link):
    """The checksum of every array after six steps."""
    config = job(
        root,
        devices=2,
        model=rt.lazy(Noisy),
        loss=squared,
        optimizer=rt.AdamWConfig(),
        trainer={"max_iter": 6},
    ).override(*overrides)
    link = dataclasses.replace(LINK, snapshot_room=2**20, snapshot_interval=2, **link)
    train(config, link, jax.devices()[:2])
    return read_manifest(find_checkpoint(config.job.run_dir))["arrays"]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return run(tmp_path_factory.mktemp("reference"))


@pytest.mark.parametrize(("slack", "overlapped"), [(2**20, [3, 5]), (-1e9, [])])
def test_a_snapshot_that_a_step_copies_has_the_same_bits(
    tmp_path, monkeypatch, reference, slack, overlapped
):
    """Where the copying step takes too much memory, the blocking copy stands in."""
    steps, take = [], Snapshotter.take_in_background
    monkeypatch.setattr(runner, "COPYING_SLACK", slack)
    monkeypatch.setattr(
        Snapshotter, "take_in_background", lambda *a: (steps.append(a[1]), take(*a))
    )
    memory = Folder(tmp_path)
    assert run(tmp_path / "a", "recovery.overlap_snapshots=true", snapshot_sink=memory) == reference
    assert steps == overlapped
    assert b'"step": 5' in memory.header()
    assert run(tmp_path / "b", snapshot_source=memory) == reference


@pytest.mark.parametrize("keeps", [True, False])
def test_only_a_state_that_was_not_donated_is_salvaged(tmp_path, reference, keeps):
    memory, salvage, headers = Folder(tmp_path), [], []

    def during_step_five(phase, step):
        if (phase, step) == ("data", 4) and not headers:
            salvage[0](())
            headers.append(memory.header())

    link = {"offer_salvage": salvage.append, "show_phase": during_step_five}
    setting = f"recovery.keep_previous_state={keeps}"
    assert run(tmp_path / "a", setting, snapshot_sink=memory, **link) == reference
    assert (b'"step": 4' if keeps else b'"step": 3') in headers[0]
