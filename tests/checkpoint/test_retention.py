import errno
import math
import os
import re
import shutil

import pytest

import raytrain as rt
from raytrain.checkpoint.retention import steps_to_keep
from raytrain.errors import StorageError
from raytrain.run.checkpoints import committed_steps, read_scores, read_step_metrics
from tests.checkpoint.helpers import Recording, contents, make_config

SCORES = {1: 0.5, 2: 0.1, 3: math.nan, 5: 0.9, 6: 0.1}


@pytest.mark.parametrize(
    ("policy", "kept"),
    [
        ({}, {1, 2, 3, 4, 5, 6, 7}),
        ({"keep_last": 2}, {6, 7}),
        ({"keep_last": 1, "keep_every": 3}, {3, 6, 7}),
        ({"keep_every": 2}, {2, 4, 6, 7}),
        ({"keep_best": 1}, {2, 7}),
        ({"keep_last": 2, "keep_best": 2, "best_mode": "max"}, {1, 5, 6, 7}),
        ({"keep_best": 9}, {1, 2, 5, 6, 7}),
    ],
)
def test_policies(policy, kept):
    assert steps_to_keep(range(1, 8), SCORES, rt.CheckpointConfig(**policy)) == kept


def test_the_best_step_is_remembered_across_launches(tmp_path):
    config = make_config(tmp_path, keep_last=1, keep_best=1)
    first = Recording(config)
    for step, loss in [(1, 0.7), (2, 0.2)]:
        first.begin_save(step)
        first.note_metrics(step, {"val/loss": loss, "sample": "text"})
    first.wait()
    assert committed_steps(first.location) == [2]
    second = Recording(config)
    second.note_metrics(3, {"val/loss": 0.4})
    assert committed_steps(second.commit(3).location) == [2, 3]
    second.note_metrics(4, {"val/loss": 0.1})  # The last step is validated before it is saved.
    assert second.commit(4).location.list() == ["4"]


def test_a_score_that_is_known_in_time_is_committed_with_its_step(tmp_path, monkeypatch):
    saver = Recording(make_config(tmp_path, keep_best=1))
    monkeypatch.setattr(saver, "_write_metrics", lambda *_: None)  # As if killed at the commit.
    saver.note_metrics(1, {"val/loss": 0.4})
    assert read_scores(saver.commit(1).location, "val/loss") == {1: 0.4}
    assert read_step_metrics(saver.commit(2).location / 2) == {}


def test_a_metric_that_is_never_logged_is_pointed_out(tmp_path, log):
    saver = Recording(make_config(tmp_path, keep_best=1, best_metric="val/acuracy")).commit(1)
    saver.note_metrics(1, {"val/accuracy": 1.0})
    saver.wait()
    assert any("Did you mean 'val/accuracy'" in line for line in log)


@pytest.mark.parametrize("fault", ["typo", "not logged", "NaN", "damaged", "deleted"])
def test_a_step_that_cannot_be_ranked_is_kept(tmp_path, log, fault):
    def launch(scores, **settings):
        saver = Recording(make_config(tmp_path, keep_last=1, keep_best=1, **settings))
        for step, score in scores.items():
            saver.note_metrics(step, {} if score is None else {"val/loss": score})
            saver.commit(step)
        return saver.location

    folder = launch({1: {"not logged": None, "NaN": math.nan}.get(fault, 0.1)})
    if fault == "damaged":
        (folder / "1/metrics.json").write_bytes(b"{")
    elif fault == "deleted":
        (folder / "1/metrics.json").delete()
    launch({2: 0.5, 3: 0.6, 4: 0.7}, best_metric="val/los" if fault == "typo" else "val/loss")
    assert committed_steps(folder) == ([1, 2, 3, 4] if fault == "typo" else [1, 2, 4])
    assert sum("Keeping the checkpoint of step 1" in line for line in log) == 1


def test_steps_between_validations_go_once_the_metric_has_been_seen(tmp_path, log):
    saver = Recording(make_config(tmp_path, keep_best=1))

    def save(step, metrics):
        saver.note_metrics(step, {"loss": 1.0, **metrics})
        return committed_steps(saver.commit(step).location)

    assert [save(1, {}), save(2, {})] == [[1], [1, 2]]
    assert save(3, {"val/loss": 0.5}) == [3]
    assert [save(4, {}), save(5, {"val/other": 0.1}), save(6, {})] == [[3, 4], [3, 5], [3, 5, 6]]
    assert sum("once a validation has logged one" in line for line in log) == 1


def test_the_advice_on_a_full_disk_works(tmp_path, monkeypatch):
    def fsync(descriptor, real=os.fsync):
        if len(list(tmp_path.glob("p/g/run/checkpoints/*/model"))) > 3:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(StorageError, match="step 4 failed") as failure:
        Recording(make_config(tmp_path)).commit(1, 2, 3, 4)
    advised = int(re.search(r"keep_last=(\d+)", str(failure.value))[1])
    saver = Recording(make_config(tmp_path, keep_last=advised))
    assert saver.restore().meta["step"] == 3
    assert committed_steps(saver.commit(4, 5).location) == [4, 5]


def test_a_users_files_inside_an_item_and_behind_a_link_are_kept(tmp_path):
    saver = Recording(make_config(tmp_path)).commit(1, 2)
    folder, archive = tmp_path / "p/g/run/checkpoints", tmp_path / "archive"
    (folder / "1/model/notes.txt").write_text("mine")
    (folder / "2").rename(archive)
    (folder / "2").symlink_to(archive)
    before = contents(archive)
    Recording(make_config(tmp_path, keep_last=1)).commit(3)
    assert (saver.location / 1).files() == {"model/notes.txt": 4}
    assert contents(archive) == before


def test_only_what_the_run_wrote_is_deleted(tmp_path):
    saver = Recording(make_config(tmp_path, keep_last=1)).commit(3)
    folder = tmp_path / "p/g/run/checkpoints"
    shutil.copytree(
        (Recording(make_config(tmp_path, "other")).commit(1).location / 1).url, folder / "1"
    )
    shutil.copytree(folder / "3", folder / "3-for-the-paper")
    for name in ("notes.txt", "2/notes.txt", "3/notes.txt", "4/notes.txt", "9/notes.txt"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    theirs = contents(folder / "1"), contents(folder / "3-for-the-paper")

    assert saver.commit(4, 5).restore().meta["step"] == 5
    assert committed_steps(saver.location) == [1, 5]
    assert (contents(folder / "1"), contents(folder / "3-for-the-paper")) == theirs
    assert len(list(folder.rglob("notes.txt"))) == 5
    assert (saver.location / 3).list() == ["notes.txt"]
