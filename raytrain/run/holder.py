"""Identifies the process that holds a lease, and tells whether it still runs on this machine."""

import contextlib
import getpass
import os
import socket
import uuid
from pathlib import Path
from typing import Any

import psutil

from raytrain.records.formatting import local_time


def this_process() -> dict[str, Any]:
    """The fields of a lease that identify the calling process."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = f"uid {os.getuid()}"
    return {
        "user": user,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "machine": _machine(),
        "born": _born(psutil.Process()),
    }


def _machine() -> str:
    """An id of this machine, equal for two processes only if they see the same process ids."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return f"{socket.gethostname()} {uuid.getnode()}"


def _born(process: psutil.Process) -> float:
    """When a process started, in seconds after boot, so that setting the clock changes nothing."""
    return process.create_time() - psutil.boot_time()


def runs_here(holder: dict[str, Any]) -> bool | None:
    """Whether the holder's process exists; None if it is on another machine."""
    if holder.get("machine") != _machine():
        return None
    try:
        process = psutil.Process(holder["pid"])
        return process.status() != psutil.STATUS_ZOMBIE and abs(_born(process) - holder["born"]) < 2
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return None


def is_suspended(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    return False


def describe_holder(holder: dict[str, Any]) -> str:
    if "pid" not in holder:
        return "an unknown launch"
    since = local_time(holder["since"])
    return f"process {holder['pid']} of {holder['user']} on {holder['host']} (since {since})"
