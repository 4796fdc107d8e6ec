import html
import json
import math
import re

import pytest

import raytrain as rt
from raytrain.cli.experiments import runs
from raytrain.records.history import summary_file
from raytrain.run.comparison import list_runs, short_names
from raytrain.storage.location import Location
from raytrain.views.report import render_report
from tests.records.stories import NASTY, record
from tests.views.browser import dom_of

LOSSES = {"slow": [3, 2, 1.5], "fast": [2, 1, 4], "diverged": [math.nan] * 3, "<i>new": []}
RATES = {"slow": 1e-5, "fast": 0.02, "diverged": 10.0, "<i>new": 9}

# Clicks as a reader would, and leaves in the title what the page then shows.
CLICKS = """<script>
const seen = [];
const order = () => [...table.tBodies[0].rows].map((row) => row.cells[1].textContent);
const buttons = [...table.tHead.querySelectorAll("button")];
const click = (title) => buttons.find((b) => b.textContent.endsWith(title)).click();
const drawn = () => document.querySelectorAll("#chart-0 .js-line").length;
setTimeout(async () => {
  seen.push(order(), drawn());
  for (const title of ["learning_rate", "learning_rate", "lastval/loss", "lastval/loss"]) {
    click(title);
    seen.push(order());
  }
  boxes[0].click();
  document.querySelector('[data-log="0"]').click();
  await new Promise((done) => setTimeout(done, 1000));
  const scale = document.getElementById("chart-0").layout.yaxis.type;
  document.title = JSON.stringify([...seen, drawn(), scale]);
}, 2000);
</script>"""


@pytest.fixture
def group(tmp_path):
    for name, losses in LOSSES.items():
        run = Location(tmp_path) / "p/g" / name
        logged = [
            (
                0,
                "metrics",
                {"step": step, "loss": loss, "val/loss": loss, "val/accuracy": 1 / loss, NASTY: 1},
            )
            for step, loss in enumerate(losses, 1)
        ]
        ending = (1, "end", {"state": "finished", "step": len(losses)})
        record(run, (0, "launch", {"max_iter": 3}), *logged, ending)
        settings = {"scheduler": {"learning_rate": RATES[name], "steps": 3}, "job": {"name": name}}
        (run / "config.json").write_json(settings | {"model": {"note": NASTY if losses else None}})
    return Location(tmp_path) / "p/g"


def test_runs_have_their_best_and_last_and_what_differs_in_their_group(group):
    record(group.parent / "alone/run", (0, "launch", {}), (1, "end", {"state": "failed"}))
    (group.parent / "alone/run/config.json").write_json({"scheduler": {"steps": 9}})
    found = {entry["name"]: entry for entry in list_runs(group.parent)}
    assert found["g/fast"]["best"] == {
        "val/loss": {"mode": "min", "step": 2, "value": 1},
        "val/accuracy": {"mode": "max", "step": 2, "value": 1},
    }
    assert found["g/fast"]["metrics"]["val/loss"] == 4 and not found["g/diverged"]["best"]
    assert found["g/fast"]["settings"] == {"scheduler.learning_rate": 0.02, "model.note": NASTY}
    assert found["alone/run"]["settings"] == {}

    older = summary_file(group / "fast").read_json()
    del older["bests"]
    summary_file(group / "fast").write_json(older)
    assert list_runs(group / "fast")[0]["best"] == found["g/fast"]["best"]


@pytest.mark.parametrize(
    ("sort", "mode", "order", "title"),
    [
        ("val/loss", None, ["fast", "slow"], "Lowest val/loss"),
        ("val/accuracy", None, ["fast", "slow"], "Highest val/accuracy"),
        ("val/accuracy", "min", ["fast", "slow"], "Lowest val/accuracy"),
        ("loss", None, ["slow", "fast"], "Loss"),
        ("loss", "max", ["fast", "slow"], "Loss"),
    ],
)
def test_runs_are_sorted_and_those_without_a_number_come_last(
    group, capsys, sort, mode, order, title
):
    runs(group.url, sort=sort, mode=mode)
    header, *rows = (table := capsys.readouterr().out).splitlines()
    assert title in header and [row.split()[0] for row in rows[:2]] == order
    assert "learning_rate=0.02" in table and "\x1b" not in table


def test_mistakes_are_named(group):
    with pytest.raises(rt.ConfigError, match="Did you mean 'val/loss'"):
        runs(group.url, sort="val/los")
    with pytest.raises(rt.ConfigError, match="not a run folder"):
        render_report(group / "fast", group / "missing")


def test_short_names_tell_settings_apart():
    paths = ["a.width", "b.c.width", "optimizer.name", "trainer.seed", "loss"]
    assert list(short_names(paths).values()) == [
        "a.width",
        "c.width",
        "optimizer.name",
        "seed",
        "loss",
    ]


def test_the_page_has_each_run_once_best_first(group):
    page = render_report(group / "slow", group)
    data = json.loads(re.search(r'id="data">(.*?)</script>', page)[1])
    assert [run["name"] for run in data["runs"]][:2] == ["fast", "slow"] and len(data["runs"]) == 4
    assert data["charts"][:2] == ["val/loss", "loss"]
    assert data["runs"][0]["curves"]["val/loss"]["y"] == [2, 1, 4]
    assert "<img src=x" not in page and "<i>new" not in page and "steps</button>" not in page


@pytest.mark.slow
@pytest.mark.external
def test_a_browser_overlays_the_curves_and_sorts_the_table(group, tmp_path):
    dom = dom_of(render_report(group).replace("</body>\n</html>", f"{CLICKS}</body>"), tmp_path)
    first, lines, *orders, fewer, scale = json.loads(
        html.unescape(re.search("<title>(.*?)</title>", dom)[1])
    )
    assert first[:2] == ["fast", "slow"] and (lines, fewer, scale) == (2, 1, "log")
    assert orders[0] == orders[1][::-1] == ["slow", "fast", "<i>new", "diverged"]
    assert [order[:2] for order in orders[2:]] == [["slow", "fast"], ["fast", "slow"]]
    assert "<img" not in dom.partition("<script")[0]
