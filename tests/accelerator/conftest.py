"""Runs the checks' programs on the accelerator, and prints what they measured.

pytest itself stays on the CPU. Each program is a process of its own, and they run one after
another, since only one process at a time can hold a TPU.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import offline

ROOT = Path(__file__).parents[2]
VARIABLE = "RAYTRAIN_TEST_ACCELERATOR"
PLATFORMS = {"cpu": "cpu", "cuda": "cuda,cpu", "tpu": "tpu,cpu"}
NOTES = pytest.StashKey[list]()


@pytest.fixture(scope="session")
def note(pytestconfig):
    """Adds a line to the summary."""
    return pytestconfig.stash.setdefault(NOTES, []).append


def pytest_terminal_summary(terminalreporter, config):
    if notes := config.stash.get(NOTES, None):
        terminalreporter.section("accelerator")
        terminalreporter.write_line("\n".join(notes))


class Accelerator:
    """Starts programs on the first device of one of `PLATFORMS`."""

    def __init__(self, name, folder):
        self.name, self.folder = name, folder

    def run(self, module, *arguments):
        """Run a module as a script, and return what it printed."""
        environment = {
            "CUDA_VISIBLE_DEVICES": "0",
            **offline.ORIGINAL,
            "JAX_PLATFORMS": PLATFORMS[self.name],
        }
        if self.name == "cpu":  # The programs are tiny, so optimising them is most of their cost.
            environment["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
        command = [sys.executable, "-m", "tests.accelerator.on_device", module, *arguments]
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        if done.returncode:
            output = (done.stdout + done.stderr)[-6000:]
            pytest.fail(f"{module} ended with status {done.returncode}:\n{output}", pytrace=False)
        return done.stdout

    def measure(self, module, *arguments):
        """Run one of this folder's programs, and return the JSON that it writes."""
        result = self.folder / f"{'-'.join([module, *arguments])}.json"
        self.run(f"tests.accelerator.{module}", *arguments, result)
        return json.loads(result.read_text())


@pytest.fixture(scope="session")
def accelerator(tmp_path_factory, note):
    name = os.environ.get(VARIABLE, "cpu")
    if name not in PLATFORMS:
        pytest.fail(f"{VARIABLE} is '{name}'. Choose from: {', '.join(PLATFORMS)}.", pytrace=False)
    accelerator = Accelerator(name, tmp_path_factory.mktemp("accelerator"))
    try:
        note(accelerator.run("tests.accelerator.describe").strip())
    except pytest.fail.Exception as failure:
        if name == "cpu":
            raise
        pytest.exit(str(failure), returncode=1)  # Say it once, and not for every check.
    return accelerator
