"""Checks token ids and labels on the host."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from raytrain.errors import ConfigError


def check_ids(batch: Any, name: str, field: str, limit: int) -> None:
    """Refuse a host batch whose `name` is outside [0, limit): on a device, nothing would raise."""
    if not isinstance(batch, Mapping) or name not in batch or not batch[name].size:
        return
    ids = batch[name]
    if not np.issubdtype(ids.dtype, np.integer):
        raise ConfigError(f"The data's '{name}' must be integers, but it is {ids.dtype}.")
    low, high = ids.min(), ids.max()
    if low < 0 or high >= limit:
        raise ConfigError(
            f"The data's '{name}' has the id {low if low < 0 else high}, but the model's "
            f"{field}={limit} allows only 0 to {limit - 1}. Make the data for this model (for "
            f"text, with its tokenizer), or raise model.{field}."
        )
