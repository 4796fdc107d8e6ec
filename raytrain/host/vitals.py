"""Signs of life, and causes of death, read from outside a process."""

import contextlib
import re
import sys
import time
from pathlib import Path

import psutil

from raytrain.engine.runtime_messages import find_rule

_OOM_COUNTERS = ("/sys/fs/cgroup/memory.events", "/proc/vmstat")
# Where native code says why it aborts: Abseil's fatal log line, in either form, or C++'s.
_LAST_WORDS = re.compile(
    r"F\d{4} \d\d:[^\]\n]*\] |^[\d :.-]+: F [^\]\n]*\] |(?=terminate called |Terminating process )",
    re.MULTILINE,
)


def processor_time(process: psutil.Process) -> float:
    """The CPU seconds of all threads. Ray's own add to it even while the GIL is held."""
    if sys.platform == "linux":
        return time.clock_gettime(~process.pid << 3 | 2)  # clock_getcpuclockid: exact, not ticks.
    return sum(process.cpu_times()[:2])


def is_gone(process: psutil.Process) -> bool:
    """Whether the last thread has ended, and so the devices and sockets are free."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
    except psutil.Error:
        return True


def out_of_memory_kills() -> int:
    """How many processes of this container, or else of this machine, the kernel has killed."""
    for path in _OOM_COUNTERS:
        with contextlib.suppress(OSError):
            if found := re.search(r"^oom_kill (\d+)", Path(path).read_text(), re.MULTILINE):
                return int(found[1])
    return 0


def memory_limit() -> int:
    """Bytes that could still be allocated: by the machine's free memory, and the container's."""
    room = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        used = re.search(r"^anon (\d+)", Path("/sys/fs/cgroup/memory.stat").read_text(), re.M)
        room = min(room, limit - (int(used[1]) if used else 0))
    return room


def explain_death(output: str, *, oom_killed: bool) -> tuple[str, str]:
    """The kind and the cause of a worker's sudden end, from the last that it wrote."""
    if oom_killed:
        return "host_out_of_memory", "The host ran out of memory, and the worker was killed."
    # What came before is no evidence: runtimes warn of much that they survive, and jobs print.
    if found := _LAST_WORDS.search(output):
        last_words = output[found.end() :].partition("Fatal Python error")[0]
        first_line = last_words.partition("\n")[0][:300]
        if rule := find_rule(last_words):
            return rule.kind, f"{rule.meaning} The worker's last words: {first_line}"
        return "crash", f"The worker process crashed: {first_line}"
    if found := re.search(r"Fatal Python error: (.*)", output):
        return "crash", f"The worker process crashed: {found[1]}."
    return "crash", "The worker process died without a word: it was killed, or called exit."
