"""The lines of `raytrain logs`. Times are local."""

from datetime import datetime

from raytrain.records.formatting import local_time, printable
from raytrain.run.logs import Line


def launch_heading(launch: str) -> str:
    return f"=== Launch of {local_time(datetime.fromisoformat(launch).timestamp())}"


def log_line(line: Line, with_source: bool) -> str:
    time = (
        f"{datetime.fromisoformat(f'{line.time}Z').astimezone():%m-%d %H:%M:%S} "
        if line.time
        else ""
    )
    source = "[driver] " if line.rank is None else f"[rank {line.rank}] "
    return printable(time + source * with_source + line.text)
