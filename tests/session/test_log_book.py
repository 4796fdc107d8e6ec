from pathlib import Path

from raytrain.run import logs
from raytrain.session import log_book
from raytrain.session.log_book import LogBook
from raytrain.storage.location import Location

FIXTURES = Path(__file__).parents[1] / "fixtures"


def book_of(run, hosts=2):
    return LogBook(run, hosts, Location.write_bytes)


def said(run, rank=None):
    launches = (logs.read_launch(run, name, rank) for name in logs.launches(run))
    return [(line.rank, line.text) for lines in launches for line in lines]


def test_lines_come_back_in_order_of_time_and_a_follower_gets_each_once(tmp_path):
    book = book_of(run := Location(tmp_path))
    follower = logs.LogFollower(run, None)
    book.add(1, "same\nsame\n", at=2)
    book.add(None, "first", at=1)
    book.add(0, "\x1b[2J last", at=3)
    book.update()
    assert said(run) == [(None, "first"), (1, "same"), (1, "same"), (0, r"\x1b[2J last")]
    assert said(run, 1) == [(1, "same")] * 2
    assert [len(lines) for _, lines in follower.news()] == [4] and not list(follower.news())
    book.add(1, "same", at=2)
    book.update()
    (later := book_of(run)).add(0, "again")
    later.update()
    assert [[line.text for line in new] for _, new in follower.news()] == [["same"], ["again"]]


def test_a_flood_is_bounded_and_pushes_out_no_fault_and_no_other_rank(tmp_path):
    book = book_of(run := Location(tmp_path), hosts=1000)
    book.add(2, "quiet")
    book.add(1, "Traceback", is_fault=True)
    for number in range(3000):
        book.add(1, f"line {number}")
    book.add(1, "x" * 10**6)
    book.update()
    assert max(run.files().values()) <= log_book.LEAST_BYTES
    texts = [text for _, text in said(run, 1)]
    assert "were dropped" in texts[0] and (texts[1], texts[-2]) == ("Traceback", "line 2999")
    assert texts[-1].endswith("(1,000,000 characters)") and said(run, 2) == [(2, "quiet")]


def test_many_ranks_take_turns(tmp_path):
    book = book_of(run := Location(tmp_path), hosts=30)
    for written in (log_book.FILES_AT_ONCE, 30):
        for rank in reversed(range(30)):
            book.add(rank, "text")
        book.update()
        assert len(run.files()) == written and said(run, 0)


def test_only_our_files_of_old_launches_are_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(log_book, "KEPT_LAUNCHES", 2)
    run = Location(tmp_path)
    (run / "logs/20250101T000000Z/output.log").write_bytes(b"old\n[rank 1] its own\n")
    for number in range(4):
        (book := book_of(run)).add(0, f"launch {number}")
        book.update()
        if number == 0:
            (mine := run / "logs" / book.name / "notes.log").write_bytes(b"mine")
        book.tidy()
    assert said(run) == [(None, "old"), (1, "its own"), (0, "launch 2"), (0, "launch 3")]
    assert mine.exists() and len(logs.launches(run)) == 4


def test_the_logs_of_each_format_open():
    assert any("Saved step 4" in text for _, text in said(Location(FIXTURES / "format-1/run")))
    ranks = {rank for rank, _ in said(Location(FIXTURES / "early-end-1/run"))}
    assert ranks == {None, 0}
