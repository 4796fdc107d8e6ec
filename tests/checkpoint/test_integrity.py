"""Damage is found and set aside. Trouble with storage is never mistaken for damage."""

import errno
import json
import os
import random
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file

import raytrain as rt
from raytrain.checkpoint.listing import list_checkpoints
from raytrain.checkpoint.load import verify
from raytrain.cli.runs import checkpoints as command
from raytrain.errors import StorageError
from raytrain.export.command import export_checkpoint
from raytrain.run import checkpoints
from raytrain.run.checkpoints import Damaged, committed_steps
from raytrain.run.resume import check_launch
from tests.checkpoint.helpers import (
    Recording,
    assert_same,
    contents,
    flip_bit,
    host_state,
    make_config,
    values_file,
)


def test_a_change_to_any_file_is_caught(tmp_path):
    step = Recording(make_config(tmp_path)).commit(1).location / 1
    chance = random.Random(0)
    assert len(step.files()) > 20
    for name, size in step.files().items():
        file = Path(step.url, name)
        original = file.read_bytes()
        harms = [lambda file: file.unlink()]
        if size:
            harms.append(lambda file: os.truncate(file, file.stat().st_size - 1))
            harms.append(
                lambda f: flip_bit(f, chance.randrange(f.stat().st_size), chance.randrange(8))
            )
        for harm in harms:
            harm(file)
            with pytest.raises(Damaged):
                verify(step)
            file.write_bytes(original)
    verify(step)


def test_a_flipped_bit_sets_the_step_aside_for_the_one_before(root, log):
    falls_back(root, "flip", log)


@pytest.mark.parametrize("lost", ["values", checkpoints.MANIFEST, checkpoints.COMMIT])
def test_so_does_a_missing_file(tmp_path, lost, log):
    falls_back(tmp_path, lost, log)


def falls_back(root, harm, log):
    folder = Recording(make_config(root)).commit(1, 2).location
    file = values_file(folder / 2, "optim")
    if harm == "flip":
        data = file.read_bytes()
        file.write_bytes(data[:100] + bytes([data[100] ^ 4]) + data[101:])
    else:
        (file if harm == "values" else folder / 2 / harm).delete()
    evidence = values_file(folder / 2).read_bytes()

    again = Recording(make_config(root))
    assert_same(again.restore(devices=2, axis=1).items, host_state(1))
    assert again.steps_of("checkpoint_damaged") == [2]
    assert any(line.startswith("WARNING") and "/2 is damaged" in line for line in log)
    assert committed_steps(folder) == [1]

    again.commit(2, state=host_state(5))
    assert_same(rt.load_params(folder), host_state(5)["model"])
    assert values_file(folder / "2.damaged").read_bytes() == evidence
    states = [(row["step"], row["state"]) for row in list_checkpoints(folder)]
    assert states == [(1, "committed"), (2, "committed"), (2, "set aside")]


@pytest.mark.parametrize("lost", ["values", checkpoints.MANIFEST, checkpoints.COMMIT])
def test_with_no_whole_step_it_stops_and_writes_nothing(tmp_path, lost):
    config = make_config(tmp_path)
    folder = Recording(config).commit(1, 2).location
    for step in (folder / 1, folder / 2):
        (values_file(step) if lost == "values" else step / lost).delete()
    before = contents(tmp_path)
    for _ in range(2):
        again = Recording(config)
        with pytest.raises(Damaged, match=r"(?s)No whole checkpoint.*/2: .*missing.*/1: "):
            again.restore()
        with pytest.raises(Damaged, match="No whole checkpoint"):
            check_launch(config, None, False)
        assert not again.initialized and contents(tmp_path) == before


def test_steps_that_were_set_aside_prevent_a_fresh_start(tmp_path):
    folder = Recording(make_config(tmp_path)).commit(1).location
    checkpoints.set_aside(folder / 1, "a test")
    with pytest.raises(Damaged, match="set aside earlier"):
        Recording(make_config(tmp_path)).restore()


def test_readers_fall_back_but_change_nothing(tmp_path, capsys):
    folder = Recording(make_config(tmp_path)).commit(1, 2).location
    command(folder.parent.url, verify=True)
    assert capsys.readouterr().out.count("verified") == 2
    flip_bit(Path(values_file(folder / 2).url))
    before = contents(folder.url)

    assert_same(rt.load_params(folder), host_state(1)["model"])
    with pytest.raises(Damaged, match=r"wrong checksum of model/\w+/kernel"):
        rt.load_params(folder / 2)
    other = Recording(make_config(tmp_path, "other"))
    assert other.restore(resume=folder.url).meta["step"] == 1
    with pytest.raises(rt.RaytrainError, match="Damaged: step 2"):
        command(folder.url, verify=True, as_json=True)
    assert [row["state"] for row in json.loads(capsys.readouterr().out)] == ["verified", "damaged"]
    assert contents(folder.url) == before


def test_a_newer_format_is_refused_and_not_called_damage(tmp_path):
    config = make_config(tmp_path)
    manifest = Recording(config).commit(1, 2).location / 2 / checkpoints.MANIFEST
    manifest.write_json({"format": checkpoints.FORMAT + 1, "whatever": "comes"})
    before = contents(tmp_path)
    for attempt in (
        lambda: check_launch(config, None, False),
        Recording(config).restore,
        lambda: rt.load_params(config.job.run_dir),
    ):
        with pytest.raises(rt.ConfigError, match=r"format 2.*Upgrade raytrain"):
            attempt()
    assert contents(tmp_path) == before


def test_a_flipped_bit_in_the_format_number_is_damage(tmp_path):
    config = make_config(tmp_path)
    manifest = Path((Recording(config).commit(1, 2).location / 2 / checkpoints.MANIFEST).url)
    flip_bit(manifest, offset=len('{"format": '), bit=1)
    assert json.loads(manifest.read_bytes())["format"] == 3
    assert Recording(config).restore().meta["step"] == 1


def test_a_folder_that_cannot_be_listed_is_not_called_damage(tmp_path, monkeypatch):
    config = make_config(tmp_path)
    folder = Recording(config).commit(1, 2).location

    def scandir(path, real=os.scandir):
        if path == (folder / 2 / "optim").url:
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(StorageError, match="Permission denied"):
        Recording(config).restore()
    assert folder.list() == ["1", "2"]


def test_an_error_in_making_room_does_not_lose_the_save(tmp_path):
    folder = Recording(make_config(tmp_path)).commit(1, 2).location
    fails_once = mock.Mock(side_effect=[RuntimeError("no answer"), *[None] * 9])
    saver = Recording(make_config(tmp_path, keep_last=1), fails_once)
    saver.restore()
    saver.commit(3)
    assert committed_steps(folder) == [3]


def test_a_full_disk(tmp_path, monkeypatch):
    saver = Recording(make_config(tmp_path, keep_last=1)).commit(1)
    before = contents(tmp_path)

    def fsync(descriptor, real=os.fsync):
        if any(tmp_path.glob(f"p/g/run/checkpoints/2.*/*/{checkpoints.VALUES}*")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(StorageError, match=r"step 2 failed.*disk is full"):
            saver.commit(2)
    assert contents(tmp_path) == before
    assert committed_steps(saver.commit(3).location) == [3]


def test_a_launch_that_lost_its_lease_commits_and_deletes_nothing(tmp_path):
    def lost():
        raise StorageError("another launch has taken over")

    config = make_config(tmp_path, keep_last=1)
    folder = Recording(config).commit(1).location
    with pytest.raises(StorageError, match="taken over"):
        Recording(config, lost).commit(2)
    assert committed_steps(folder) == [1]
    before = contents(tmp_path)  # What is there of step 2 could be the new holder's.
    with pytest.raises(StorageError, match="taken over"):
        Recording(config, lost).commit(2)
    assert contents(tmp_path) == before
    assert Recording(config).commit(3).location.list() == ["3"]


def test_an_export_falls_back_too(tmp_path, warnings):
    saver = Recording(make_config(tmp_path))
    for step in (1, 2):
        shapes = {"kernel": (2, 2), "bias": (2,)}
        model = {name: np.full(shape, step, np.float32) for name, shape in shapes.items()}
        saver.commit(step, state={"model": model})
    (saver.location / "2/model/manifest.ocdbt").delete()
    export_checkpoint(saver.location.url, folder := tmp_path / "out")
    assert load_file(folder / "model.safetensors")["bias"].tolist() == [1, 1]
    assert any("/2 is damaged" in warning for warning in warnings)
