import json
import os
import struct
import sys
import threading
import uuid
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from raytrain.records.media import write_image
from raytrain.records.recorder import Recorder
from raytrain.session import reporter
from raytrain.session.log_book import LogBook
from raytrain.session.reporter import Reporter
from raytrain.storage.location import Location
from raytrain.trackers import feed, tensorboard
from tests.clusters import eventually


@pytest.fixture(params=["disk", "remote"])
def run(request, tmp_path):
    return Location(tmp_path / "run" if request.param == "disk" else f"memory://{uuid.uuid4().hex}")


class Launch:
    """A driver's reporter, with one tracker, over a real run folder."""

    def __init__(self, run, tracker, wandb_mode="disabled", env=None):
        job = SimpleNamespace(project="p", group="g", name="n", wandb_mode=wandb_mode)
        job.run_dir = run.url
        config = SimpleNamespace(job=job, cluster=SimpleNamespace(env=env or {}), to_dict=dict)
        logs = LogBook(run, hosts=1, write=lambda file, content: None)
        self.run, self.tracker, self.reporter = run, tracker, Reporter(config, logs)
        self.reporter.recorder = Recorder(run)
        self.reporter.event("launch")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.reporter.close_trackers(60)
        self.reporter.recorder.close()

    def attempt(self, steps, value, seen_until=None):
        """Log steps[1:] from a restore of steps[0]. The tracker misses those after `seen_until`."""
        self.reporter.recorder.rewind(steps[0])
        self.reporter.event("restored", step=steps[0], source="fresh")
        self.reporter.use_tracker(self.tracker, steps[0])
        for step in steps[1:]:
            values = {"loss": value}
            if step == 5:
                picture = write_image(self.run, 5, "picture", np.eye(3))
                values |= {"note": "hello", "picture": picture}
            is_seen = seen_until is None or step <= seen_until
            (self.reporter if is_seen else self.reporter.recorder).metrics(step, values)


def launch(run, tracker, steps, value, seen_until=None, **settings):
    with Launch(run, tracker, **settings) as driver:
        driver.attempt(steps, value, seen_until)


def eventful_life(run, tracker, **settings):
    """A driver dies with its tracker behind. The next one's recovers with its tracker ahead."""
    launch(run, tracker, range(8), 1.0, seen_until=3, **settings)
    with Launch(run, tracker, **settings) as driver:
        driver.attempt(range(6, 13), 2.0)
        eventually(lambda: driver.reporter._feeds[tracker]._step == 12, every=0.01)
        driver.attempt(range(9, 15), 3.0)
    return [(step, 1.0 if step <= 6 else 2.0 if step <= 9 else 3.0) for step in range(1, 15)]


def on_disk(folder, tmp_path):
    for name in folder.files():
        (Location(tmp_path) / "copy" / name).write_bytes((folder / name).read_bytes())
    return tmp_path / "copy"


@pytest.mark.slow
def test_tensorboards_own_reader_sees_one_history(run, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setattr(tensorboard, "FILE_BYTES", 200)
    expected = eventful_life(run, "tensorboard")
    reader = EventAccumulator(str(on_disk(run / "tensorboard", tmp_path))).Reload()
    assert [(event.step, event.value) for event in reader.Scalars("loss")] == expected
    assert [(image.step, image.width) for image in reader.Images("picture")] == [(5, 3)]
    assert [text.tensor_proto.string_val for text in reader.Tensors("note")] == [[b"hello"]]


@pytest.mark.slow
def test_a_tensorboard_that_is_open_forgets_the_rewound_steps(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = Location(tmp_path)
    launch(run, "tensorboard", range(5), 1.0)
    reader = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    launch(run, "tensorboard", range(2, 4), 2.0)
    assert [event.value for event in reader.Reload().Scalars("loss")] == [1.0, 1.0, 2.0]


def wandb_history(file):
    """The rows in a .wandb file: a LevelDB log of protocol buffers, after a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, offset, payload, block = Path(file).read_bytes(), 7, b"", 32768
    while offset + 7 <= len(data):
        if block - offset % block < 7:
            offset += block - offset % block
            continue
        _, length, kind = struct.unpack_from("<IHB", data, offset)
        payload += data[offset + 7 : offset + 7 + length]
        offset += 7 + length
        if kind in (1, 4):  # A whole record, or the last piece of one.
            items, payload = Record.FromString(payload).history.item, b""
            if items:
                yield {i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in items}


@pytest.mark.slow
def test_wandbs_real_client_ends_with_one_run_and_one_history(run, tmp_path, monkeypatch, warnings):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    import wandb

    # W&B numbers the folder of a second start within one second.
    (run / "wandb/run-id").write_bytes(b"c0ffee")
    (run / "wandb/offline-run-20250101_000000-c0ffee-1/run-c0ffee.wandb").write_bytes(b"earlier")
    try:
        expected = eventful_life(run, "wandb", wandb_mode="offline")
    finally:
        wandb.teardown()
    assert warnings == []
    folder = on_disk(run / "wandb", tmp_path)
    (file,) = folder.glob("offline-run-*/*.wandb")
    assert file.stem == f"run-{(folder / 'run-id').read_text()}"
    rows = list(wandb_history(file))
    assert [(row["_step"], row["loss"]) for row in rows] == expected
    assert rows[4]["note"] == "hello" and len(list(folder.rglob("picture*.png"))) == 1


@pytest.fixture
def strict(monkeypatch):
    """A tracker by the name of "strict"."""
    tracker = Strict()
    monkeypatch.setitem(reporter._TRACKERS, "strict", ("Strict", lambda config: tracker))
    return tracker


class Strict:
    """A service that rejects older steps, as W&B's does."""

    def __init__(self):
        self.rows, self.before_write = {}, lambda: None

    def resume(self, step):
        return max(self.rows, default=-1) + 1

    def write(self, step, values, timestamp):
        self.before_write()
        assert step > max(self.rows, default=-1)
        self.rows[step] = values["loss"]

    def flush(self): ...
    def close(self): ...


def test_a_tracker_that_rejects_older_steps_gets_each_once(tmp_path, strict, warnings):
    eventful_life(Location(tmp_path), "strict")
    assert list(strict.rows) == list(range(1, 15)) and warnings == []


def test_a_tracker_that_hangs_stalls_nothing_and_catches_up(tmp_path, strict, monkeypatch):
    monkeypatch.setattr(feed, "MAX_BACKLOG", 4)
    strict.before_write = (released := threading.Event()).wait
    with Launch(Location(tmp_path), "strict") as driver:
        driver.attempt(range(20), 1.0)
        driver.attempt(range(10, 30), 2.0)
        assert not strict.rows
        released.set()
    assert list(strict.rows) == list(range(1, 30)) and strict.rows[29] == 2.0


def test_a_tracker_that_was_down_catches_up(tmp_path, strict, warnings):
    def fail_once():
        if len(strict.rows) == 3 and not warnings:
            raise ConnectionError("unreachable")

    strict.before_write = fail_once
    with Launch(Location(tmp_path), "strict") as driver:
        driver.attempt(range(9), 1.0)
        eventually(lambda: warnings, every=0.01)
    assert list(strict.rows) == list(range(1, 9)) and "unreachable" in warnings[0]


def test_an_absent_tracker_gives_its_install_line(tmp_path, monkeypatch, warnings):
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    launch(Location(tmp_path), "tensorboard", range(3), 1.0)
    assert "pip install 'raytrain[tensorboard]'" in warnings[0]


def test_wandb_without_credentials_never_prompts(tmp_path, monkeypatch, warnings):
    class Client:
        def login(self, *, prompt, verify):
            assert not prompt and not verify
            return False

    monkeypatch.setitem(sys.modules, "wandb", Client())
    monkeypatch.setenv("WANDB_ENTITY", "the driver's")
    env = {"WANDB_ENTITY": "the job's", "OTHER_SETTING": "1"}
    launch(Location(tmp_path), "wandb", range(3), 1.0, wandb_mode="online", env=env)
    assert os.environ["WANDB_ENTITY"] == "the job's" and "OTHER_SETTING" not in os.environ
    assert "WANDB_API_KEY" in warnings[0]
