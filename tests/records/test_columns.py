"""The quick ways to a run's figures agree with reading its history record by record."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raytrain.records import bests
from raytrain.records.columns import read_columns
from raytrain.records.history import read_metrics
from raytrain.storage.location import Location

ORDINARY = b'{"step": 1, "loss": 1}\n{"step": 2, "loss": 0.5}\n{"step": 2, "n": true, "loss": 3}\n'


@pytest.mark.parametrize(
    "ending",
    [
        b"",
        b'{"step": 3, "loss": "NaN", "a": "-Infinity", "b": "Infinity", "text": "is \\"NaN\\""}\n',
        b'{"step": 3, "loss": 0.2}\n{"step": 4, "lo',
        b'{"step": 3, "loss": "high", "day": "2026-01-01"}\n',
        b'{"step": 3, "day": "2026-01-01"}\n',
        b'{"step": 3, "big": 100000000000000000000000, "odd": "\\ud800"}\n',
        b'{"loss": 7}\n[1]\n{"step": "x"}\n',
        b'{"step": 9, "loss": 9, "void": 1, "text": "void"}\n',
    ],
    ids=range(8),
)
def test_columns_hold_what_records_do(tmp_path, ending):
    folder = (run := Location(tmp_path)) / "records/metrics"
    (folder / "000001.jsonl").write_bytes(ORDINARY + ending)
    (folder / "000002-rewind-4.jsonl").write_bytes(b"")
    (folder / "000003.jsonl").write_bytes(b'{"step": 5, "loss": 5}\n')
    numbers, texts = {}, {}
    for record in read_metrics(run):
        step = record.pop("step")
        texts |= {name: (step, value) for name, value in record.items() if isinstance(value, str)}
        for name in (name for name, value in record.items() if not isinstance(value, str)):
            numbers.setdefault(name, []).append((step, float(record[name])))
    columns, found_texts = read_columns(run)
    assert found_texts == texts and columns.keys() == numbers.keys()
    for name, pairs in numbers.items():
        np.testing.assert_array_equal(np.transpose(columns[name]), pairs)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.integers(1, 12) | st.sampled_from([math.nan, 0.5, "fall", "fall", "fall"]), max_size=60
    )
)
def test_the_best_is_right_through_any_rewinds_or_says_that_it_is_not_known(actions):
    """A whole number rewinds by so many steps."""
    kept, history = bests.Bests(is_complete=True), []
    for action in actions:
        if isinstance(action, int):
            kept.rewind(len(history := history[:-action]))
        else:
            history.append(-float(len(history)) if action == "fall" else action)
            kept.log({"step": len(history), "val/loss": history[-1]})
    finite = [(step, value) for step, value in enumerate(history, 1) if math.isfinite(value)]
    for mode, choose in (("min", min), ("max", max)):
        expected = choose(finite, key=lambda pair: pair[1], default=None)
        assert not kept.is_complete or kept.best("val/loss", mode) == expected


def test_a_long_fall_is_known_until_a_rewind_goes_too_far():
    kept = bests.Bests(is_complete=True)
    for step in range(1, 100):
        kept.log({"step": step, "val/loss": -step})
    kept.rewind(95)
    assert kept.is_complete and kept.best("val/loss", "min") == (95, -95)
    kept.rewind(50)
    assert not kept.is_complete
