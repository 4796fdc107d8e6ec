"""What the doctor runs on a host without its devices: checks, and why one hung or died."""

import contextlib
import hashlib
import os
import pickle
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from raytrain import ray_internals
from raytrain.config.root import Config, data_sections
from raytrain.host import vitals
from raytrain.host.devices import set_environment
from raytrain.host.output import divert_output
from raytrain.storage.location import Location
from raytrain.storage.preflight import check_probe, probe_folder

STORAGE_BYTES = 32 * 2**20
SAMPLED_EXAMPLES = 128
SHOWN_FRAMES = 3
_TAIL_BYTES = 2**16
_ENDLESS_SAMPLED_FROM = 2**20

_job: dict[str, Config] = {}
_samples: list[Any] = []


def versions_check() -> Callable[[Mapping[str, str]], dict[str, str]]:
    """The check of versions. A closure is pickled by value, so the host needs no raytrain."""

    def versions(environment: Mapping[str, str]) -> dict[str, str]:
        import hashlib
        import importlib
        import os
        import pathlib
        import platform

        os.environ.update(environment)
        found = {"python": platform.python_version()}
        for name in ("jax", "jaxlib", "raytrain"):
            try:
                module = importlib.import_module(name)
                found[name] = module.__version__
            except Exception as error:
                found[name] = f"none ({error})"
                continue
            if name == "raytrain":  # Two commits may have one version number.
                files = sorted(pathlib.Path(module.__path__[0]).rglob("*.py"))
                digest = hashlib.sha256(b"".join(file.read_bytes() for file in files))
                found[name] += f"+{digest.hexdigest()[:8]}"
        return found

    return versions


def load_job(code: bytes, config: bytes, directory: str, environment: Mapping[str, str]) -> None:
    """Load the job as a worker does, for the checks that follow."""
    set_environment(environment)
    with contextlib.suppress(OSError):
        os.chdir(directory)
    pickle.loads(code).install()
    _job["config"] = pickle.loads(config)


def clock() -> float:
    return time.time()


def state_size(devices_per_host: int | None, accelerator: str = "cpu") -> int:
    """The bytes of the training state, once the step has been traced on the sampled data."""
    from raytrain.plan.dry_run import check_job

    config = _job["config"]
    if devices_per_host:
        config = config.override(f"cluster.devices_per_host={devices_per_host}")
    return check_job(config, _samples, on_accelerators=accelerator != "cpu")


def storage(location: Location, token: str | None, rank: int) -> dict[str, Any]:
    """Whether the driver's token is there, and the bytes a second of a write and of a read.

    `token` is None if the driver could leave none.
    """
    folder = probe_folder(location, token or f"doctor-{os.getpid()}")
    if token and not (folder / "driver").exists():
        return {"shared": False}
    data = np.random.default_rng(rank).bytes(STORAGE_BYTES)
    file = folder / f"{rank}.speed"
    began = time.monotonic()
    file.write_bytes(data)
    written = time.monotonic()
    try:
        if file.read_bytes() != data:
            raise OSError(f"{file} was read back with other bytes than were written.")
        read = time.monotonic()
    finally:
        (file if token else folder).delete()
    if token:
        check_probe([location], token, rank)
    return {
        "shared": True,
        "write_bytes_per_second": STORAGE_BYTES / (written - began),
        "read_bytes_per_second": STORAGE_BYTES / (read - written),
    }


def data(field: str) -> dict[str, Any]:
    """The number of examples at `field`, and a digest of some and of what a launch compares."""
    import jax

    from raytrain.data.base import spread
    from raytrain.data.loader import open_source
    from raytrain.data.loading import collate
    from raytrain.data.loading.fingerprint import fingerprint
    from raytrain.data.mixture import parts_of
    from raytrain.data.stream import Stream
    from raytrain.data.validation_loader import first_examples

    digest, sizes = hashlib.sha256(), []
    for part in parts_of(open_source(data_sections(_job["config"])[field], field)):
        found = fingerprint(part.source)
        sizes.append(found["size"])
        digest.update(str(found["digest"]).encode())
        indices = spread(found["size"] or _ENDLESS_SAMPLED_FROM, SAMPLED_EXAMPLES)
        if isinstance(part.source, Stream):
            sample = first_examples(part.source, SAMPLED_EXAMPLES, _job["config"].trainer.seed)
        else:
            sample = collate.read(part.source, indices, field)
        _samples.append(sample)
        for leaf in jax.tree.leaves(sample):
            digest.update(np.ascontiguousarray(leaf).tobytes())
    examples = None if None in sizes else sum(filter(None, sizes))
    return {"examples": examples, "digest": digest.hexdigest()[:16]}


def await_exit(pid: int) -> None:
    """Wait until a killed process is gone, and so has released its devices."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        while not vitals.is_gone(process):
            time.sleep(0.02)


def _log(name: str) -> Path:
    return Path(ray_internals.session_folder()) / f"{name}.log"


def keep_output(name: str) -> None:
    """Send this process's output to a file in Ray's folder, where `cause_of_death` finds it."""
    _log(name).unlink(missing_ok=True)
    divert_output(_log(name))


def cause_of_death(name: str) -> str:
    """Why a process died, judged from the output that `keep_output(name)` kept."""
    output = _log(name).read_bytes()[-_TAIL_BYTES:].decode(errors="replace")
    return vitals.explain_death(output, oom_killed=False)[1]


def stack_of(module: str, function: str) -> str:
    """The innermost frames of the newest thread of this process that is inside that function."""
    place = sys.modules[module].__file__, function
    for frame in sys._current_frames().values():
        stack = traceback.extract_stack(frame)
        if place in [(each.filename, each.name) for each in stack]:
            return f"It is at:\n{''.join(traceback.format_list(stack[-SHOWN_FRAMES:]))}".rstrip()
    return ""
