"""The process that drives one run of a sweep, as `raytrain launch` would."""

import io
import multiprocessing
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import TextIO

from raytrain.clock import in_background
from raytrain.driver.launch import InSweep, drive
from raytrain.errors import RaytrainError, RunStopped
from raytrain.host.output import LineBuffer


class _Labelled(io.TextIOBase):
    """Puts the run's name before each line, since all runs share the sweep's streams."""

    def __init__(self, stream: TextIO, label: str) -> None:
        self._stream, self._label, self._lines = stream, label, LineBuffer()

    def write(self, text: str) -> int:
        if (lines := self._lines.add(text)) is not None:
            self._stream.write("".join(f"[{self._label}] {line}\n" for line in lines.split("\n")))
            self._stream.flush()
        return len(text)

    def fileno(self) -> int:
        return self._stream.fileno()


def drive_trial(
    sweep: InSweep,
    name: str,
    job: tuple[bytes, bytes],
    address: str | None,
    allow_changes: bool,
    environment: Mapping[str, str],
    errors: Connection,
) -> None:
    """Without an `address` it trains in this process. If the run fails, `errors` is told why."""
    os.setpgid(0, 0)  # The sweep passes signals on, and a second Ctrl-C would skip the save.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    in_background(_end_with_the_sweep)
    os.environ.clear()
    os.environ.update(environment)
    # Standard output is for the table.
    sys.stdout = sys.stderr = _Labelled(sys.stderr, name)
    try:
        code = pickle.loads(job[0])
        code.install()
        drive(pickle.loads(job[1]), code, address, address is None, None, allow_changes, sweep)
    except (RunStopped, KeyboardInterrupt) as stop:
        print(str(stop) or "Stopped before it began.")
    except Exception as error:
        print(f"error: {error}" if isinstance(error, RaytrainError) else traceback.format_exc())
        errors.send(str(error)[:2000] or type(error).__name__)


def _end_with_the_sweep() -> None:
    """Or it would hold the run's lease against the next sweep. Its hosts rescue the last steps."""
    if sweep := multiprocessing.parent_process():
        sweep.join()
        os._exit(1)
