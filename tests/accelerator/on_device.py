"""Runs a module as a script, without Ray: `python -m tests.accelerator.on_device MODULE ARGS`."""

import runpy
import sys

from tests import offline

if __name__ == "__main__":
    offline.apply(accelerator=True)
    sys.modules["ray"] = None  # Any import of it now fails.
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
