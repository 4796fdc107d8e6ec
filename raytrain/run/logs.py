"""The output of a run's driver and ranks: its files in the run folder, and reading them.

Each launch has a folder in `logs/`, with `driver.log` and a `rank-N.log` for each rank that wrote
anything. A line begins with its time in UTC, and no two lines of a file have the same one.
"""

import heapq
import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from raytrain.storage.location import Location, cached_for, in_parallel

LAST_WORDS = "rank-0.last.log"
"""What a launch with `--local` had printed when its process died, and where that was."""
LAUNCH = re.compile(r"\d{8}T\d{6}(\.\d{6})?Z")
FILE = re.compile(r"(driver|output|(attempt-\d+-)?rank-(?P<rank>\d+)(\.last)?)\.log")
"""Release 0.1.0 wrote `output.log` for all ranks, and `attempt-A-rank-N.log`, without times."""

_STAMP = re.compile(r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6})Z (.*)", re.DOTALL)
_SAID_BY_RANK = re.compile(r"\[rank (\d+)\] (.*)", re.DOTALL)
_EPOCH = datetime.fromtimestamp(0, UTC)


class Line(NamedTuple):
    """One line of output."""

    time: str
    """In ISO form. Empty if it is not known."""
    rank: int | None
    """None for the driver."""
    text: str


def file_name(rank: int | None) -> str:
    return "driver.log" if rank is None else f"rank-{rank}.log"


def stamped(microseconds: int, text: str) -> bytes:
    """A line as it is stored."""
    moment = _EPOCH + timedelta(microseconds=microseconds)
    return f"{moment:%Y-%m-%dT%H:%M:%S.%f}Z {text}\n".encode()


def folder_on_disk(run: Location) -> Location:
    """Where `LAST_WORDS` go, since a dying process cannot write to a bucket."""
    if run.is_local:
        return run / "logs"
    return Location(cached_for(run, "logs"))


def launches(run: Location) -> list[str]:
    """The names of the launches that have logs, oldest first."""
    names = {*(run / "logs").list(), *folder_on_disk(run).list()}
    return sorted(filter(LAUNCH.fullmatch, names))


def read_launch(run: Location, launch: str, rank: int | None = None) -> list[Line]:
    """One launch's lines in order of time: those of one rank, or by default of everyone."""
    folders = dict.fromkeys([folder_on_disk(run) / launch, run / "logs" / launch])
    files = [
        folder / name
        for folder in folders
        for name in folder.list()
        if (named := FILE.fullmatch(name))
        if rank is None or named["rank"] == str(rank) or name == "output.log"
    ]
    files.sort(key=lambda file: (file.name != "output.log", file.name))
    read = in_parallel(lambda file: list(_read(file)), files)
    lines, seen = [], set()
    for line, is_stamped in heapq.merge(*read, key=lambda each: each[0].time):
        if rank in (None, line.rank) and not (is_stamped and line in seen):
            lines.append(line)
            seen.add(line)  # The last words repeat what was stored before.
    return lines


def _read(file: Location) -> Iterator[tuple[Line, bool]]:
    """Each line, and whether it has a time of its own. The stacks of a crash have none."""
    try:
        content = file.read_bytes().decode(errors="replace")
    except FileNotFoundError:
        return
    named = FILE.fullmatch(file.name)
    time, rank = "", int(named["rank"]) if named and named["rank"] else None
    for text in content.removesuffix("\n").split("\n") if content else ():
        if stamp := _STAMP.fullmatch(text):
            time = stamp[1]
            yield Line(time, rank, stamp[2]), True
        elif file.name == "output.log" and (said := _SAID_BY_RANK.fullmatch(text)):
            yield Line(time, int(said[1]), said[2]), False
        else:
            yield Line(time, rank, text), False


class LogFollower:
    """Reads a run's logs again and again, and gives each line once."""

    def __init__(self, run: Location, rank: int | None) -> None:
        self._run, self._rank = run, rank
        self._launch, self._given = "", set[Line]()

    def news(self) -> Iterator[tuple[str, list[Line]]]:
        """Each launch that has new lines, with those."""
        for launch in launches(self._run):
            if launch >= self._launch:
                given = self._given if launch == self._launch else set()
                lines = read_launch(self._run, launch, self._rank)
                self._launch, self._given = launch, set(lines)
                if new := [line for line in lines if line not in given]:
                    yield launch, new
