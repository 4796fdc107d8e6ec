import json
import math
import re

import numpy as np
import pytest

from raytrain.records.columns import Column
from raytrain.records.media import write_image
from raytrain.storage.location import Location
from raytrain.views.report import render_report
from raytrain.views.report.curves import MAX_POINTS, thinned
from tests.records.stories import NASTY, record, recovered_run
from tests.views.browser import dom_of


@pytest.fixture
def page(tmp_path):
    run = Location(tmp_path / "project" / "group" / "<i>name")
    recovered_run(run, cause=NASTY, metric=NASTY)
    (run / "config.json").write_json({"job": {"name": NASTY}, "trainer": {"max_iter": 100}})
    return render_report(run)


def test_thinning_keeps_the_spike():
    losses = {4321: 9.0, 777: math.nan}
    points = thinned(
        Column(np.arange(10_000), np.array([losses.get(s, 1.0) for s in range(10_000)]))
    )
    assert len(points["x"]) <= MAX_POINTS and points["x"][-1] == 9999
    assert max(points["high"]) == 9.0 and points["nonFinite"] == [777]


def test_the_page_holds_the_run_as_text(page):
    data = json.loads(re.search(r'id="data">(.*?)</script>', page)[1])
    assert [curve["name"] for curve in data["charts"][0]["curves"]] == ["loss", "val/loss"]
    assert data["checkpoints"] == [50] and data["incidents"][0]["step"] == 60
    assert data["ranks"] == {"dataloading": [0.001, 0.2]}
    assert "max_iter: 100" in page and "<img src=x" not in page and "<i>name" not in page
    assert "<script src" not in page and "<link" not in page.partition("<script")[0]


def test_a_run_that_failed_at_once_has_a_page_with_its_image(tmp_path):
    run = Location(tmp_path)
    image = write_image(run, 0, "input", np.eye(4))
    ending = (0, "end", {"state": "failed", "error": "no such file"})
    record(run, (0, "launch", {}), (0, "metrics", {"step": 0, "input": image}), ending)
    page = render_report(run)
    assert "no such file" in page and '<img alt="input" src="data:image/png' in page


@pytest.mark.slow
@pytest.mark.external
def test_a_browser_draws_every_chart_and_runs_no_recorded_text(page, tmp_path):
    dom = dom_of(page, tmp_path)
    body = dom.partition("<script")[0]
    assert 'data-drawn="true"' in body and "<title>hit" not in body and "<img" not in body
    assert body.count("js-plotly-plot", body.index("<body")) == 4
