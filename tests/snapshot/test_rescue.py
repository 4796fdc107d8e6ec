"""Rescues by real rescuer processes, and the launches that follow them. No Ray is needed."""

import contextlib
import dataclasses
import os
import shutil
import time
from pathlib import Path

import psutil
import pytest

import raytrain as rt
from raytrain.cli import runs
from raytrain.host import rescuer
from raytrain.loop import attempt
from raytrain.protocol import messages
from raytrain.protocol.commands import RescueTarget
from raytrain.records.history import read_events, read_metrics
from raytrain.records.summary import load_summary
from raytrain.run import lease
from raytrain.run.checkpoint_paths import find_checkpoint
from raytrain.run.checkpoints import read_manifest
from raytrain.snapshot.buffers import descriptors_of
from raytrain.snapshot.rescue import files, search, writer
from raytrain.storage.location import Location
from tests.clusters import eventually
from tests.snapshot.memory_keepers import Keeper
from tests.trainer.support import Noisy, Rows, job, squared

pytestmark = pytest.mark.slow

DIES_AT, LAST = 7, 9


class Killed(BaseException):
    pass


def make(root, devices=2, **fields):
    return job(
        root,
        devices=devices,
        model=rt.lazy(Noisy),
        loss=squared,
        optimizer=rt.AdamWConfig(),
        scheduler=rt.SchedulerConfig(learning_rate=0.01),
        checkpoint=rt.CheckpointConfig(save_iter=3),
        trainer={"max_iter": LAST, "callbacks": {"rows": rt.lazy(Rows)}},
        **fields,
    )


@dataclasses.dataclass
class Crash:
    """A launch that died after step 7, with a checkpoint of 6, and its history stored up to 5."""

    config: rt.Config
    keeper: Keeper

    def __post_init__(self):
        self.run = Location(self.config.job.run_dir)
        self.folder = Path(self.run.url, "rescue/1-0")
        place = (self.run / "checkpoints").url, {}
        self.target = RescueTarget(self.run.url, load_summary(self.run).run_id, 1, place, 60, 0)

    def rescue(self):
        writer.write_rescue(self.target, 0, 1, self.keeper.store.buffers)

    def rescuer(self, **changes):
        target = dataclasses.replace(self.target, **changes)
        return rescuer.RescuerProcess(target, descriptors_of(self.keeper.store.buffers), {}, "/")

    def relaunch(self, *overrides, **options):
        """The step that it went on from, and where that came from."""
        rt.launch(self.config.override(*overrides), local=True, **options)
        *_, last = (event for event in read_events(self.run) if event["event"] == "restored")
        return last["step"], last["source"]


def die(config, keeper, step):
    def train(config, link, devices):
        def send(message):
            if not (isinstance(message, messages.Metrics) and message.step > 5):
                link.send(message)

        def show(phase, at):
            if at == step and phase == "data":
                eventually(lambda: step < 6 or Path(config.job.run_dir, "checkpoints/6").exists())
                raise Killed

        changes = {"snapshot_sink": keeper.sink, "snapshot_room": 2**30} if keeper else {}
        return real(
            config, dataclasses.replace(link, send=send, show_phase=show, **changes), devices
        )

    real = attempt.train
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(attempt, "train", train)
        rt.launch(config, local=True)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return rt.launch(make(tmp_path_factory.mktemp("reference")), local=True).run_dir


@pytest.fixture(scope="module")
def crashed(tmp_path_factory, reference):
    config = make(tmp_path_factory.mktemp("crashed"))
    shutil.copytree(f"{reference}/executables", f"{config.job.run_dir}/executables")
    with contextlib.closing(Keeper()) as keeper:
        die(config, keeper, DIES_AT)
        keeper.service.close()
        yield config, keeper


@pytest.fixture
def crash(crashed, tmp_path):
    config = make(tmp_path)
    shutil.copytree(crashed[0].job.run_dir, config.job.run_dir)
    return Crash(config, crashed[1])


def outcome(run):
    history = [{k: v for k, v in r.items() if "perf/" not in k} for r in read_metrics(str(run))]
    return read_manifest(find_checkpoint(str(run)))["arrays"], history


def running_rescuers(keeper):
    inode = os.fstat(keeper.store.buffers[0].descriptors[0]).st_ino
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            opened = Path(f"/proc/{process.pid}/fd").iterdir()
            if rescuer.MODULE in process.cmdline() and inode in (f.stat().st_ino for f in opened):
                found.append(process)
    return found


def test_a_rescuer_outlives_its_keeper_and_the_next_launch_loses_nothing(crash, reference):
    handle = crash.rescuer()
    handle.prepare(0, 1)
    handle._connection.close()  # All that it learns of a keeper's death.
    eventually(lambda: list(crash.folder.glob("done-*")))
    eventually(lambda: not running_rescuers(crash.keeper))
    assert crash.relaunch() == (DIES_AT, "rescue")
    assert outcome(crash.run) == outcome(reference)
    assert not crash.folder.parent.exists()


def test_a_rescuer_that_is_stuck_ends_at_its_deadline(crash):
    (hook := Path(crash.run.url, "site")).mkdir()
    (hook / "sitecustomize.py").write_text("import os, time\nos.link = lambda *a: time.sleep(600)")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(hook))
        stuck = crash.rescuer(timeout=1)
        stuck.prepare(0, 1)
    assert "did not finish within recovery.rescue_timeout" in stuck.rescue()


@pytest.mark.parametrize("change", ["cluster.devices_per_host=1", "ema.enabled=true"])
def test_a_rescue_fits_another_mesh_and_a_changed_job(crash, reference, change):
    crash.rescue()
    assert crash.relaunch(change, allow_changes=True) == (DIES_AT, "rescue")
    ours, theirs = outcome(crash.run)[1], outcome(reference)[1]
    assert [r["rows"] for r in ours] == [r["rows"] for r in theirs]
    assert [r["loss"] for r in ours] == pytest.approx([r["loss"] for r in theirs], rel=1e-4)


def test_a_changed_config_is_refused_and_the_rescue_stays(crash):
    crash.rescue()
    shutil.rmtree(Path(crash.run.url, "checkpoints"))
    with pytest.raises(rt.ConfigError, match=r"scheduler\.learning_rate"):
        crash.relaunch("scheduler.learning_rate=0.1")
    assert (crash.folder / files.CHOICE).exists()


def flip_first_byte(file):
    data = file.read_bytes()
    file.write_bytes(bytes([data[0] ^ 1]) + data[1:])


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("part-0/label.json", Path.unlink),
        ("part-0/label.json", lambda file: file.write_text("[[], 3]")),
        ("part-0/label.json", lambda file: file.write_text(file.read_text().replace("]]", ".0]]"))),
        ("part-0/0.bin", Path.unlink),
        ("part-0/0.bin", lambda file: os.truncate(file, 100)),
        ("part-0/0.bin", flip_first_byte),
        ("choice.json", lambda file: file.write_text("{")),
    ],
)
def test_a_rescue_that_is_not_whole_gives_way_to_the_checkpoint(crash, reference, name, damage):
    crash.rescue()
    damage(crash.folder / name)
    assert crash.relaunch() == (6, "checkpoint")
    assert outcome(crash.run)[0] == outcome(reference)[0]


@pytest.mark.parametrize("name", ["part-0/0.bin", "choice.json"])
def test_a_damaged_rescue_gives_way_to_an_older_one_and_says_so(crash, reference, warnings, name):
    crash.rescue()
    with contextlib.closing(Keeper()) as keeper:
        die(crash.config, keeper, DIES_AT + 1)
        keeper.service.close()
        writer.write_rescue(dataclasses.replace(crash.target, lease=2), 0, 1, keeper.store.buffers)
    flip_first_byte(crash.folder.with_name("2-0") / name)
    assert crash.relaunch() == (DIES_AT, "rescue")
    assert any("damaged" in warning and "2-0" in warning for warning in warnings)
    assert outcome(crash.run) == outcome(reference)


@pytest.mark.parametrize("last", [5, 6])
def test_a_lower_max_iter_does_not_cost_the_rescue_which_the_status_shows(crash, capsys, last):
    crash.rescue()
    with (
        pytest.raises(rt.ConfigError, match="at step 7") if last == 6 else contextlib.nullcontext()
    ):
        crash.relaunch(f"trainer.max_iter={last}")
    runs.status(crash.run.url)
    assert "step 7, which the next launch goes on from" in capsys.readouterr().out


def test_a_launch_waits_for_a_rescue_under_way_but_not_for_a_dead_one(crash, monkeypatch):
    crash.rescue()
    (label := crash.folder / "part-0/label.json").rename(aside := Path(crash.run.url, "label"))
    next(crash.folder.glob("done-*")).unlink()
    arguments = crash.run, crash.run / "checkpoints", crash.target.run_id, 6, 60
    monkeypatch.setattr(search, "QUIET_SECONDS", 0.3)
    assert search.find_rescue(*arguments) is None
    monkeypatch.setattr(search, "QUIET_SECONDS", 60)
    monkeypatch.setattr(time, "sleep", lambda _: aside.exists() and aside.rename(label))
    assert search.find_rescue(*arguments).step == DIES_AT


def test_a_rescue_that_was_trained_past_is_neither_written_nor_used(crash):
    crash.rescue()
    (late := crash.folder.parent).rename(aside := Path(crash.run.url, "late"))
    die(crash.config, None, DIES_AT)  # Another launch has gone on from the checkpoint.
    crash.rescue()
    assert not late.exists()
    aside.rename(late)
    assert crash.relaunch() == (6, "checkpoint")


def test_a_rescue_does_not_bring_back_a_deleted_run_or_serve_another(crash):
    crash.rescue()
    shutil.move(crash.folder.parent, aside := Path(crash.config.job.root, "aside"))
    shutil.rmtree(crash.run.url)
    crash.rescue()
    assert not crash.run.exists()
    shutil.copytree(aside, crash.folder.parent)
    assert crash.relaunch() == (0, "fresh")


def test_deleting_rescues_leaves_a_users_files(crash):
    crash.rescue()
    (crash.folder / "notes.txt").write_text("mine")
    search.delete_rescues(crash.run / "checkpoints", (2, 0))
    assert list(Location(crash.folder).files()) == ["notes.txt"]


def test_a_rescue_of_the_first_format_opens(tmp_path, reference, monkeypatch):
    monkeypatch.setattr(lease, "_next_change", lambda *arguments: None)  # The fixture has none.
    config = make(tmp_path)
    shutil.copytree(Path(__file__).parents[1] / "fixtures/rescue-1/run", config.job.run_dir)
    rt.launch(config, local=True, allow_changes=True)
    assert [e["source"] for e in read_events(config.job.run_dir) if "source" in e][-1] == "rescue"
    ours, theirs = outcome(config.job.run_dir)[1], outcome(reference)[1]
    assert [r["loss"] for r in ours] == pytest.approx([r["loss"] for r in theirs], rel=1e-4)


def test_arrays_that_span_chunks_are_read_whole(crash, monkeypatch):
    monkeypatch.setattr(files, "CHUNK_BYTES", 1000)
    crash.rescue()
    assert len(list(crash.folder.glob("part-0/*.bin"))) > 5
    assert crash.relaunch() == (DIES_AT, "rescue")
