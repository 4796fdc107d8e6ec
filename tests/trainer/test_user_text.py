"""A user's names and text stay data, and the console says what is so."""

import re

import pytest

import raytrain as rt
from raytrain.engine.log import OWN_EVENTS
from raytrain.errors import RunFailed
from raytrain.records.history import read_events
from raytrain.run.status import read_status
from raytrain.storage.location import Location
from tests.trainer.support import history, job, numbers

ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b31m"


class Meddler(rt.Callback):
    """Uses every name that raytrain does."""

    def on_training_step_batch_end(self, ctx):
        ctx.log({f"a{index}": index for index in range(500)}, loss=-1.0, lr="text")
        for kind in OWN_EVENTS:
            ctx.report(kind, note=ESCAPES)
            ctx.report(kind, step=99, state="failed", time="noon", event="end")


def test_no_name_steers_the_driver_or_hides_the_loss(tmp_path, capsys):
    plain = rt.launch(job(tmp_path / "plain"), local=True)
    config = job(tmp_path, trainer={"callbacks": {"meddler": rt.lazy(Meddler)}})
    result = rt.launch(config, local=True)
    status, expected = read_status(result.run_dir), read_status(plain.run_dir)
    for key in ("state", "step", "checkpoints", "incidents"):
        assert status[key] == expected[key]
    assert status["metrics"]["loss"] == expected["metrics"]["loss"]
    last = history(result.run_dir)[3]
    assert (last["loss"], last["user/loss"]) == (history(plain.run_dir)[3]["loss"], -1)
    events = [e for e in read_events(Location(result.run_dir)) if e["event"] == "user/checkpoint"]
    assert len(events) == 6 and events[1]["user/time"] == "noon"
    assert "\x1b" not in capsys.readouterr().out


class Shouter(rt.Callback):
    def on_training_step_end(self, ctx):
        ctx.log({f"val/{ESCAPES}": 1.0, "sample": ESCAPES})
        if ctx.step == 2:
            raise ValueError(f"bad row {ESCAPES}")


def test_escape_codes_do_not_reach_the_terminal(tmp_path, capfd):
    config = job(tmp_path, trainer={"callbacks": {"shouter": rt.lazy(Shouter)}})
    with pytest.raises(RunFailed):
        rt.launch(config, local=True)
    kept = "".join(file.read_text() for file in tmp_path.rglob("rank-0.log"))
    for text in ("".join(capfd.readouterr()), kept):
        assert r"bad row \x1b]0;title" in text and not re.search("[\x1b\x07\x9b]", text)


def test_each_line_shows_the_rate_and_the_loss_of_its_own_step(tmp_path, capsys):
    def lines(name, logging_iter):
        config = job(
            tmp_path / name,
            trainer={"max_iter": 4, "logging_iter": logging_iter, "validation_iter": 1},
            dataloader_val=rt.DataConfig(source=rt.lazy(numbers, size=4), batch_size=4),
        )
        rt.launch(config.override("trainer.run_validation=true"), local=True)
        return set(re.findall(r"step ([1-9])/4  loss (\S+)  lr 0.5", capsys.readouterr().out))

    every_step = lines("often", 1)
    assert len(every_step) == 4 and lines("seldom", 2) == every_step
