"""Keeps the suite on this machine, and gives in-process tests four CPU devices."""

from tests import offline

offline.apply()

import jax  # noqa: E402
import pytest  # noqa: E402
from loguru import logger  # noqa: E402

jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture
def warnings():
    """The warnings and errors that have been logged."""
    messages = []
    sink = logger.add(messages.append, level="WARNING")
    yield messages
    logger.remove(sink)
